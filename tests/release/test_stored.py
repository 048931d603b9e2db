"""What commit 8d316cb stored opens whole, and gives the results that it gave then."""

import lzma
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import frozen
from support.backends import GPU, can_run
from support.networks import needs_tensorrt, run_plan
from support.ranks import on_shared_ranks

import glulam
from glulam.errors import ArgumentError
from glulam.testing.compare import ROUNDING, SAME_SCHEME, measure

STORED = Path(__file__).parents[1] / "fixtures" / "8d316cb"
RESULTS = load_file(STORED / "results.safetensors")
ENGINES = sorted(name.removesuffix(".x") for name in RESULTS if name.endswith(".x"))
FLOATS = ("float", "activation", "two-profiles", "int8_weight_only")


def check(y, name):
    """Another kernel may round an inner value the other way, and so take the next code."""
    expected = RESULTS[f"{name}.y"]
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    assert measure(y, expected).within(ROUNDING[torch.float16] if name in FLOATS else SAME_SCHEME)


def on_each_backend(name):
    ranks = [pytest.mark.mpi] * (name == "two-ranks")
    on_gpu = [pytest.mark.gpu] * (GPU or not can_run("triton", "float16", name))
    yield pytest.param("torch", name, marks=ranks)
    yield pytest.param("triton", name, marks=ranks + on_gpu)


@pytest.mark.parametrize(("backend", "name"), [p for n in ENGINES for p in on_each_backend(n)])
def test_an_engine_gives_its_recorded_result(backend, name):
    arguments = STORED / "engines" / f"{backend}-{name}", RESULTS[f"{name}.x"]
    if name == "two-ranks":
        results = on_shared_ranks(frozen.run_my_rank, 2, *arguments)
    else:
        results = [frozen.run_my_rank(*arguments)]
    for y in results:
        check(y, name)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("name", ENGINES)
def test_an_engine_can_be_saved_again(backend, name, tmp_path):
    folder = STORED / "engines" / f"{backend}-{name}"
    engines = [glulam.load_engine(folder, rank=r) for r in range(1 + (name == "two-ranks"))]
    for engine in engines:
        engine.save(tmp_path)
    again = glulam.load_engine(tmp_path, rank=0)
    assert again.explain() == engines[0].explain()
    if backend == "torch" and len(engines) == 1:
        assert torch.equal(again(RESULTS[f"{name}.x"]), engines[0](RESULTS[f"{name}.x"]))


def test_an_engine_is_called_as_it_was():
    engine = glulam.load_engine(STORED / "engines" / "torch-float")
    x = frozen.X.repeat(3, 1).view(2, 18, 16)
    check(engine(x=x)[0, :12], "float")
    mixer = glulam.load_engine(STORED / "engines" / "torch-mixer")
    with pytest.raises(ArgumentError, match=r"outside the engine's range: x \[1..4, 4, 16\]"):
        mixer(frozen.X)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_a_plan_of_two_profiles_runs_and_is_refitted(backend):
    plan = (STORED / f"{backend}-two-profiles.plan").read_bytes()
    parts = [run_plan(plan, backend, x=x)["y"] for x in frozen.X.split([2, 10])]
    check(torch.cat(parts), "two-profiles")
    builder, network = frozen.network(other := frozen.gated(step=0.7), [(1, 2, 8), (9, 12, 16)])
    y = run_plan(builder.refit_engine(network, plan), backend, x=frozen.X)["y"]
    assert measure(y, other(frozen.X)).within(ROUNDING[torch.float16])


@needs_tensorrt
@pytest.mark.parametrize("name", frozen.REFITTABLE)
def test_a_tensorrt_plan_is_refitted(name, device):
    plan = lzma.decompress((STORED / f"tensorrt-{name}-refittable.plan.xz").read_bytes())
    builder, network = frozen.network(frozen.REFITTABLE[name](), [(1, 3, 16)])
    refitted = builder.refit_engine(network, plan)
    for each in (plan, refitted) if device.type == "cuda" and name != "half" else ():
        check(run_plan(each, "tensorrt", x=RESULTS[f"{name}.x"])["y"], name)
    with pytest.raises(ArgumentError, match="differs from the engine's in more than its weights"):
        builder.refit_engine(frozen.network(frozen.packed(), [(1, 3, 16)])[1], plan)


@pytest.mark.parametrize("name", sorted(path.name for path in (STORED / "checkpoints").iterdir()))
def test_a_checkpoint_gives_its_recorded_result(name, tmp_path):
    folder = STORED / "checkpoints" / name
    check(glulam.load_mlp(folder)(frozen.X), name)
    glulam.save_checkpoint(folder, tmp_path, tp_size=2)
    for rank in ("rank0.safetensors", "rank1.safetensors"):
        assert (tmp_path / rank).read_bytes() == (folder / rank).read_bytes()
