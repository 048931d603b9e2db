"""Every op of the table, on its own samples. A new op needs no edit here."""

import dataclasses

import pytest
import torch
from support.backends import DTYPES, GPU, HERE
from support.cases import assert_same
from support.ranks import on_shared_ranks

import glulam
from glulam.backends.tensorrt import api
from glulam.dtypes import FP8
from glulam.functional.size import size_of
from glulam.functional.tensor import Tensor, apply
from glulam.graph.network import current
from glulam.graph.node import Node
from glulam.graph.ops import OPS, Op
from glulam.graph.ops.record import SAMPLE_AXIS, N, define, given_axis, no_axis
from glulam.graph.shapes import Dim, Spec, bind, may_equal, spec_of

BUILT_IN = [name for name, op in OPS.items() if op.is_built_in]
ACROSS_RANKS = [name for name in BUILT_IN if "group" in OPS[name].attributes]
ALONE = [name for name in BUILT_IN if name not in ACROSS_RANKS]


def samples_of(name, dtype):
    generator = torch.Generator().manual_seed(glulam.mpi_rank())
    dtype = getattr(torch, dtype)
    return list(OPS[name].samples(lambda *shape: torch.randn(shape, generator=generator).to(dtype)))


def computed(name, operands, attrs, n=N):
    """The op's results in torch, which leaves the operands as they are."""
    copies = [x if x is None else x.clone() for x in operands]
    result = OPS[name].compute(*copies, **bind(attrs, {"n": n}))
    return result if isinstance(result, list) else [result]


def varies(x):
    return x is not None and N in x.shape


def shortened(x, n):
    return x[tuple(slice(n if length == N else None) for length in x.shape)] if varies(x) else x


class Samples(torch.nn.Module):
    """Applies an op to all its samples. It takes the operands that vary, and a ruler N long."""

    def __init__(self, name, samples):
        super().__init__()
        self.name, self.samples = name, samples
        self.inputs = [x for operands, _ in samples for x in operands if varies(x)]

    def forward(self, ruler, inputs):
        given, results = iter(inputs), []
        for index, (operands, attrs) in enumerate(self.samples):
            operands = [next(given) if varies(x) else x for x in operands]
            if OPS[self.name].effect == "writes":
                operands[0] = state(f"state{index}", operands[0])
            result = apply(self.name, *operands, **sized(attrs, ruler))
            results += result if isinstance(result, list) else [result]
        return results


def state(name, zeros):
    if current.network is None:
        return zeros.clone()
    return Tensor._of(Node("state", (), {"name": name}, spec_of(zeros)), current.network)


def sized(value, ruler):
    """An attribute as a layer would give it, with the ruler's length for the samples' axis."""
    if isinstance(value, dict):
        return {key: sized(x, ruler) for key, x in value.items()}
    if isinstance(value, tuple):
        return tuple(sized(x, ruler) for x in value)
    if isinstance(value, Dim) and ruler.shape[0] == -1:
        return size_of(value, ruler.network)
    return bind(value, {"n": ruler.shape[0]})


def check(name, dtype, backend, dynamic, folder):
    samples = samples_of(name, dtype)
    if backend == "triton" and not GPU:  # its interpreter rounds FP8 wrongly
        formats = [attrs.get("format") for _, attrs in samples]
        samples = [s for s, f in zip(samples, formats, strict=True) if not f or f.dtype != FP8]
    module, n = Samples(name, samples), torch.export.Dim(SAMPLE_AXIS.name, max=N + 2)
    example = torch.zeros(N), module.inputs
    dims = [[n if dynamic and size == N else None for size in x.shape] for x in module.inputs]
    engine = glulam.build(
        module, backend=backend, example=example, dynamic_shapes=([n] * dynamic, dims)
    )
    engine.save(folder)
    loaded = glulam.load_engine(folder)
    assert loaded.explain() == engine.explain()
    if backend == "tensorrt" and not GPU:
        return
    device = "cuda" if GPU else "cpu"
    for length in (N, 3, N) if dynamic else (N, N):  # on a GPU, the second of a length is replayed
        cut = [([shortened(x, length) for x in operands], attrs) for operands, attrs in samples]
        expected = [y for sample in cut for y in computed(name, *sample, length)]
        inputs = [shortened(x, length).to(device) for x in module.inputs]
        loaded.reset()
        assert_same(loaded(torch.zeros(length, device=device), inputs), expected)


