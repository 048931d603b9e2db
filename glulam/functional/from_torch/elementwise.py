"""Arithmetic, comparisons, casts and activations. An activation is one formula, so it fuses."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from glulam import functional as fn
from glulam.errors import ArgumentError, unknown
from glulam.functional.elementwise import Operand, as_value, of_floats, of_kind, pointwise
from glulam.functional.elementwise import true_divide as divide
from glulam.functional.from_torch.table import define
from glulam.functional.operators import BINARY, COMPARISONS
from glulam.functional.tensor import Tensor
from glulam.graph.ops.elementwise import OF_FLOATS


def _of_two(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda input, other: function(input, other)


def _with_alpha(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda input, other, *, alpha=1: function(input, other if alpha == 1 else other * alpha)


def _logical(kind: str) -> Callable[..., Any]:
    return lambda input, other: BINARY[kind](input.cast("bool"), other.cast("bool"))


def _formula(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda input: pointwise(function, of_floats(input))


def _rounding(kind: str) -> Callable[..., Any]:
    return lambda input: of_kind(kind, input) if input.dtype.is_floating_point else input


def _div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in (None, "floor", "trunc"):
        raise unknown("rounding_mode", rounding_mode, ("floor", "trunc"))
    if rounding_mode != "trunc":
        return (fn.floordiv if rounding_mode else divide)(input, other)
    y = fn.div(input, other)
    return fn.where(y < 0, y.ceil(), y.floor()) if y.dtype.is_floating_point else y


def _masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Any:
    return fn.where(mask, as_value(value, input.dtype), input)


def _nan_to_num(input: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not input.dtype.is_floating_point:
        return input
    most = torch.finfo(input.dtype).max
    y = fn.where(fn.eq(input, math.inf), most if posinf is None else posinf, input)
    y = fn.where(fn.eq(input, -math.inf), -most if neginf is None else neginf, y)
    return fn.where(input.isnan(), nan or 0.0, y)


def _to(input: Tensor, *like: Any, dtype: Any = None, copy: bool = False) -> Any:
    """A device is passed over: the whole engine is on one."""
    if any(isinstance(x, bool) for x in like):
        raise ArgumentError("in a network, `to` takes non_blocking and copy as keywords")
    given = (torch.device(x) if isinstance(x, str) else x for x in like)
    dtypes = [getattr(x, "dtype", x) for x in (dtype, *given, input)]
    y = input.cast(next(x for x in dtypes if isinstance(x, torch.dtype)))
    return y.clone() if copy else y


def _cast_to(dtype: str) -> Callable[..., Any]:
    return lambda input: input.cast(dtype)


def _elu(input: Tensor, alpha: float = 1.0, width: float = 1.0, scale: float = 1.0) -> Any:
    def formula(x: Any) -> Any:
        below = x.clamp(max=0.0) / width  # tanh(u / 2) (e^u + 1) is e^u - 1, and does not cancel
        return scale * (x.relu() + alpha * (below / 2).tanh() * (below.exp() + 1))

    return pointwise(formula, input)


def _leaky(x: Any, slope: Any) -> Any:
    return torch.where(x > 0, x, x * slope)


def _prelu(input: Tensor, weight: Tensor) -> Any:
    return pointwise(_leaky, input, weight.view([-1, *[1] * (input.rank() - 2)]))


def _hardsigmoid(x: Any) -> Any:
    return (x + 3).clamp(0.0, 6.0) / 6


def _glu(input: Tensor, dim: int = -1) -> Any:
    return fn.glu(input.transpose(dim, -1)).transpose(dim, -1) if dim != -1 else fn.glu(input)


_ROUNDINGS = "round", "floor", "ceil"
_CASTS = {"float": "float32", "half": "float16", "double": "float64", "int": "int32"}
_CASTS |= {"long": "int64", "bfloat16": "bfloat16", "bool": "bool"}

define(
    {
        "add": _with_alpha(fn.add),
        "sub subtract": _with_alpha(fn.sub),
        "mul multiply": _of_two(fn.mul),
        "div divide true_divide": _div,
        "floor_divide __floordiv__": _of_two(fn.floordiv),
        "remainder": _of_two(fn.modulo),
        "pow __pow__": lambda input, exponent: fn.pow(input, exponent),
        "maximum": _of_two(fn.maximum),
        "minimum": _of_two(fn.minimum),
        **{f"{name} __{name}__": _of_two(compare) for name, compare in COMPARISONS.items()},
        **{f"bitwise_{x} __{x}__": _of_two(BINARY[x]) for x in ("and", "or", "xor")},
        **{f"logical_{x}": _logical(x) for x in ("and", "or", "xor")},
        "logical_not": lambda input: ~input.cast("bool"),
        "torch.where": lambda condition, input, other: fn.where(condition, input, other),
        "Tensor.where": lambda input, condition, other: fn.where(condition, input, other),
        "masked_fill": _masked_fill,
        "clamp clip": lambda input, min=None, max=None: fn.clip(input, min, max),
        "clamp_min": lambda input, min: fn.clip(input, min, None),
        "clamp_max": lambda input, max: fn.clip(input, None, max),
        "nan_to_num": _nan_to_num,
        "neg negative": lambda input: -input,
        "square": lambda input: input * input,
        "sign": lambda input: (input > 0).cast(input.dtype) - (input < 0).cast(input.dtype),
        "isfinite": lambda input: ~(input.isnan() | input.isinf()),
        **{name: getattr(fn, name) for name in ("abs", "sqrt", "exp", "log")},
        **{name: partial(of_kind, name) for name in OF_FLOATS if name not in _ROUNDINGS},
        **{name: _rounding(name) for name in _ROUNDINGS},
        "rsqrt": _formula(lambda x: 1 / x.sqrt()),
        "reciprocal": _formula(lambda x: 1 / x),
        "log1p": _formula(lambda x: x.log1p()),
        "log2": _formula(lambda x: x.log() / math.log(2)),
        "log10": _formula(lambda x: x.log() / math.log(10)),
        "erf": _formula(lambda x: x.erf()),
        "torch.tanh Tensor.tanh": _formula(fn.tanh),
        "torch.sigmoid Tensor.sigmoid": _formula(fn.sigmoid),
        "clone": lambda input: input,
        "copy": lambda input, src: fn.expand(src.cast(input.dtype), input.shape),
        "fill": lambda input, value: torch.full_like(input, value),
        "zero": lambda input: torch.zeros_like(input),
    }
)
define(
    {
        "to": _to,
        "type_as": lambda input, other: input.cast(other.dtype),
        **{f"Tensor.{name}": _cast_to(dtype) for name, dtype in _CASTS.items()},
        "is_floating_point": lambda input: input.dtype.is_floating_point,
    },
    views=True,
)
define(
    {
        "relu": lambda input: fn.relu(input),
        "silu": lambda input: fn.silu(input),
        "gelu": lambda input, approximate="none": fn.gelu(input, approximate),
        "softplus": lambda input, beta=1.0, threshold=20.0: fn.softplus(input, beta, threshold),
        "mish": lambda input: pointwise(lambda x: x * fn.softplus(x).tanh(), input),
        "logsigmoid": _formula(lambda x: x.clamp(max=0.0) - (-x.abs()).exp().log1p()),
        "softsign": _formula(lambda x: x / (x.abs() + 1)),
        "elu": lambda input, alpha=1.0: _elu(input, alpha),
        "celu": lambda input, alpha=1.0: _elu(input, alpha, width=alpha),
        "selu": lambda input: _elu(input, 1.6732632423543772, scale=1.0507009873554805),
        "leaky_relu": lambda input, negative_slope=0.01: pointwise(
            partial(_leaky, slope=negative_slope), input
        ),
        "prelu": _prelu,
        "hardtanh": lambda input, min_val=-1.0, max_val=1.0: fn.clip(input, min_val, max_val),
        "relu6": lambda input: fn.clip(input, 0, 6),
        "hardsigmoid": _formula(_hardsigmoid),
        "hardswish": _formula(lambda x: x * _hardsigmoid(x)),
        "glu": _glu,
    }
)
