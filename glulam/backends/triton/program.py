"""Scheduling a graph on the Triton kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch

from glulam.backends.interpreter import Call, Interpreter
from glulam.backends.program import Step
from glulam.backends.triton.fusion import Chain, find_chains
from glulam.backends.triton.merge import merge_gates
from glulam.distributed import mpi
from glulam.errors import EngineError
from glulam.formula.tracing import Formula, trace
from glulam.graph.node import Graph, Node
from glulam.graph.ports import Port
from glulam.kernels import target
from glulam.kernels.activation import activate
from glulam.kernels.matmul.launch import Matmul
from glulam.kernels.matmul.problem import Problem
from glulam.kernels.quantize import quantize
from glulam.quantization.formats import FP8_PER_TENSOR


class TritonProgram(Interpreter):
    """Kernels compile on first use, and Triton keeps them on disk."""

    backend = "triton"

    def __init__(self, graph: Graph, inputs: Sequence[Port]) -> None:
        super().__init__(merge_gates(graph), inputs)

    def device(self) -> torch.device:
        return self._device

    @cached_property
    def _device(self) -> torch.device:
        if target.runs_on_cpu():
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise EngineError(
                "a Triton engine runs on a CUDA GPU, and torch finds none here; save it and run "
                'it on a GPU, or build with backend="torch"'
            )
        values = [n.attrs["value"] for n in self._graph.nodes if n.op == "constant"]
        return next((value.device for value in values if value.is_cuda), None) or mpi.rank_device()

    def _schedule(self) -> list[Call]:
        fp8 = not torch.cuda.is_available() or target.target_of(self._device).capability >= (8, 9)
        return [
            _call(item) if isinstance(item, Chain) else Call.in_torch(item)
            for item in find_chains(self._graph, fp8)
        ]

    def run(
        self, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor] | None = None
    ) -> dict[str, torch.Tensor]:
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            return super().run(inputs, outputs)


def _call(chain: Chain) -> Call:
    inputs, outputs = chain.operands, chain.nodes[-1:]
    if chain.quantize:
        scale = chain.quantize.operands[1]
        if scale in chain.nodes:
            outputs = (*outputs, scale)
        else:
            inputs = (*inputs, scale)
    function: Callable[..., Any]
    if chain.linear:
        problem = _problem(chain, chain.linear)
        rescaled = _rescaled(chain, chain.linear) if problem.suits_cublas else None
        function = Matmul(problem, chain.linear.dtype, chain.formula, chain.format, rescaled)
        kernel = "Triton matmul" + (", operands widened" if problem.widen else "")
        kernel += " (cuBLAS for token counts where it wins)" * problem.suits_cublas
    else:
        function, kernel = _elementwise(chain, static=len(outputs) == 1), "Triton elementwise"
    return Call(function, inputs, outputs, Step.of(chain.nodes, kernel))


def _elementwise(chain: Chain, static: bool) -> Callable[..., Any]:
    formula, format, count = chain.formula, chain.format, len(chain.operands)

    def function(*tensors: torch.Tensor) -> Any:
        operands = torch.broadcast_tensors(*tensors[:count])
        options: dict[str, Any] = {"dependent": target.launches_early(operands[0].device)}
        if formula and format is None:
            return activate(formula, *operands, layout=chain.layout, **options)
        options |= {"format": format, "scale": tensors[-1] if static else None}
        result = quantize(formula, *operands, layout=chain.layout, **options)
        return result.codes if static else (result.codes, result.scale)

    return function


def _problem(chain: Chain, linear: Node) -> Problem:
    (x, weight, *_), w_scale = linear.operands, linear.inputs[4]
    x_format, w_format = linear.attrs["x_format"], linear.attrs["weight_format"]
    block = (w_format and w_format.columns) or 0
    scale_rows = (w_format and w_format.rows) or 0
    if w_scale and scale_rows and not block and _is_uniform(w_scale.attrs["value"], chain):
        scale_rows = 0
    # A gate's two scales can be settled after the product, but only in bfloat16's range.
    rescalable = not chain.layout or (linear.inputs[2] is None and linear.dtype == torch.bfloat16)
    one_scale = x_format == FP8_PER_TENSOR and not scale_rows and rescalable
    aligned = not any(length % 16 for length in weight.shape) and linear.dtype != torch.float32
    return Problem(
        channels=chain.nodes[-1].shape[-1],
        depth=weight.shape[1],
        interleave=(chain.layout and chain.layout.interleave) or 0,
        x_bytes=x.dtype.itemsize,
        w_bytes=weight.dtype.itemsize,
        per_token=bool(x_format and x_format.rows and not block),
        scale_rows=scale_rows,
        block=block,
        widen=x.dtype != weight.dtype or bool(w_format and w_format.exponent_scale),
        suits_cublas=w_format is None or (one_scale and aligned),
    )


def _is_uniform(row_scales: torch.Tensor, chain: Chain) -> bool:
    """Whether the gate's rows share a scale and the linear part's do, as after a merge in "fp8"."""
    scales, layout = row_scales.flatten(), chain.layout
    parts = [layout.part(scales, gate) for gate in (True, False)] if layout else [scales]
    return all(bool((part == part[0]).all()) for part in parts)


def _rescaled(chain: Chain, linear: Node) -> Formula | None:
    """The gate's formula, for a linear part that was multiplied by the gate's scale."""
    formula, scale = chain.formula, linear.inputs[4]
    if not (formula and scale and chain.layout):
        return None
    scales = scale.attrs["value"].flatten()
    ratio = float(chain.layout.part(scales, gate=False)[0] / scales[0])
    return trace(lambda gate, part: formula(gate, part * ratio), arity=2)
