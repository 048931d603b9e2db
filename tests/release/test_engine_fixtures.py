"""Engines that earlier releases saved must load and give the same results for ever.

Never make them again. For a new format, run this file to add a folder beside the old ones.
"""

import os
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.backends import HERE
from support.cases import assert_same
from support.ranks import on_shared_ranks

import glulam
from glulam.backends.tensorrt import api
from glulam.errors import EngineError
from glulam.runtime import saving
from glulam.runtime.loading import verify_files
from glulam.runtime.storage.config import FORMAT_VERSION
from glulam.testing import assert_close

ENGINES = Path(__file__).parents[1] / "fixtures" / "engines"
BUILDS = {  # backend, scheme, ranks
    "torch": ("torch", None, 1),
    "torch-mxfp8": ("torch", "mxfp8", 1),
    "torch-fp8-tp2": ("torch", "fp8", 2),
    "triton-int8": ("triton", "int8", 1),
    "tensorrt": ("tensorrt", None, 1),
}


def wave(step, *shape):
    """Values that depend on no random generator."""
    angles = torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square() * step
    return angles.sin().view(shape).half()


X, WIDE_X = wave(0.1, 11, 8), wave(0.1, 3, 200)
FOUR_BIT = ("int4_weight_only", "nvfp4_weight_only", "mxfp4_weight_only")
WEIGHTS = {"fc": wave(0.2, 20, 8), "gate": wave(0.3, 20, 8), "proj": wave(0.4, 8, 20) / 8}


def exact():
    x, (fc, gate, proj) = X.double(), (weight.double() for weight in WEIGHTS.values())
    return (torch.nn.functional.silu(x @ fc.T) * (x @ gate.T)) @ proj.T


def run(folder, device="cpu"):
    return glulam.load_engine(folder)(X.to(device))


every_format = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@every_format
@pytest.mark.parametrize("name", ["torch", "torch-mxfp8", "triton-int8"])
def test_an_old_engine_runs(version, name, device):
    if name.startswith("triton") and torch.cuda.is_available() and device.type == "cpu":
        pytest.skip("Triton runs on the GPU here")
    result = run(ENGINES / f"format{version}" / name, device)
    assert_close(result, exact(), scheme=BUILDS[name][1])


@every_format
@pytest.mark.mpi
def test_an_old_engine_of_two_ranks_runs(version):
    for result in on_shared_ranks(run, 2, ENGINES / f"format{version}" / "torch-fp8-tp2"):
        assert_close(result, exact(), scheme="fp8")


@every_format
def test_an_old_tensorrt_engine_loads_in_its_own_tensorrt_alone(version, device, tmp_path):
    folder = tmp_path / "engine"
    shutil.unpack_archive(ENGINES / f"format{version}" / "tensorrt.tar.xz", folder)
    built_with = verify_files(folder).tensorrt_version
    if built_with != api.version():
        with pytest.raises(EngineError, match=built_with):
            glulam.load_engine(folder)
    elif device.type == "cuda":
        assert_close(run(folder, device), exact())
    else:
        assert glulam.load_engine(folder).max_tokens == 8


def test_each_op_of_format_2_gives_its_recorded_results(tmp_path):
    shutil.unpack_archive(ENGINES / "format2" / "ops.tar.xz", tmp_path, filter="data")
    folders = sorted(tmp_path.iterdir())
    assert len(folders) == 30
    for folder in folders:
        inputs, expected = torch.load(folder / "call.pt", weights_only=True)
        assert_same(glulam.load_engine(folder)(*inputs), expected)


@HERE
@pytest.mark.parametrize("scheme", FOUR_BIT)
def test_repacked_four_bit_weights_give_their_recorded_results(scheme):
    engine = glulam.load_engine(ENGINES / "format2" / f"triton-{scheme}")
    expected = load_file(ENGINES / "format2" / "four-bit-results.safetensors")[scheme]
    assert_close(engine(WIDE_X.to(engine.device)), expected)


def save_four_bits(root):
    """Triton engines, whose files hold the kernels' own layout, and the eager layers' results."""
    linear, results = glulam.layers.ColumnLinear(200, 16, bias=False, dtype="float16"), {}
    linear.weight.value = wave(0.5, 16, 200) * wave(0.6, 200)
    for scheme in FOUR_BIT:
        layer = glulam.quantize_model(linear, scheme)
        glulam.build(layer, max_tokens=8, backend="triton").save(root / f"triton-{scheme}")
        results[scheme] = layer(WIDE_X).detach()
    save_file(results, root / "four-bit-results.safetensors")


def save_each_op(folder):
    """An engine for the samples of each op that needs one rank, beside a call and its results."""
    table = runpy.run_path(str(Path(__file__).parents[1] / "graph" / "test_ops.py"))
    for name in table["ALONE"]:
        table["check"](name, "float16", "torch", True, folder / name)
        samples = table["samples_of"](name, "float16")
        inputs = torch.zeros(table["N"]), table["Samples"](name, samples).inputs
        results = [y for sample in samples for y in table["computed"](name, *sample)]
        torch.save((inputs, results), folder / name / "call.pt")


if __name__ == "__main__":
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # as in the tests, since a run must match its build
    mlp = glulam.layers.GatedMLP(8, 20, "silu", bias=False, dtype="float16")
    for name, weight in WEIGHTS.items():
        getattr(mlp, name).weight.value = weight
    (root := ENGINES / f"format{FORMAT_VERSION}").mkdir(parents=True)
    for name, (backend, scheme, ranks) in BUILDS.items():
        model = glulam.quantize_model(mlp, scheme, [X]) if scheme else mlp
        with saving(root / name) as draft:
            for rank in range(ranks):
                shard = glulam.shard(model, glulam.Mapping(ranks, rank, tp_size=ranks))
                draft.add(glulam.build(shard, max_tokens=8, backend=backend))
    save_four_bits(root)
    save_each_op(root / "ops")
    for name in ("tensorrt", "ops"):
        shutil.make_archive(root / name, "xztar", root / name)  # a tenth of the size
        shutil.rmtree(root / name)
