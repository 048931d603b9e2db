"""A linear, with what its kernel's epilogue can take: an activation, a residual, a quantization."""

from __future__ import annotations

from dataclasses import replace

import torch

from glulam.backends.interpreter import Call
from glulam.backends.triton.patterns.tail import Tail, has_values, tail_at
from glulam.backends.triton.weights import has_constant_weights, operands_of, weights_of
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula, trace
from glulam.graph.node import Graph, Node
from glulam.kernels.matmul.launch import Matmul
from glulam.kernels.matmul.problem import Problem
from glulam.quantization.formats import (
    FP8_1X128,
    FP8_128X128,
    FP8_PER_ROW,
    FP8_PER_TENSOR,
    INT8_PER_ROW,
    MXFP8,
    Format,
)
from glulam.quantization.woven import Woven

_PRODUCTS = {
    None: (None, INT8_PER_ROW),
    FP8_PER_TENSOR: (FP8_PER_TENSOR, FP8_PER_ROW),
    FP8_PER_ROW: (FP8_PER_ROW,),
    INT8_PER_ROW: (INT8_PER_ROW,),
    FP8_1X128: (FP8_128X128, FP8_1X128),
    MXFP8: (MXFP8,),
}
"""For each format of the input, the weight formats that the kernels take besides `Woven`."""


def multiplies(x_format: Format | None, format: Format | None) -> bool:
    return isinstance(format, Woven) or format in _PRODUCTS.get(x_format, ())


def match(graph: Graph, node: Node) -> Call | None:
    tail = tail_at(graph, node)
    linear = tail.source
    if not (has_constant_weights(linear) and has_values(linear) and tail.owns(graph, linear)):
        return None
    known = multiplies(linear.attrs["x_format"], linear.attrs["weight_format"])
    if not (known and _fits_epilogue(tail, linear)):
        return None
    problem, formula = _problem(tail, linear), tail.formula
    if formula and tail.others and not tail.layout:
        formula = _on_rounded(formula, linear.dtype)
    rescaled = _rescaled(tail, linear) if problem.suits_cublas else None
    kernel = "Triton matmul" + ", operands widened" * problem.widen
    kernel += " above 16 tokens, and each block's sums scaled up to 16" * problem.exponent_scales
    kernel += " (cuBLAS for token counts where it wins)" * problem.may_take_cublas
    function = Matmul(problem, linear.dtype, formula, tail.format, rescaled)
    inputs = linear.inputs[0], *operands_of(linear), tail.static_scale, *tail.others
    return Call(function, inputs, tail.outputs, (linear, *tail.nodes), kernel)


def _fits_epilogue(tail: Tail, linear: Node) -> bool:
    """A tile sees too little of a row for a token's scale, so only two formats can be written."""
    format = FP8_1X128 if linear.attrs["x_format"] == FP8_1X128 else FP8_PER_TENSOR
    return is_laid_out(tail) and tail.format in (None, format)


def is_laid_out(tail: Tail) -> bool:
    """Whether a tile of the product holds all that the formula reads of it for a result."""
    result = tail.quantize.operands[0] if tail.quantize else tail.outputs[0]
    if result.dtype != tail.source.dtype:
        return False
    if tail.layout:
        return bool(tail.layout.gate_first and tail.layout.interleave)
    return result.shape == tail.source.shape


def _on_rounded(formula: Formula, dtype: torch.dtype) -> Formula:
    """A residual may cancel most of the product, so it meets the rounded one, as in eager mode."""
    return trace(lambda y, *others: formula.inline(y.rounded(dtype), *others), formula.arity)


def problem_of(tail: Tail) -> Problem:
    """What the shapes and formats tell of a linear, plain or grouped."""
    linear = tail.source
    x, weight = linear.operands[0], weights_of(linear)["codes"]
    x_format, w_format = linear.attrs["x_format"], linear.attrs["weight_format"]
    rows, depth = weight.shape[-2:]
    problem = Problem(
        channels=rows // 2 if tail.layout else rows,
        depth=depth,
        interleave=(tail.layout and tail.layout.interleave) or 0,
        x_bytes=x.dtype.itemsize,
        w_bytes=weight.dtype.itemsize,
    )
    if isinstance(w_format, Woven):
        return replace(
            problem,
            depth=int(x.shape[-1]),
            w_bytes=2,
            scale_rows=int(weights_of(linear)["scale"] is not None),
            widen=True,
            group_size=w_format.columns,
            span=w_format.span,
            span_entries=w_format.span_entries,
            is_fp4=w_format.is_fp4,
        )
    block = (w_format and w_format.columns) or 0
    exponent_scales = bool(w_format and w_format.exponent_scale)
    return replace(
        problem,
        per_token=bool(x_format and x_format.rows and not block),
        scale_rows=(w_format and w_format.rows) or 0,
        block=block,
        exponent_scales=exponent_scales,
        widen=x.dtype != weight.dtype or exponent_scales,
    )


def _problem(tail: Tail, linear: Node) -> Problem:
    problem, (weight, bias, w_scale, *_) = problem_of(tail), weights_of(linear).values()
    if problem.scale_rows and not problem.block and _is_uniform(w_scale, tail.layout):
        problem = replace(problem, scale_rows=0)
    # A gate's two scales can be settled after the product, but only in bfloat16's range.
    rescalable = not tail.layout or (bias is None and linear.dtype == torch.bfloat16)
    one_scale = linear.attrs["x_format"] == FP8_PER_TENSOR and not problem.scale_rows and rescalable
    aligned = not (len(weight) % 16 or problem.depth % 16) and linear.dtype != torch.float32
    return replace(
        problem,
        suits_cublas=not linear.attrs["weight_format"] or (one_scale and aligned),
        has_residual=bool(tail.others) and not tail.layout,
        only_adds=_only_adds(tail, linear),
    )


def _only_adds(tail: Tail, linear: Node) -> bool:
    """cuBLAS can do that itself."""
    sums = trace(lambda y, other: y + other, 2), trace(lambda y, other: other + y, 2)
    plain = len(linear.operands) == 2 and not tail.format and tail.formula in sums
    return plain and [x.dtype for x in tail.others] == [linear.operands[0].dtype] == [linear.dtype]


def _is_uniform(row_scales: torch.Tensor, layout: GateLayout | None) -> bool:
    """Whether the gate's rows share a scale and the linear part's do, as after a merge in "fp8"."""
    scales = row_scales.flatten()
    parts = [layout.part(scales, gate) for gate in (True, False)] if layout else [scales]
    return all(bool((part == part[0]).all()) for part in parts)


def _rescaled(tail: Tail, linear: Node) -> Formula | None:
    """The gate's formula, for a linear part that was multiplied by the gate's scale."""
    formula, scale = tail.formula, linear.inputs[4]
    if not (formula and scale and tail.layout):
        return None
    scales = scale.attrs["value"].flatten()
    ratio = float(tail.layout.part(scales, gate=False)[0] / scales[0])
    return trace(lambda gate, part, *rest: formula.inline(gate, part * ratio, *rest), formula.arity)
