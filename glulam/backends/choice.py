"""Choosing a backend, and finding the interpreter of one."""

from __future__ import annotations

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

_TENSORRT_NEEDS = {torch.bfloat16: (8, 0), FP8: (8, 9)}
"""The least compute capability for a dtype. The other backends take every dtype on every GPU."""


def choose_backend(name: str, dtypes: Iterable[torch.dtype] = ()) -> str:
    """The backend that `name` stands for, for a network of `dtypes`. Only "auto" falls back."""
    if name in BACKENDS:
        return name
    if name != "auto":
        raise unknown("backend", name, ("auto", *BACKENDS))
    if not torch.cuda.is_available():
        logger.info('backend: torch, as there is no GPU; backend="tensorrt" builds one to deploy')
        return "torch"
    if torch.version.hip:
        logger.info("backend: torch, as the others need an NVIDIA GPU")
        return "torch"
    chosen = "tensorrt" if tensorrt_runs(dtypes) else "triton" if installed("triton") else "torch"
    logger.info("backend: %s on %s", chosen, torch.cuda.get_device_name(rank_device()))
    return chosen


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
