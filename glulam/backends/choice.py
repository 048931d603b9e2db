"""Choosing a backend, and finding the interpreter of one."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterable

import torch

from glulam import logger
from glulam.backends.interpreter import Interpreter
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.build import runs_here
from glulam.distributed.mpi import rank_device
from glulam.dtypes import FP8
from glulam.errors import installed, require, unknown

BACKENDS = ("tensorrt", "triton", "torch")
CHOICES = (*BACKENDS, "auto", "fastest")

_HOPPER = (9, 0)
"""The one generation of GPUs on which Triton has been measured against TensorRT."""

_TENSORRT_NEEDS = {torch.bfloat16: (8, 0), FP8: (8, 9)}
"""The least compute capability for a dtype. The other backends take every dtype on every GPU."""


def choose_backend(name: str, dtypes: Iterable[torch.dtype] = ()) -> str:
    """The backend that `name` stands for, for a network of `dtypes`, if it is not one itself."""
    if name in BACKENDS:
        return name
    if name not in CHOICES:
        raise unknown("backend", name, CHOICES)
    if not torch.cuda.is_available():
        logger.info('backend: torch, as there is no GPU; backend="tensorrt" builds one to deploy')
        return "torch"
    if torch.version.hip:
        logger.info("backend: torch, as the others need an NVIDIA GPU")
        return "torch"
    outrun = installed("triton") and torch.cuda.get_device_capability(rank_device()) == _HOPPER
    if not (name == "fastest" and outrun) and tensorrt_runs(dtypes):
        chosen = "tensorrt"
        if outrun and api.is_rtx():
            _say_that_triton_is_faster()
    else:
        chosen = "triton" if installed("triton") else "torch"
    logger.info("backend: %s on %s", chosen, torch.cuda.get_device_name(rank_device()))
    return chosen


@functools.cache
def _say_that_triton_is_faster() -> None:
    """Cached, so that it warns once."""
    logger.warning(
        '"auto" chose TensorRT-RTX, which on this GPU is much slower than Triton; '
        'pass backend="fastest", or backend="tensorrt" if you need a plan'
    )


def tensorrt_runs(dtypes: Iterable[torch.dtype]) -> bool:
    """Whether TensorRT can run a network of `dtypes` on this rank's GPU."""
    capability = torch.cuda.get_device_capability(rank_device())
    supported = all(capability >= _TENSORRT_NEEDS.get(dtype, capability) for dtype in dtypes)
    return supported and bool(api.installed_name()) and runs_here()


def interpreter_for(backend: str) -> type[Interpreter]:
    """The program of the torch or the Triton backend."""
    if backend == "torch":
        return Interpreter
    require("triton", "the Triton backend")
    cls: type[Interpreter] = importlib.import_module("glulam.backends.triton.program").TritonProgram
    return cls
