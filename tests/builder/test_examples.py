"""`build` with an example call: several inputs and outputs, named axes, and state."""

from typing import NamedTuple

import pytest
import torch
from support.backends import GPU, HERE
from support.launches import Function, events_of
from torch.export import Dim

import glulam
from glulam import functional as fn
from glulam.errors import ArgumentError
from glulam.layers import Cache, GatedMLP
from glulam.runtime import Session
from glulam.testing import assert_close

BATCH, LENGTH = Dim("batch", max=4), Dim("length", max=12)
BOTH = {0: BATCH, 1: LENGTH}
every_backend = pytest.mark.parametrize("backend", ["torch", "triton", "tensorrt"])


class Pooler(glulam.Module):
    def __init__(self):
        super().__init__()
        self.mlp = GatedMLP(16, 32, "silu", dtype="float16")

    def forward(self, hidden, mask, gain=1.0):
        batch, length = mask.shape
        hidden = hidden + gain * self.mlp(hidden)
        weights = fn.cast(mask, hidden.dtype).view(batch, 1, length) / length
        return hidden, fn.matmul(weights, hidden).view(batch, -1)


def inputs(batch, length, device="cpu"):
    hidden, mask = torch.randn(batch, length, 16).half(), torch.randint(0, 2, (batch, length))
    return hidden.to(device), mask.to(device)


def saved_and_loaded(engine, folder):
    """With the device to run it on, which is None for TensorRT where there is no GPU."""
    engine.save(folder)
    engine = glulam.load_engine(folder)
    return engine, "cuda" if GPU else None if engine.backend == "tensorrt" else "cpu"


@HERE
@every_backend
def test_two_inputs_two_outputs_and_two_dynamic_axes(backend, tmp_path):
    module = Pooler()
    engine = glulam.build(
        module, backend=backend, example=inputs(2, 5), dynamic_shapes=(BOTH, BOTH)
    )
    engine, device = saved_and_loaded(engine, tmp_path)
    assert repr(engine).endswith("hidden [1..4, 1..12, 16], mask [1..4, 1..12])")
    for shape in [(2, 5), (4, 12), (1, 1), (2, 5), (4, 12)] if device else ():
        hidden, mask = inputs(*shape)
        result = engine(hidden.to(device), mask=mask.to(device))
        assert type(result) is tuple
        for y, expected in zip(result, module(hidden, mask), strict=True):
            assert_close(y, expected)


@pytest.mark.gpu
@every_backend
def test_any_graph_is_replayed_and_can_be_captured(backend):
    module = Pooler()
    engine = glulam.build(
        module, backend=backend, example=inputs(2, 5), dynamic_shapes=(BOTH, BOTH)
    )
    static, graph = inputs(3, 7, "cuda"), torch.cuda.CUDAGraph()
    engine(*static)
    kernels, calls = events_of(lambda: engine(*static))
    assert kernels and [name for name in calls if "Launch" in name] == ["cudaGraphLaunch"]
    with torch.cuda.graph(graph):
        captured = engine(*static)
    fresh = inputs(3, 7)
    for buffer, x in zip(static, fresh, strict=True):
        buffer.copy_(x)
    graph.replay()
    for result in (captured, engine(*static)):
        assert_close(result[1], module(*fresh)[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x, m: f(x), r"takes \(hidden, mask, gain\)"),
        (lambda f, x, m: f(x, m, hidden=x), "takes"),
        (lambda f, x, m: f(x, m, 1.0, 2), "takes"),
        (lambda f, x, m: f(x, m, gain=2.0), "built with gain=1.0"),
        (lambda f, x, m: f(x, m.int()), "mask is int32"),
        (lambda f, x, m: f(x, m[:, :3]), "'length' is 5 long in hidden and 3 in mask"),
        (lambda f, x, m: f(*inputs(5, 5)), "outside the engine's range"),
    ],
)
def test_a_wrong_call_is_refused(call, message):
    x, mask = inputs(2, 5)
    engine = glulam.build(Pooler(), 8, "torch", example=(x, mask), dynamic_shapes=(BOTH, BOTH))
    with pytest.raises(ArgumentError, match=message):
        call(engine, x, mask)
    assert engine(x, mask, 1.0)[1].shape == (2, 16)


