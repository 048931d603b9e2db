"""Formulas and casts."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from glulam.dtypes import FP8, DTypeLike, as_dtype
from glulam.errors import ArgumentError
from glulam.formula.tracing import trace
from glulam.functional.tensor import Tensor, Value, apply
from glulam.graph.shapes import spec_of


def pointwise(function: Callable[..., Any], *operands: Value) -> Any:
    """An elementwise formula of broadcast operands, computed in float32 and rounded once.

    As in torch, an operand of no axes does not widen the result.
    """
    for x in operands:
        if not x.dtype.is_floating_point or x.dtype.itemsize == 1:
            raise ArgumentError(f"arithmetic needs floats, not {spec_of(x)}; cast it first")
    deciding = [x for x in operands if len(x.shape)] or operands
    dtype = reduce(torch.promote_types, [x.dtype for x in deciding])
    if any(isinstance(x, Tensor) for x in operands):
        function = trace(function, len(operands))
        if dtype != torch.float64:  # which TensorRT lacks, and numpy's scalars are
            operands = tuple(cast(x, "float32") if x.dtype.itemsize > 4 else x for x in operands)
    return apply("pointwise", *operands, formula=function, dtype=dtype)


def cast(input: Value, dtype: DTypeLike) -> Any:
    """`input` in another dtype. FP8 needs a scale, so it comes from `quantize`."""
    dtype = as_dtype(dtype)
    if dtype == input.dtype:
        return input
    if FP8 in (dtype, input.dtype):
        raise ArgumentError("a cast cannot make or read FP8; use quantize or dequantize")
    return apply("cast", input, dtype=dtype)
