"""Choosing a backend, and finding the interpreter of one."""

from __future__ import annotations

import importlib

import torch

from glulam import logger
from glulam.backends.interpreter import Interpreter
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.build import runs_here
from glulam.errors import installed, require, unknown

BACKENDS = ("tensorrt", "triton", "torch")


def choose_backend(name: str) -> str:
    """The backend that `name` stands for. Only "auto" ever falls back."""
    if name in BACKENDS:
        return name
    if name != "auto":
        raise unknown("backend", name, ("auto", *BACKENDS))
    if not torch.cuda.is_available():
        logger.info('backend: torch, as there is no GPU; backend="tensorrt" builds one to deploy')
        return "torch"
    if api.installed_name() and runs_here():
        chosen = "tensorrt"
    else:
        chosen = "triton" if installed("triton") else "torch"
    logger.info("backend: %s on %s", chosen, torch.cuda.get_device_name())
    return chosen


def interpreter_for(backend: str) -> type[Interpreter]:
    """The program of the torch or the Triton backend."""
    if backend == "torch":
        return Interpreter
    require("triton", "the Triton backend")
    cls: type[Interpreter] = importlib.import_module("glulam.backends.triton.program").TritonProgram
    return cls
