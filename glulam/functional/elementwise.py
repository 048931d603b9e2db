"""Arithmetic, comparisons and casts, with torch's broadcasting and its promotion of dtypes."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import torch

from glulam.dtypes import FLOATS, FP8, DTypeLike, as_dtype, as_tensor
from glulam.errors import ArgumentError
from glulam.formula.tracing import trace
from glulam.functional.size import Size
from glulam.functional.tensor import Tensor, Value, apply
from glulam.graph.shapes import spec_of

Operand: TypeAlias = Any
"""A tensor of a network or of torch, numpy data, a number, or the size of an axis."""

_IN_FORMULAS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_OF_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}


def pointwise(function: Callable[..., Any], *operands: Value) -> Any:
    """An elementwise formula of broadcast floats, computed in float32 and rounded once."""
    for x in operands:
        if x.dtype not in FLOATS:
            raise ArgumentError(f"arithmetic needs floats, not {spec_of(x)}; cast it first")
    return _formula(function, promoted(*operands), *operands)


def _formula(function: Callable[..., Any], dtype: torch.dtype, *operands: Operand) -> Any:
    """The pointwise op of `function`. Operands that are numbers become constants in its formula."""
    inline = [isinstance(x, numbers.Real) and not math.isnan(x) for x in operands]
    kept = [x for x, number in zip(operands, inline, strict=True) if not number]

    def formula(*terms: Any) -> Any:
        rest = iter(terms)
        return function(
            *(float(x) if n else next(rest) for x, n in zip(operands, inline, strict=True))
        )

    narrow = [x if getattr(x, "dtype", None) in FLOATS[:3] else _as_float(x, dtype) for x in kept]
    recorded = any(isinstance(x, Tensor) for x in narrow)
    return apply(
        "pointwise",
        *narrow,
        formula=trace(formula, len(kept)) if recorded else formula,
        dtype=dtype,
    )


def _as_float(x: Operand, dtype: torch.dtype) -> Value:
    """As in torch, integers take the result's dtype, while a lone number keeps its precision."""
    lone = not len(getattr(x, "shape", ())) and dtype != torch.float64
    return as_value(x, torch.float32 if lone else dtype)


def as_operand(x: Operand) -> Operand:
    """numpy data and lists as torch's."""
    return x if isinstance(x, Tensor | torch.Tensor | Size | numbers.Real) else as_tensor(x)


def as_value(x: Operand, dtype: torch.dtype | None = None) -> Value:
    """Any operand as a tensor, of `dtype` if one is given."""
    x = as_operand(x)
    if isinstance(x, numbers.Real):
        return torch.tensor(x, dtype=dtype or promoted(x))
    x = apply("length", of=x) if isinstance(x, Size) else x
    return cast(x, dtype or x.dtype)


def promoted(*operands: Operand) -> torch.dtype:
    """The dtype of torch's result. Numbers, and tensors of no axes, count only for their kind."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for x in operands:
        if isinstance(x, Tensor | torch.Tensor):
            if x.dtype == FP8:
                raise ArgumentError(f"arithmetic needs numbers, not {spec_of(x)}; dequantize it")
            tiers[0 if len(x.shape) else 1].append(x.dtype)
        else:
            whole = isinstance(x, Size | numbers.Integral)
            tiers[2].append(
                torch.bool if isinstance(x, bool) else torch.int64 if whole else torch.float32
            )
    widest = [reduce(torch.promote_types, tier) for tier in tiers if tier]
    return max(widest, key=lambda dtype: (dtype != torch.bool) + dtype.is_floating_point)


def binary(kind: str, left: Operand, right: Operand) -> Any:
    """One of the elementwise op's kinds. Sums and products of floats are formulas, which fuse."""
    left, right = as_operand(left), as_operand(right)
    dtype = promoted(left, right)
    if isinstance(left, numbers.Real) and isinstance(right, numbers.Real):
        left = as_value(left, dtype)
    if dtype in FLOATS and kind in (*_IN_FORMULAS, "div"):
        return _formula(_IN_FORMULAS.get(kind, operator.truediv), dtype, left, right)
    if dtype == torch.bool:
        kind = _OF_BOOLS.get(kind, kind)
        dtype = torch.int32 if kind in ("eq", "gt", "lt") else dtype
    return apply("elementwise", as_value(left, dtype), as_value(right, dtype), kind=kind)


def true_divide(left: Operand, right: Operand) -> Any:
    """torch's `/`, which gives floats for integers."""
    left, right = as_operand(left), as_operand(right)
    return _formula(operator.truediv, promoted(left, right, 1.0), left, right)


