"""Reductions, with torch's dtypes: indices and sums of integers are int64."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from glulam import functional as fn
from glulam.dtypes import FLOATS, working_dtype
from glulam.errors import ArgumentError
from glulam.functional.from_torch.table import define
from glulam.functional.reductions import Axes, first_place
from glulam.functional.size import larger
from glulam.functional.tensor import Tensor, axes_of
from glulam.graph.shapes import spec_of


def _axes(dim: Axes) -> Axes:
    """torch takes no axes for all of them."""
    return None if dim in ((), []) else dim


def _summed(x: Tensor, dtype: Any, function: Callable[..., Any], *args: Any) -> Any:
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    return function(x.cast(dtype), *args).cast(dtype)


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, dim=None, keepdim=False, *, dtype=None: _summed(
        input, dtype, function, _axes(dim), keepdim
    )


def _along(function: Callable[..., Any]) -> Callable[..., Any]:
    def row(input: Tensor, dim: int | None, dtype: Any = None) -> Any:
        if dim is None:  # torch then guesses an axis, and warns
            raise ArgumentError(f"{function.__name__} needs its dim")
        return _summed(input, dtype, function, dim)

    return row


def _place(kind: str, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return fn.view(_place(kind, fn.flatten(input), 0), [1] * input.rank() * keepdim)
    return first_place(input, getattr(fn, kind)(input, dim, True), dim, keepdim).cast("int64")


def _extreme(
    kind: str, input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    """Of all elements, of two tensors, or along an axis and with the indices."""
    if other is not None or isinstance(dim, Tensor):
        return getattr(fn, f"{kind}imum")(input, dim if other is None else other)
    values = getattr(fn, kind)(input, dim, keepdim)
    if dim is None:
        return values
    return getattr(torch.return_types, kind)((values, _place(kind, input, dim, keepdim)))


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = fn.topk(input, k, dim, largest)
    return torch.return_types.topk((values, indices.cast("int64")))


def _any(input: Tensor, dim: Axes = None, keepdim: bool = False, *, of: bool = True) -> Any:
    found = fn.sum(fn.eq(input.cast("bool"), of), dim, keepdim) > 0
    return (found == of).cast(torch.uint8 if input.dtype == torch.uint8 else torch.bool)


def _wide(x: Tensor) -> Any:
    if x.dtype not in FLOATS:
        raise ArgumentError(f"this reduction needs floats, not {spec_of(x)}")
    return x.cast(working_dtype(x.dtype))


def _spread(
    power: float,
    input: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: int | None = None,
) -> Any:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (_axes(dim), unbiased)
    x, count = _wide(input), math.prod(input.shape[axis] for axis in axes_of(input, dim))
    squares = fn.sum((x - fn.mean(x, dim, True)) ** 2, dim, keepdim)
    free = larger(count - (unbiased if correction is None else correction), 0)
    return ((squares / free) ** power).cast(input.dtype)


def _norm(
    input: Tensor, p: Any = 2, dim: Axes = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    x, p, dim = fn.abs(_wide(input)), 2 if p in ("fro", None) else p, _axes(dim)
    if isinstance(p, str) or p == 0:
        raise ArgumentError(f"the norm p={p!r} cannot be part of a network")
    if math.isinf(p):
        return (fn.max if p > 0 else fn.min)(x, dim, keepdim).cast(dtype or input.dtype)
    return (fn.sum(x**p, dim, keepdim) ** (1 / p)).cast(dtype or input.dtype)


def _logsumexp(input: Tensor, dim: Axes, keepdim: bool = False) -> Any:
    x = _wide(input)
    top = fn.max(x, dim, True).nan_to_num(0, 0, 0)
    y = (fn.log(fn.sum(fn.exp(x - top), dim, True)) + top).cast(input.dtype)
    return y if keepdim else fn.squeeze(y, dim)


define(
    {
        **{name: _total(getattr(fn, name)) for name in ("sum", "prod", "mean")},
        **{name: _along(getattr(fn, name)) for name in ("cumsum", "softmax", "log_softmax")},
        **{kind: partial(_extreme, kind) for kind in ("max", "min")},
        **{f"arg{kind}": partial(_place, kind) for kind in ("max", "min")},
        "amax": lambda input, dim=(), keepdim=False: fn.max(input, _axes(dim), keepdim),
        "amin": lambda input, dim=(), keepdim=False: fn.min(input, _axes(dim), keepdim),
        "topk": _topk,
        "any": _any,
        "all": partial(_any, of=False),
        "var": partial(_spread, 1),
        "std": partial(_spread, 0.5),
        "norm": _norm,
        "linalg.vector_norm": lambda x, ord=2, dim=None, keepdim=False, *, dtype=None: _norm(
            x, ord, dim, keepdim, dtype
        ),
        "normalize": lambda input, p=2.0, dim=1, eps=1e-12: (
            input / _norm(input, p, dim, True).clamp(min=eps)
        ),
        "logsumexp": _logsumexp,
    }
)
