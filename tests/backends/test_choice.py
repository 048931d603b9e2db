"""What `auto` and `doctor` make of other GPUs, and of a TensorRT that does not work."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import glulam
from glulam.backends import choice
from glulam.backends.tensorrt import api
from glulam.cli import doctor
from glulam.errors import EngineError
from glulam.kernels import target
from glulam.layers import MLP

needs_rtx = pytest.mark.skipif(not api.is_rtx(), reason="needs TensorRT-RTX")


@pytest.fixture
def pretend(monkeypatch):
    """Gives torch a GPU of some compute capability, on which nothing can be run."""

    def pretend(major, minor, hip=None):
        gpu = SimpleNamespace(name="Some GPU", major=major, minor=minor, multi_processor_count=40)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: gpu)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(choice, "runs_here", lambda: pytest.fail("TensorRT was considered"))

    target.target_of.cache_clear()
    yield pretend
    target.target_of.cache_clear()


def mlp(dtype="float16", scheme=None):
    layer = MLP(32, 32, "relu", dtype=dtype)
    return glulam.quantize_model(layer, scheme) if scheme else layer


@pytest.mark.parametrize(
    ("capability", "dtype", "scheme"), [((8, 6), "float16", "mxfp8"), ((7, 5), "bfloat16", None)]
)
def test_auto_passes_over_tensorrt_for_a_dtype_that_the_gpu_lacks(
    capability, dtype, scheme, pretend
):
    layer = mlp(dtype, scheme)
    pretend(*capability)
    assert glulam.build(layer).backend == "triton"


@needs_rtx
def test_on_hopper_fastest_is_triton_and_auto_says_so_once(pretend, monkeypatch, caplog):
    pretend(9, 0)
    assert choice.choose_backend("fastest") == "triton"
    monkeypatch.setattr(choice, "runs_here", lambda: True)
    choice._say_that_triton_is_faster.cache_clear()
    assert [choice.choose_backend("auto") for _ in "12"] == ["tensorrt"] * 2
    assert caplog.text.count('backend="fastest"') == 1
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 9))
    assert choice.choose_backend("fastest") == "tensorrt"


@pytest.mark.gpu
def test_auto_keeps_tensorrt_for_all_else(monkeypatch):
    assert glulam.build(mlp(scheme="fp8_rowwise")).backend == "tensorrt"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    assert glulam.build(mlp("bfloat16")).backend == "tensorrt"
    assert glulam.build(mlp(scheme="fp8_rowwise")).backend == "triton"


@needs_rtx
def test_rocm_gets_the_torch_backend_or_an_error_and_is_not_hopper(pretend):
    plan = glulam.build(mlp(), backend="tensorrt")
    pretend(9, 0, hip="7.0")
    assert glulam.build(mlp()).backend == "torch"
    assert glulam.build(mlp(), backend="triton").backend == "triton"  # to run elsewhere
    with pytest.raises(EngineError, match='Some GPU is under ROCm; use backend="torch"'):
        target.target_of(torch.device("cuda", 0))
    with pytest.raises(EngineError, match="does not run under ROCm"):
        plan(torch.ones(1, 32).half())
    assert "(ROCm)" in doctor._gpu().found


CANNOT_START_CUDA = """__version__ = "10.13.0"
class ILogger:
    WARNING, INFO = 2, 3
def Builder(logger):
    raise TypeError("pybind11::init(): factory function returned nullptr")"""

ON_A_GPU = """import types, torch
gpu = types.SimpleNamespace(name="Some GPU", major=9, minor=0)
torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
torch.cuda.get_device_properties = lambda device=None: gpu
from glulam.cli import doctor, main
del doctor._PARTS["MPI"], doctor._PARTS["transformers"]  # which take seconds
raise SystemExit(main(["doctor", "--json"]))"""

BUILD = """import glulam
glulam.build(glulam.layers.MLP(8, 8, "relu", dtype="float16"), backend="tensorrt").save("engine")"""


def beside(tensorrt, script, folder):
    """Runs `script` in `folder`, where the package `tensorrt` has this source."""
    (folder / "tensorrt.py").write_text(tensorrt)
    paths = [folder, Path(glulam.__file__).parents[1], *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_a_tensorrt_that_cannot_start_cuda_is_passed_over(tmp_path):
    found = json.loads(beside(CANNOT_START_CUDA, ON_A_GPU, tmp_path).stdout)
    assert found["auto backend"]["found"] == "triton" and not found["TensorRT"]["found"]
    assert "tensorrt 10.13.0 could not start CUDA" in found["TensorRT"]["advice"]


@needs_rtx
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise OSError('libnvinfer.so.10 is missing')", "libnvinfer.so.10 is missing"),
        ("__version__ = '10.9.0.34'", "10.9.0.34 is older than 10.13"),
    ],
    ids=["broken", "old"],
)
def test_an_unusable_tensorrt_does_not_hide_tensorrt_rtx(source, cause, tmp_path):
    assert beside(source, BUILD, tmp_path).stderr.count(cause) == 1
    config = json.loads((tmp_path / "engine" / "config.json").read_text())
    assert config["tensorrt_version"] == api.version()