def add(left: Operand, right: Operand) -> Any:
    return binary("add", left, right)


def sub(left: Operand, right: Operand) -> Any:
    return binary("sub", left, right)


def mul(left: Operand, right: Operand) -> Any:
    return binary("mul", left, right)


def div(left: Operand, right: Operand) -> Any:
    """Integers stay integers, rounded toward zero."""
    return binary("div", left, right)


def floordiv(left: Operand, right: Operand) -> Any:
    return binary("floordiv", left, right)


def modulo(x: Operand, y: Operand) -> Any:
    """The remainder of `floordiv`, which has the sign of `y`."""
    return binary("mod", x, y)


def pow(left: Operand, right: Operand) -> Any:
    """Small whole powers and square roots of floats are formulas."""
    left, right = as_operand(left), as_operand(right)
    if isinstance(right, numbers.Real) and promoted(left, right) in FLOATS:
        size, dtype = math.fabs(right), promoted(left, right)
        if size in (0.5, 1, 2, 3, 4):
            power = (lambda x: x.sqrt()) if size < 1 else (lambda x: x ** int(size))
            return _formula(power if float(right) > 0 else lambda x: 1 / power(x), dtype, left)
    return binary("pow", left, right)


def minimum(left: Operand, right: Operand) -> Any:
    return binary("minimum", left, right)


def maximum(left: Operand, right: Operand) -> Any:
    return binary("maximum", left, right)


def gt(left: Operand, right: Operand) -> Any:
    return binary("gt", left, right)


def lt(left: Operand, right: Operand) -> Any:
    return binary("lt", left, right)


def eq(left: Operand, right: Operand) -> Any:
    return binary("eq", left, right)


def op_and(left: Operand, right: Operand) -> Any:
    return binary("and", left, right)


def op_or(left: Operand, right: Operand) -> Any:
    return binary("or", left, right)


def not_op(input: Value) -> Any:
    return apply("elementwise", input, kind="not")


def of_floats(x: Operand) -> Value:
    """As in torch, a function of integers gives float32."""
    return as_value(x, promoted(as_operand(x), 1.0))


def sqrt(input: Operand) -> Any:
    return pointwise(lambda x: x.sqrt(), of_floats(input))


def exp(input: Operand) -> Any:
    return pointwise(lambda x: x.exp(), of_floats(input))


def log(input: Operand) -> Any:
    return pointwise(lambda x: x.log(), of_floats(input))


def of_kind(kind: str, input: Operand) -> Any:
    """One of the elementwise op's functions of floats."""
    return apply("elementwise", of_floats(input), kind=kind)


def sin(input: Operand) -> Any:
    return of_kind("sin", input)


def cos(input: Operand) -> Any:
    return of_kind("cos", input)


def is_nan(input: Operand) -> Any:
    return of_kind("isnan", input)


def round(input: Value) -> Any:
    """To the nearest whole number, and a tie to the even one."""
    return of_kind("round", input) if input.dtype in FLOATS else input


def abs(input: Value) -> Any:
    if input.dtype in FLOATS:
        return pointwise(lambda x: x.abs(), input)
    return maximum(input, mul(input, -1)) if input.dtype.is_signed else input


def clip(input: Value, alpha: Operand, beta: Operand) -> Any:
    """`input`, raised to `alpha` and then lowered to `beta`. Either may be None."""
    bounds = [x for x in (alpha, beta) if x is not None]
    if bounds and input.dtype in FLOATS and all(isinstance(x, numbers.Real) for x in bounds):
        return pointwise(lambda x: x.clamp(alpha, beta), input)
    raised = input if alpha is None else maximum(input, alpha)
    return raised if beta is None else minimum(raised, beta)


def int_clip(input: Value, lower: int, upper: int) -> Any:
    return clip(input, lower, upper)


def where(condition: Operand, left: Operand, right: Operand) -> Any:
    """`left` where the bool `condition` holds, and `right` elsewhere."""
    left, right = as_operand(left), as_operand(right)
    dtype = promoted(left, right)
    operands = as_value(condition), as_value(left, dtype), as_value(right, dtype)
    return apply("elementwise", *operands, kind="where")


def cast(input: Value, dtype: DTypeLike) -> Any:
    """`input` in another dtype. FP8 needs a scale, so it comes from `quantize`."""
    dtype = as_dtype(dtype)
    if dtype == input.dtype:
        return input
    if FP8 in (dtype, input.dtype):
        raise ArgumentError("a cast cannot make or read FP8; use quantize or dequantize")
    return apply("cast", input, dtype=dtype)