def backends():
    on_gpu = [pytest.mark.gpu] * GPU
    for backend in ("torch", "triton", "tensorrt"):
        for dtype in DTYPES:
            interpreted_wrongly = (backend, dtype) == ("triton", "bfloat16")
            yield pytest.param(
                backend, dtype, marks=[pytest.mark.gpu] * interpreted_wrongly or on_gpu
            )


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(("backend", "dtype"), list(backends()))
@pytest.mark.parametrize("name", ALONE)
def test_a_saved_engine_gives_the_torch_bodys_results(name, backend, dtype, dynamic, tmp_path):
    check(name, dtype, backend, dynamic, tmp_path)


def check_on_ranks(backend, folder):
    for name in ACROSS_RANKS:
        for dynamic in (False, True):
            check(name, "float16", backend, dynamic, folder / f"{name}-{dynamic}")
    return len(ACROSS_RANKS)


@pytest.mark.mpi
@pytest.mark.parametrize("backend", ["torch", "triton", "tensorrt"])
@HERE
def test_the_same_across_two_ranks(backend, tmp_path):
    assert on_shared_ranks(check_on_ranks, 2, backend, tmp_path) == [len(ACROSS_RANKS)] * 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ALONE)
def test_eager_mode_and_the_rule_agree_with_the_torch_body(name, dtype):
    samples = samples_of(name, dtype)
    expected = [y for sample in samples for y in computed(name, *sample)]
    module = Samples(name, samples)
    assert expected
    assert_same(module(torch.zeros(N), module.inputs), expected)
    specs = []
    for operands, attrs in samples:
        spec = OPS[name].rule(
            *(x if x is None else spec_of(x) for x in operands), **bind(attrs, {"n": N})
        )
        specs += spec if isinstance(spec, list) else [spec]
    for spec, y in zip(specs, expected, strict=True):
        assert spec.dtype == y.dtype and len(spec.shape) == y.dim()
        assert all(map(may_equal, spec.shape, y.shape))


@pytest.mark.parametrize("name", ALONE)
def test_an_axis_that_is_not_said_to_be_mixed_can_be_reordered(name):
    """Along the first axis, wherever all operands that vary leave it alone."""
    for operands, attrs in samples_of(name, "float32"):
        varying = [(at, x) for at, x in enumerate(operands) if varies(x)]
        mixed = [OPS[name].mixed_axes(at, spec_of(x), attrs) for at, x in varying]
        if varying and all(
            len(x) == N and 0 not in m for (_, x), m in zip(varying, mixed, strict=True)
        ):
            order = torch.tensor([4, 0, 6])
            moved = [x.float()[order].to(x.dtype) if varies(x) else x for x in operands]
            expected = [y.float()[order].to(y.dtype) for y in computed(name, operands, attrs)]
            assert_same(computed(name, moved, attrs), expected)


def same_rule(x: Spec, *, factor: float) -> Spec:
    return x


SCALED = {
    "name": "scaled",
    "rule": same_rule,
    "compute": lambda x, *, factor: factor * x,
    "mixes": [no_axis],
    "samples": lambda draw: [([draw(N)], {"factor": 2.0})],
}


@pytest.mark.parametrize("missing", [f.name for f in dataclasses.fields(Op) if f.name in SCALED])
def test_a_record_that_leaves_something_out_cannot_be_made(missing):
    with pytest.raises(TypeError, match=missing):
        Op(**{key: value for key, value in SCALED.items() if key != missing})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mixes": []}, "needs functions"),
        ({"samples": None}, "needs functions"),
        ({"compute": lambda x: x}, "must take its rule's"),
        ({"rule": lambda x, *, factor: x}, "annotate factor"),
        ({"compute": lambda x, y, *, factor: x}, "unlike its rule"),
        ({"mixes": [given_axis]}, "given_axis is unlike its rule"),
        ({"name": "view"}, "already an op"),
    ],
)
def test_a_record_that_is_wrong_cannot_be_defined(change, message):
    with pytest.raises(TypeError, match=message):
        define(Op(**SCALED | change))


def test_a_mixed_axis_may_count_from_the_end():
    assert OPS["cumsum"].mixed_axes(0, Spec(torch.float32, (4, 8)), {"axis": -2}) == {0}


def test_a_record_alone_is_enough_for_torch_triton_and_files(monkeypatch, tmp_path):
    monkeypatch.setitem(OPS, "scaled", Op(**SCALED))
    for backend in ("torch", "triton"):
        check("scaled", "float32", backend, True, tmp_path)
    if api.installed_name():
        with pytest.raises(glulam.errors.EngineError, match="scaled has no TensorRT lowering"):
            check("scaled", "float32", "tensorrt", True, tmp_path)
    monkeypatch.delitem(OPS, "scaled")
    with pytest.raises(glulam.errors.EngineError, match=r"'scaled'.*upgrade glulam"):
        glulam.load_engine(tmp_path)
