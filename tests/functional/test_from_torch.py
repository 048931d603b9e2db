"""Each row of the table of torch's functions: the same code, recorded and eager, on [n, 4, 6]."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.backends import HERE
from support.cases import MODES, check
from support.launches import Function, kernels_of
from torch import nn

import glulam
from glulam.errors import ArgumentError
from glulam.functional.from_torch import calls
from glulam.functional.from_torch.table import TABLE

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=.same. with even kernel")

DATA = torch.randn(16, 6, generator=torch.Generator().manual_seed(1))
PLACES = torch.tensor([[2, 0, -1], [1, 1, -3]])


def ints(x):
    return (4 * x).int()


def methods(names, x, *args):
    return [getattr(x, name)(*args) for name in names.split()]


def heads(x):
    """[2, 2, n, 6]"""
    return x.view(-1, 2, 2, 6).permute(1, 2, 0, 3)


def in_place(x):
    h = kept = x.clone()
    h.add_(x, alpha=2).masked_fill_(x > 1, 3.0).clamp_(min=-1).mul_(ints(x))
    F.relu(h, inplace=True)
    whole = ints(x)
    whole.round().add_(1)
    x.flip(0).zero_()
    return [kept, x, whole, x.clone().fill_(2), x.clone().copy_(whole[0])]


def assigned(x):
    y, n = x.new_zeros(x.size(0), 4, 6), x.size(0)
    y[:, 1] = x[:, 2]
    y[1:, ::2, -1] = 7
    y[n - 1, :, PLACES[0]] = x[0, 0, :3]
    y[x < -1] = -5.0
    y[x[:, 0, 0] > 0] = torch.tensor(0.5)
    return y


ELEMENTWISE = {
    "arithmetic": lambda x: [
        *(torch.add(x, 1), x.sub(x * x, alpha=3), torch.mul(input=x, other=ints(x)), x.div(3)),
        *(ints(x).div(3), x.floor_divide(0.5), x.remainder(0.5), torch.pow(2, x), x.pow(2)),
        *(y.div(2, rounding_mode=m) for y in (4 * x, ints(x)) for m in ("floor", "trunc")),
        *(*methods("maximum minimum", x, -x), *methods("neg square sign abs", ints(x))),
    ],
    "data first": lambda x: [DATA[0] - x, DATA[0] / x, DATA[0] > x, (DATA[0] > 0) & (x > 0)],
    "comparisons": lambda x: methods("eq ne gt ge lt le", ints(x), 1),
    "logic": lambda x: [
        *methods("logical_and logical_or logical_xor", ints(x), x > 0),
        *(*methods("bitwise_and bitwise_or bitwise_xor", x > 1, x < 2), ints(x).logical_not()),
    ],
    "choices": lambda x: [
        *(torch.where(x > 0, x, 0.5), x.where(x > 0, -x), ints(x).masked_fill(x[0] > 0, 9)),
        *(x.clamp(-1, 0.5), torch.clip(x, max=x[0]), *methods("clamp_min clamp_max", x, 0.25)),
    ],
    "what is not finite": lambda x: [
        *methods("isnan isinf isfinite", ints(x) / ints(x / 2)),
        (ints(x) / ints(x / 2)).nan_to_num(2, 50, -50),
    ],
    "functions": lambda x: [
        *methods("sqrt rsqrt reciprocal log log1p log2 log10 acosh", x.abs() + 1),
        *methods("exp erf tanh sigmoid sin cos sinh cosh atan asinh round floor ceil sign", x),
        *(*methods("tan asin acos atanh", x.tanh() / 2), *methods("sigmoid floor", ints(x))),
    ],
    "casts": lambda x: [
        *methods("float half bfloat16 double int long bool", x),
        *(x.to(x.device), x.to("cpu", torch.int32), x.to(dtype=torch.half, copy=True)),
        *(x.to(ints(x)), ints(x).type_as(x), DATA.to(x), x * x.is_floating_point()),
    ],
    "in place": in_place,
}
REDUCTIONS = {
    "sums": lambda x: [
        *(x.sum(), x.sum(axis=0), ints(x).sum((1, 2), True), (x > 0).sum(1), x.mean([0, 2])),
        *(x.float().prod(1), ints(x).cumsum(0), (x > 0).sum(1, dtype=torch.int32)),
    ],
    "extremes": lambda x: [
        *(x.max(), *x.max(0), *torch.min(ints(x), dim=-1, keepdim=True), x.max(1).indices),
        *(torch.max(x, -x), x.amax((0, 1)), x.amin(), x.argmax(), x.argmin(1, True)),
        *x.topk(2, 1, largest=False),
    ],
    "any and all": lambda x: [(x > 1).any(), (x > 1).any(1), ints(x).all(-1, True), x.all()],
    "spreads": lambda x: [x.var(), x.var(0, False), x.std((1, 2), keepdim=True), x.var(False)],
    "vector norms": lambda x: [
        *(x.norm(), x.norm(1, 0), torch.norm(x, math.inf, -1, True), F.normalize(x, dim=-1)),
        *(torch.linalg.vector_norm(x, 3, (0, 1)), x.std(-1, correction=2)),
    ],
    "softmax": lambda x: [
        *(F.softmax(x, 0), x.softmax(-1, torch.float32), F.log_softmax(x, dim=1)),
        x.masked_fill(x < 0.5, -math.inf).logsumexp(1),
    ],
}
SHAPES = {
    "views": lambda x: [
        *(x.reshape(x.size(0), -1), torch.reshape(x, shape=(-1, 3)), x.flatten(1).view_as(x)),
        *(x.unflatten(2, (2, -1)), x.unsqueeze(1).squeeze(1), torch.permute(x, (2, 0, 1))),
        *(torch.transpose(x, 0, 2).contiguous(), x[0].t(), x.movedim((0, 1), (2, 0)), x.mT),
    ],
    "repeats": lambda x: [
        *(x[:, :1].expand(2, -1, 3, 6), x[0].expand_as(x), x.repeat(2, 1, 3, 1)),
        *(x.repeat_interleave(2, 1), x.repeat_interleave(2)),
    ],
    "pieces": lambda x: [
        *(*x.chunk(3, 1), *x.chunk(4, -1), *torch.split(x, 4, 2), *x.flatten().chunk(2)),
        *(*x.unbind(1), x.narrow(0, -2, 2), x.select(2, -1)),
    ],
    "joins": lambda x: [torch.cat([x, ints(x)], -1), torch.stack((x[0], DATA[:4]), dim=1)],
    "moves": lambda x: [
        x.flip(0, 2),
        x.roll((1, -2), (0, 2)),
        x.roll(5),
        F.pad(x, (1, 2), value=3),
    ],
    "triangles": lambda x: [x.tril(), x[:, 0].triu(-1), (x > 0).triu(diagonal=2)],
    "positions": lambda x: [
        *(x.index_select(2, PLACES[0].abs()), x.gather(2, x.argmax(2, True))),
        *(x.scatter(2, x.argmax(2, True), 9.0), x.scatter(1, x.argmin(1, True), -x)),
        F.one_hot(x.argmax(1), 4),
    ],
    "new tensors": lambda x: [
        *methods("new_zeros new_ones", ints(x), x.size(0), 2),
        *(x.new_empty(x.shape).fill_(1), torch.empty_like(x).zero_(), x.new_full((2,), 3)),
        *(torch.zeros_like(x), torch.ones_like(x, dtype=torch.bool), torch.full_like(x, 2)),
    ],
    "new tensors of sizes": lambda x: [
        *(torch.zeros(n := x.size(0), n), torch.ones((n, 2), dtype=torch.int32, device=x.device)),
        *(torch.empty(n).fill_(n), torch.full((2, n), 7), torch.full(x.shape, 0.5)),
        *(torch.arange(n, device=x.device), torch.arange(1, 3 * n, 2, dtype=torch.float32)),
        *(torch.arange(n, -1, -2), torch.tensor(n), torch.tensor([n, 2.5])),
    ],
    "data and sizes": lambda x: [
        *(DATA[: (n := x.size(0))], DATA[:n, :n], DATA[n], DATA[-n:], DATA[1 : n + 1, n - 2]),
        *(DATA[0].expand(n, -1), DATA.repeat(n, 1), DATA.new_zeros(n, 2), DATA * n),
        *(DATA[: 4 * n], DATA[:2, : n % 4 * 3], DATA[n % 4 - 2 :], x / math.sqrt(x.size(-1))),
    ],
    "slices": lambda x: [
        *(x[0], x[-1, 1:], x[..., None, ::4], x[None, :, -3:-1], x[1:], x[:-1], x[-4:], x[:4]),
        *(x[1::2], x[:, 3:99], x[x.size(0) // 2 :], x[2:-1], x[...]),
    ],
    "indices": lambda x: [
        *(x[PLACES], x[:, [0, -1]], x[:, PLACES, PLACES[0]], x[PLACES, :, PLACES], x[0, :, PLACES]),
        *(x[torch.arange(x.size(0)), x[..., 0].argmax(1)], x[x[:, 0, 0].argmax()]),
        DATA[x.argmax(1)],
    ],
    "assignments": assigned,
}
PRODUCTS = {
    "products": lambda x: [
        *(torch.matmul(x, x.mT), x.bmm(x.mT), x[:, 0].mm(x[0].T), torch.outer(x[:, 0, 0], x[0, 0])),
        *(torch.addmm(x[0, 0], x[..., 0], x[0], beta=2, alpha=3), x.baddbmm(x @ x.mT, x, beta=0)),
        *(torch.einsum("bik,bjk->bij", x, -x), F.linear(x, x[0], x[1, :, 0])),
    ],
    "attention": lambda x: [
        F.scaled_dot_product_attention(q := heads(x), q, -q, is_causal=True),
        F.scaled_dot_product_attention(q[:, :, :2], q, -q, is_causal=True, scale=0.3),
        F.scaled_dot_product_attention(q, q[:, :1], q[:, 1:], q[0, :1, :, 0] > 0, enable_gqa=True),
        F.scaled_dot_product_attention(q, q, q, attn_mask=q @ q.mT),
    ],
    "attention of other shapes": lambda x: [
        F.scaled_dot_product_attention(x, x, x[..., :2], x[..., :4] > 0),
        F.scaled_dot_product_attention(x[0], x[:, 0], x[:, 1], is_causal=True),
        F.scaled_dot_product_attention(x[:, None], x[:1, None], x[:1, None]),
        F.scaled_dot_product_attention(y := x.transpose(0, 1), y[:2], y[2:], enable_gqa=True),
    ],
}
COUNTED = {
    "lengths from values": lambda x: [
        *(x[x > 0], x[:, x[0] > 0], x[x[:, 0, 0] > -1, 1], x.masked_select(x > 1)),
        (x > 1).nonzero(),
    ],
    "empty slices": lambda x: [x[4:], x[:, 3:1], x[3:-1], x[:-4]],
}
FUNCTIONS = ELEMENTWISE | REDUCTIONS | SHAPES | PRODUCTS | COUNTED


def each(*layers, given=lambda x: x):
    return Function(lambda x, *layers: [layer(given(x)) for layer in layers], *layers)


def images(x):
    """[2, 2, 2n, 6]"""
    return heads(x).repeat(1, 1, 2, 1)


def attending(x, first, apart):
    hidden, later = x[..., 0] > 9, torch.ones(4, 4, dtype=torch.bool).triu(1)
    hidden[:, 1] = True
    return [
        *first(x, x, x, key_padding_mask=hidden, attn_mask=later),
        first(x, -x, x, need_weights=False, attn_mask=later, is_causal=True)[0],
        *apart(x, x[..., :2], x[..., 3:], average_attn_weights=False),
    ]


MODULES = {
    "activations": lambda: each(
        *(nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Softplus(2, 3)),
        *(nn.ELU(0.5), nn.CELU(2), nn.SELU(), nn.LeakyReLU(0.2, inplace=True), nn.PReLU(4)),
        *(nn.Hardtanh(-2, 1), nn.ReLU6(), nn.Hardsigmoid(), nn.Hardswish(), nn.LogSigmoid()),
        *(nn.Softsign(), nn.Tanh(), nn.Sigmoid(), nn.GLU(), nn.GLU(1), nn.Softmax(1)),
        Function(F.relu6),
        given=lambda x: 4 * x,
    ),
    "norms": lambda: each(
        *(nn.LayerNorm(6), nn.LayerNorm([4, 6], bias=False), nn.RMSNorm(6), nn.GroupNorm(2, 4)),
        *(nn.BatchNorm1d(4), nn.InstanceNorm1d(4), nn.InstanceNorm1d(4, 0.1, 0.1, True, True)),
    ),
    "small layers": lambda: each(
        nn.Linear(6, 3), nn.Dropout(), nn.Dropout1d(), nn.Flatten(), nn.Unflatten(1, (2, 2))
    ),
    "embedding": lambda: each(nn.Embedding(4, 8, padding_idx=0), given=lambda x: x.argmax(1)),
    "sequences": lambda: each(
        *(nn.Conv1d(4, 2, 3, 2, 1), nn.Conv1d(4, 4, 3, padding="same"), nn.MaxPool1d(2)),
        *(nn.AvgPool1d(3, 2, 1), nn.AdaptiveAvgPool1d(2), nn.Upsample(9, mode="linear")),
    ),
    "images": lambda: each(
        *(nn.Conv2d(2, 4, 3, (2, 1), 1, groups=2), nn.Conv2d(2, 2, (2, 3), 1, "same", (1, 2))),
        *(nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"), nn.Conv2d(2, 1, 2, 1, "valid")),
        *(nn.ConvTranspose2d(2, 3, 3, 2, 1, 1), nn.BatchNorm2d(2), nn.Upsample(scale_factor=2)),
        *(nn.MaxPool2d(3, 2, 1), nn.MaxPool2d((2, 1), dilation=2), nn.AvgPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d((None, 3))),
        given=images,
    ),
    "multi-head attention": lambda: Function(
        attending,
        nn.MultiheadAttention(6, 2, batch_first=True),
        nn.MultiheadAttention(6, 3, bias=False, kdim=2, vdim=3),
    ),
    "transformer": lambda: each(
        nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
        nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 3, 8), 2, enable_nested_tensor=False),
    ),
}


def module_for(case, dtype="float32"):
    if case in FUNCTIONS:
        return Function(FUNCTIONS[case])
    module = MODULES[case]().eval()
    for x in module.state_dict().values():
        x.copy_(x + torch.rand(x.shape) / 2)  # a new norm would hide its weights and statistics
    return module.to(getattr(torch, dtype))


@pytest.mark.parametrize("case", [*FUNCTIONS, *MODULES])
def test_a_recording_gives_torchs_result(case):
    module = module_for(case)
    check(module, module, "torch", "float32")


@pytest.mark.parametrize(("mode", "dtype"), [m for m in MODES if m.values[0] != "eager"])
@pytest.mark.parametrize(
    "case",
    [
        "extremes",
        "new tensors of sizes",
        "slices",
        "indices",
        "assignments",
        "activations",
        "norms",
    ],
)
def test_every_backend_gives_it(case, mode, dtype):
    module = module_for(case, dtype)
    check(module, module, mode, dtype)


def test_every_row_has_a_case(monkeypatch):
    assert FUNCTIONS.keys().isdisjoint(MODULES)
    seen, call = set(), calls._call
    monkeypatch.setattr(calls, "_call", lambda row, *a: seen.add(row.function) or call(row, *a))
    for case in (*FUNCTIONS, *MODULES):
        glulam.build(module_for(case), backend="torch", example=torch.empty(3, 4, 6, device="meta"))
    assert not [key.__name__ for key, row in TABLE.items() if row.function not in seen]


@HERE
def test_an_activation_is_one_kernel_on_triton():
    layers = [nn.GELU(), nn.ELU(), nn.Mish(), nn.Hardswish(), nn.LeakyReLU(), nn.LogSigmoid()]
    engine = glulam.build(nn.Sequential(*layers), backend="triton", example=DATA)
    assert len(kernels_of(engine, DATA)) == 1


def built(module):
    return glulam.build(module, backend="torch", example=torch.randn(5, 4, 6))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.cumprod(x, 0), "torch's cumprod cannot"),
        (lambda x: x.sort(), "torch's sort cannot"),
        (lambda x: x.item(), "torch's item cannot"),
        (lambda x: x + torch.rand(x.size(0), 4, 6), "torch's rand cannot"),
        (lambda x: torch.add(x, x, out=torch.ones(1)), "add got an unexpected keyword .* 'out'"),
        (lambda x: x.round(decimals=1), "'decimals'"),
        (lambda x: F.max_pool1d(x, 4, ceil_mode=True), "ceil_mode=True cannot"),
        (lambda x: F.embedding(x.long(), DATA, max_norm=1), "max_norm=1 cannot"),
        (lambda x: F.dropout(x), r"call the module's eval\(\)"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.1), "with dropout"),
        (lambda x: F.adaptive_avg_pool1d(x, 4), "equal windows"),
        (lambda x: F.one_hot(x.long()), "needs num_classes"),
        (lambda x: x.chunk(2), "not 2 equal chunks"),
        (lambda x: x[::-1], "positive step"),
        (lambda x: x[0, 0, 0, 0], "too many indices"),
        (lambda x: x[:, 4], "must fit axis 1"),
        (lambda x: x[x], "an index holds"),
        (lambda x: x[True], "an index holds"),
        (lambda x: x[: x.argmax()], "cannot depend on an input's values"),
        (lambda x: ints(x).add_(x), "cannot be written over"),
        (lambda x: DATA[: x.size(0)].add_(1), "into torch data in place"),
        (lambda x: DATA.__setitem__(0, x[0, 0]), "into torch data in place"),
    ],
)
def test_a_refusal_names_its_cause_and_the_users_line(function, message):
    with pytest.raises(ArgumentError, match=message) as raised:
        built(Function(function))
    line = f"{__file__}:{function.__code__.co_firstlineno}: (lambda x: "
    assert str(raised.value).count(line) == 1


@pytest.mark.parametrize(
    "view",
    [
        *(lambda h: h[0], lambda h: h.reshape(-1), lambda h: h.mT.contiguous(), torch.detach),
        *(lambda h: h.chunk(2, 1)[0], lambda h: h.unbind(1)[0], lambda h: h[None].float()),
    ],
)
def test_a_write_through_a_view_is_refused_and_one_to_its_clone_is_not(view):
    def written(x, copy):
        copy(view(h := 2 * x)).mul_(3)
        return h

    with pytest.raises(ArgumentError, match="written to in place"):
        built(Function(lambda x: written(x, lambda same: same)))
    assert built(Function(lambda x: written(x, torch.clone)))(torch.ones(1, 4, 6)).eq(2).all()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Linear(5, 2), "linear needs"),
        (nn.Linear(6, 2).half(), "must match|expected float32"),
        (nn.Softmax(3), "no axis 3"),
        (nn.LayerNorm(4), "cannot take the shape"),
        (nn.Conv1d(3, 2, 1), "needs 3 channels"),
        (nn.Embedding(4, 2), "indices must be"),
        (nn.BatchNorm1d(4), r"eval\(\)"),
        (nn.BatchNorm1d(3).eval(), "a view as"),
        (Function(lambda x: x + x.mT), "do not broadcast"),
    ],
)
def test_a_mistake_has_the_path_of_a_stock_layer(layer, message):
    model = nn.Sequential(nn.Tanh(), glulam.module.ModuleList([layer]))
    model[1].forward = lambda x: nn.Sequential(layer)(x)
    with pytest.raises(ArgumentError, match=message) as raised:
        built(model)
    assert raised.value.layer == "Sequential.1.0"


def test_a_slice_that_takes_all_of_the_example_is_not_lost_for_longer_inputs():
    engine = built(Function(lambda x: x[:, -4:].relu()))
    with pytest.raises(ArgumentError, match="outside the engine's range"):
        engine(torch.ones(5, 9, 6))


def test_the_steps_have_the_paths_of_stock_layers():
    steps = built(nn.Sequential(nn.Tanh(), nn.Sequential(nn.Linear(6, 2)))).explain()
    assert "Sequential.0" in steps and "Sequential.1.0" in steps


def test_a_name_that_torch_also_has_is_not_taken_for_torchs():
    def relu(x):
        return torch.overrides.handle_torch_function(relu, [x], x)

    with pytest.raises(ArgumentError, match="relu cannot be part"):
        built(Function(relu))