@pytest.mark.parametrize(
    ("shapes", "ranges"),
    [
        (None, "hidden [2, 5, 16], mask [2, 5]"),
        ({"hidden": {0: BATCH}, "mask": [BATCH, None]}, "hidden [1..4, 5, 16], mask [1..4, 5]"),
        (({-2: Dim("n", min=3)}, {1: Dim.AUTO}), "hidden [2, 3..64, 16], mask [2, 1..64]"),
    ],
)
def test_the_forms_of_dynamic_shapes(shapes, ranges):
    example = dict(zip(("hidden", "mask"), inputs(2, 5), strict=True))
    engine = glulam.build(Pooler(), 64, "torch", example=example, dynamic_shapes=shapes)
    assert repr(engine).endswith(f"{ranges})")
    assert engine(**example)[1].shape == (2, 16)


@pytest.mark.parametrize(
    ("example", "shapes", "message"),
    [
        (inputs(2, 5)[:1], None, "does not fit forward"),
        ((1, 2), None, "at least one torch tensor"),
        ((inputs(2, 5)[0], object()), None, "mask is a object"),
        (inputs(2, 5), (BOTH,), "an entry for each"),
        (inputs(2, 5), {"masks": BOTH}, "an entry for each"),
        (inputs(2, 5), ({3: BATCH}, None), "must map axes of hidden"),
        (inputs(2, 5), ({0: "batch"}, None), "needs a torch.export.Dim"),
        (inputs(5, 5), (BOTH, BOTH), "is 5, outside 1..4"),
        (inputs(2, 5), ({0: LENGTH}, {1: LENGTH}), "'length' has two"),
    ],
)
def test_a_wrong_example_is_refused(example, shapes, message):
    with pytest.raises(ArgumentError, match=message):
        glulam.build(Pooler(), backend="torch", example=example, dynamic_shapes=shapes)


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


def test_nests_of_arguments_and_results_come_back_after_saving(tmp_path):
    class Nested(torch.nn.Module):
        def forward(self, y, *, past):
            return {"pair": Pair(y + past["k"][1], None), "same": [y, y], "count": 3}

    y, past = torch.randn(3), {"k": [torch.randn(3), torch.randn(3)]}
    glulam.build(Nested(), backend="torch", example={"y": y, "past": past}).save(tmp_path)
    result = glulam.load_engine(tmp_path)(y, past=past)
    assert torch.equal(result["pair"].first, y + past["k"][1])
    assert (result["pair"].second, result["count"]) == (None, 3)
    assert len({x.data_ptr() for x in (y, *result["same"])}) == 3
    with pytest.raises(ArgumentError, match=r"past.k must hold \['0', '1'\]"):
        glulam.load_engine(tmp_path)(y, past={"k": [y]})


def test_one_tensor_may_have_dynamic_shapes_and_several_results():
    x, module = torch.randn(2, 6), Function(lambda x: fn.topk(x, 2, -1))
    for shapes in (None, {0: BATCH}, ({0: BATCH},)):
        engine = glulam.build(module, backend="torch", example=x, dynamic_shapes=shapes)
        values, indices = engine(x[:1])
        assert torch.equal(values, x[:1].topk(2).values) and indices.dtype == torch.int32


