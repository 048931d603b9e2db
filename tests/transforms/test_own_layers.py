"""A user's wrappers, blocks and layers under `quantize_model` and `shard`."""

import ast
from pathlib import Path

import pytest
import torch
from support.models import assert_same_layer
from support.ranks import on_shared_ranks
from support.sharding import my_mapping

import glulam
from glulam import functional as fn
from glulam.layers import MLP, ColumnLinear, GatedMLP, RowLinear, shard_together
from glulam.testing import assert_close

HALF = glulam.Mapping(2, 1, tp_size=2)


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


class Reversed(Doubled):
    """Mixes the channels of its result."""

    def forward(self, x):
        return fn.concat(fn.chunk(self.inner(x), 2, -1)[::-1], -1)


class Unrecordable(Doubled):
    def forward(self, x):
        return self.inner(x).cumprod(-1).tanh()


class Pair(glulam.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = ColumnLinear(8, 150, gather_output=False), RowLinear(150, 8)

    def forward(self, x):
        return self.down(fn.sigmoid(self.up(x)))


class DividedPair(Pair):
    def shard_(self, mapping):
        shard_together(mapping, self.up, self.down)


class ReversingMLP(GatedMLP):
    def forward(self, x):
        return self.proj(fn.concat(fn.chunk(self.fc(x) * self.gate(x), 2, -1)[::-1], -1))


class UnrecordableMLP(GatedMLP):
    def forward(self, x):
        return self.proj(by_value(self.fc(x) * self.gate(x)))


class VouchedMLP(GatedMLP):
    shard_ = GatedMLP.divide_

    def forward(self, x):
        return super().forward(x if x.isfinite().all() else x.nan_to_num())


class HalvingMLP(MLP):
    def forward(self, x):
        return self.proj(fn.swiglu(self.fc(x)))


class SoftColumn(ColumnLinear):
    def forward(self, x):
        return softmax(super().forward(x))


class SoftRow(RowLinear):
    def forward(self, x):
        return super().forward(softmax(x))


class NormedRow(RowLinear):
    def forward(self, x):
        return super().forward(x) / self.weight.float().abs().sum(1)


def softmax(x):
    return fn.softmax(x, -1)


def by_value(x):
    return softmax(x) if x.abs().max().item() > 0.1 else x


def replaced(**linears):
    mlp = GatedMLP(8, 150, "silu")
    for name, linear in linears.items():
        setattr(mlp, name, linear)
    return mlp


def hooked(name, before=lambda x: x, after=lambda y: y):
    mlp = GatedMLP(8, 150, "silu")
    getattr(mlp, name).register_forward_pre_hook(lambda _, args: before(args[0]))
    getattr(mlp, name).register_forward_hook(lambda _, args, y: after(y))
    return mlp


def wrapped(wrapper, *names):
    mlp = GatedMLP(8, 150, "silu")
    for name in names:
        setattr(mlp, name, wrapper(getattr(mlp, name)))
    return mlp


def wrapped_pair():
    pair = DividedPair()
    pair.up = Doubled(pair.up)
    return pair


MODELS = {  # with the number of linears that are divided
    "wrapped linear": (lambda: Doubled(ColumnLinear(8, 9)), 1),
    "wrapped inside an MLP": (lambda: wrapped(Doubled, "fc", "proj"), 3),
    "wrapper that mixes after the sum": (lambda: wrapped(Reversed, "proj"), 3),
    "wrapper that mixes channels": (lambda: wrapped(Reversed, "gate"), 0),
    "wrapper that cannot be read": (lambda: wrapped(Unrecordable, "fc"), 0),
    "subclass that mixes channels": (lambda: ReversingMLP(8, 150, "silu"), 0),
    "subclass that cannot be read": (lambda: UnrecordableMLP(8, 150, "silu"), 0),
    "subclass that vouches": (lambda: VouchedMLP(8, 150, "silu"), 3),
    "subclass with another layout": (lambda: HalvingMLP(8, 12, "swiglu", glu_interleave_size=2), 0),
    "column that mixes": (lambda: replaced(fc=SoftColumn(8, 150, gather_output=False)), 0),
    "row that mixes": (lambda: replaced(proj=SoftRow(150, 8)), 0),
    "row that reads its weight": (lambda: replaced(proj=NormedRow(150, 8)), 0),
    "torch's linear": (lambda: replaced(proj=torch.nn.Linear(150, 8)), 0),
    "hook that mixes": (lambda: hooked("gate", after=softmax), 0),
    "pre-hook that mixes": (lambda: hooked("proj", before=softmax), 0),
    "hook that cannot be read": (lambda: hooked("fc", after=by_value), 0),
    "hook that passes over a Tensor": (
        lambda: hooked("fc", after=lambda y: softmax(y) if torch.is_tensor(y) else y),
        0,
    ),
    "hooks that mix outside the channels": (lambda: hooked("fc", softmax, lambda y: 2 * y), 3),
    "hook that observes": (lambda: hooked("fc", after=lambda y: (y.sum().item(), y)[1]), 3),
    "pair": (Pair, 0),
    "pair with the method": (DividedPair, 2),
    "pair with the method and a wrapper": (wrapped_pair, 2),
}


def divided(model):
    return sum(hasattr(m, "weight") and getattr(m, "tp_size", 1) == 2 for m in model.modules())


def check_on_a_rank():
    for name, (make, count) in MODELS.items():
        torch.manual_seed(0)
        model, x = make(), torch.randn(16, 8)
        for whole in (model, glulam.quantize_model(model, "fp8", [x])):
            part = glulam.shard(whole, my_mapping())
            assert divided(part) == count, name
            assert_close(part(x), whole(x))
    pair = DividedPair()
    before = glulam.shard(glulam.quantize_model(pair, "fp8_block", exclude="down"), my_mapping())
    after = glulam.quantize_model(glulam.shard(pair, my_mapping()), "fp8_block", exclude="down")
    assert_same_layer(after, before)
    assert_close(glulam.build(after, backend="torch", example=x)(x), before(x))
    return after.down.in_features


@pytest.mark.mpi
def test_each_gives_the_whole_models_result_on_two_ranks():
    assert on_shared_ranks(check_on_a_rank, 2) == [128, 128]


@pytest.mark.parametrize("name", MODELS)
def test_shard_names_what_stays_whole(name, caplog):
    make, count = MODELS[name]
    assert divided(glulam.shard(make(), HALF)) == count
    assert ("stays whole" in caplog.text and "shard_together" in caplog.text) == (count == 0)


def test_an_expert_that_cannot_be_divided_is_not_left_whole_for_its_block_to_sum():
    with pytest.raises(glulam.errors.ArgumentError, match="may mix this expert's channels"):
        glulam.shard(ReversingMLP(8, 150, "silu", is_expert=True), HALF)


def test_a_wrapped_linear_is_quantized_inside_its_wrapper():
    mlp, x = wrapped(Doubled, "fc", "proj"), torch.randn(16, 8)
    result = glulam.quantize_model(mlp, "int8", [x])
    assert [m.scheme.name for m in (result.fc.inner, result.gate, result.proj.inner)] == [
        "int8"
    ] * 3
    assert_close(glulam.build(result, backend="torch")(x), mlp(x), scheme="int8")


def test_a_layer_of_ones_own_takes_part_through_the_two_methods():
    class Gain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = glulam.Parameter(torch.arange(4.0) / 3)

        def forward(self, x):
            return x * self.gain

        def quantize_(self, scheme, input_maximum):
            self.seen = scheme.name, input_maximum.item()
            self.gain.value = self.gain.round()

        def shard_(self, mapping):
            self.gain = glulam.Parameter(self.gain.chunk(mapping.tp_size)[mapping.tp_rank])

    layer = Gain()
    result = glulam.shard(glulam.quantize_model(layer, "fp8", [torch.full((2, 4), -3.0)]), HALF)
    assert (result.seen, result.gain.tolist()) == (("fp8", 3.0), [1.0, 1.0])
    assert torch.equal(layer.gain, torch.arange(4.0) / 3)


def test_a_copy_shares_no_memory_with_its_model():
    model = torch.nn.Sequential(Pair(), GatedMLP(8, 8, "silu"))
    for result in (glulam.shard(model, HALF), glulam.quantize_model(model, "int8", exclude="0")):
        memory = [{p.data_ptr() for p in m.parameters()} for m in (model, result)]
        assert memory[0].isdisjoint(memory[1])


@pytest.mark.parametrize(
    "other",
    [RowLinear(75, 8), ColumnLinear(8, 150), torch.nn.Linear(150, 8), Pair(), None],
    ids=repr,
)
def test_linears_that_cannot_be_divided_together(other):
    with pytest.raises(glulam.errors.ArgumentError, match="one number of channels"):
        shard_together(HALF, Pair().up, other)


@pytest.mark.parametrize("granule", [0, -2, 1.5, "2", 10**9])
def test_a_granule_is_a_whole_number(granule):
    pair = Pair()
    with pytest.raises(glulam.errors.ArgumentError, match="granule must be a positive integer"):
        shard_together(HALF, pair.up, pair.down, granule=granule)
    shard_together(HALF, pair.up, pair.down, granule=2.0)
    assert pair.down.in_features == 76


def test_only_the_layers_know_their_classes_and_private_fields():
    package = Path(glulam.__file__).parent
    trees = {path: ast.parse(path.read_text()) for path in package.rglob("*.py")}
    ours = [n for path, tree in trees.items() if "layers" in path.parts for n in ast.walk(tree)]
    classes = {n.name for n in ours if isinstance(n, ast.ClassDef)}
    for path, tree in trees.items():
        for node in ast.walk(tree) if "layers" not in path.parts else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func) in (
                "isinstance",
                "issubclass",
            ):
                assert classes.isdisjoint(getattr(n, "id", "") for n in ast.walk(node.args[1])), (
                    path
                )
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[-1]:
                assert not any(word in ast.unparse(node.value) for word in ("linear", "mlp")), path
                assert node.attr not in ("_split", "_axis", "_whole"), path
