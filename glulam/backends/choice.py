"""Choosing a backend, and making its program from a graph or a plan."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import torch

from glulam import logger
from glulam.backends.interpreter import Interpreter
from glulam.backends.plan import MARKER, read_plan
from glulam.backends.program import Description, Program
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.build import runs_here
from glulam.backends.tensorrt.program import TensorRTProgram
from glulam.errors import EngineError, installed, require, unknown
from glulam.graph.freeze import freeze
from glulam.graph.node import Graph
from glulam.graph.ports import Port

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


def _interpreter(backend: str) -> type[Interpreter]:
    if backend == "torch":
        return Interpreter
    require("triton", "the Triton backend")
    cls: type[Interpreter] = importlib.import_module("glulam.backends.triton.program").TritonProgram
    return cls


def interpret(backend: str, graph: Graph, inputs: Sequence[Port]) -> Program:
    """A snapshot of `graph` on the torch or the Triton backend."""
    return _interpreter(backend)(freeze(graph), inputs)


def load_program(plan: bytes, description: Description | None = None) -> Program:
    """The program in a plan. Given its description, a TensorRT plan loads with no GPU."""
    if not plan.startswith(MARKER):
        return TensorRTProgram(plan, description)
    backend, graph, inputs = read_plan(plan)
    if backend not in ("triton", "torch"):
        raise EngineError(f"the engine is for an unknown backend, {backend!r}; upgrade glulam")
    return _interpreter(backend)(graph, inputs)