class Remembering(glulam.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.unread = Cache(2, 1, 12, 8, "float16"), Cache(2, 1, 12, 8, "float16")

    def forward(self, x, starts):
        self.unread(x, starts)
        return fn.matmul(x, self.keys(x, starts), transb=True)


def steps():
    for length, starts in ((3, [0, 2]), (1, [3, 5]), (1, [4, 6]), (1, [5, 11])):
        yield torch.randn(2, 1, length, 8).half(), torch.tensor(starts).int()


@HERE
@every_backend
def test_state_lasts_from_call_to_call_until_it_is_reset(backend, tmp_path):
    module, shapes = Remembering(), ({2: LENGTH}, None)
    engine = glulam.build(module, backend=backend, example=next(steps()), dynamic_shapes=shapes)
    engine, device = saved_and_loaded(engine, tmp_path)
    assert [port.name for port in engine._program.description.state] == [
        "Remembering.unread",
        "Remembering.keys",
    ]
    assert not module.keys.contents.any()
    for _ in range(2 if device else 0):
        for x, starts in steps():
            assert_close(engine(x.to(device), starts.to(device)), module(x, starts))
        engine.reset()
        module.keys.contents.zero_()


@pytest.mark.parametrize("backend", ["torch", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def test_a_session_keeps_the_state_of_its_plan(backend):
    builder, module = glulam.Builder(), Remembering()
    with glulam.net_guard(builder.create_network()) as network:
        ranges = {"batch": [2], "heads": [1], "length": [(1, 1, 4)], "size": [8]}
        x = glulam.Tensor("x", "float16", [2, 1, -1, 8], ranges)
        module(x, glulam.Tensor("starts", "int32", [2])).mark_output("y")
    plan = builder.build_engine(network, builder.create_builder_config(backend=backend))
    session, device = Session.from_serialized_engine(plan), "cpu" if backend == "torch" else "cuda"
    for x, starts in steps():
        result = session._debug_run({"x": x.to(device), "starts": starts.to(device)})
        assert list(result) == ["y"]
        assert_close(result["y"], module(x, starts))


def test_a_cache_refuses_what_does_not_fit_and_a_second_write():
    cache, x = Cache(2, 1, 4, 8), torch.ones(2, 1, 2, 8)
    with pytest.raises(ArgumentError, match=r"2 positions from \[0, 3\] on do not fit"):
        cache(x, torch.tensor([0, 3]).int())
    assert not cache.contents.any()
    twice = Function(lambda x, at, f: f(x, at) + f(x, at), cache)
    with pytest.raises(ArgumentError, match="once in a call"):
        glulam.build(twice, backend="torch", example=(x, torch.zeros(2).int()))


class Scaled(torch.nn.Module):
    def forward(self, x, factor=1.0):
        return x * factor


def test_only_an_argument_at_its_default_may_be_left_out(tmp_path):
    x = torch.ones(2)
    glulam.build(Scaled(), backend="torch", example=(x, 3.0)).save(tmp_path)
    assert glulam.load_engine(tmp_path)(x, factor=3.0).sum() == 6
    with pytest.raises(ArgumentError, match=r"takes \(x, factor\)"):
        glulam.load_engine(tmp_path)(x)
    assert glulam.build(Scaled(), backend="torch", example=(x, 1.0))(x).sum() == 2


def test_an_example_may_be_numpy_data():
    x = torch.ones(3, 2)
    assert glulam.build(Scaled(), backend="torch", example=x.numpy())(x).sum() == 6


@pytest.mark.parametrize(
    "holds",
    [
        lambda n: n == 1,
        lambda n: n in (1, 2),
        lambda n: n - 1,
        lambda n: n - 4 > 0,
        lambda n: n > 0,
        lambda n: int(n) > 0,
    ],
)
def test_a_branch_on_a_dynamic_size_is_refused_with_no_example_too(holds):
    class Branching(glulam.layers.MLP):
        def forward(self, x):
            return super().forward(x) if holds(x.size(0)) else x

    for example in (None, torch.randn(3, 8)):
        with pytest.raises(ArgumentError, match="branch"):
            glulam.build(Branching(8, 16, "relu"), backend="torch", example=example)
