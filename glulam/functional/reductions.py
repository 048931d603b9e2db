"""Sums, extremes and softmax over axes. `dim` may list several, and None stands for all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from glulam.dtypes import working_dtype
from glulam.functional.elementwise import cast, exp, is_nan, log, where
from glulam.functional.lengths import arange, beside
from glulam.functional.shapes import reshape, squeeze
from glulam.functional.tensor import Value, apply, axes_of, axis_of

Axes: TypeAlias = int | Sequence[int] | None

_NARROW = (torch.bool, torch.int8, torch.uint8)


def _reduce(kind: str, x: Value, dim: Axes, keepdim: bool) -> Any:
    """As in torch, sums and products of bools and bytes are int64."""
    wide, axes = cast(x, torch.int64) if x.dtype in _NARROW else x, axes_of(x, dim)
    y = apply("reduce", wide, kind=kind, axes=axes) if axes else wide
    y = cast(y, x.dtype) if kind in ("max", "min") else y
    return y if keepdim else squeeze(y, axes)


def sum(input: Value, dim: Axes, keepdim: bool = False) -> Any:
    return _reduce("sum", input, dim, keepdim)


def prod(input: Value, dim: Axes, keepdim: bool = False) -> Any:
    return _reduce("prod", input, dim, keepdim)


def mean(input: Value, dim: Axes, keepdim: bool = False) -> Any:
    return _reduce("mean", input, dim, keepdim)


def max(input: Value, dim: Axes, keepdim: bool = False) -> Any:
    """The values alone."""
    return _reduce("max", input, dim, keepdim)


def min(input: Value, dim: Axes, keepdim: bool = False) -> Any:
    """The values alone."""
    return _reduce("min", input, dim, keepdim)


def first_place(x: Value, extreme: Value, dim: int, keepdim: bool) -> Any:
    """The first int32 position on an axis that holds `extreme`, or a NaN."""
    length, after = x.shape[dim], len(x.shape) - axis_of(x, dim) - 1
    places = beside(x, reshape(arange(0, length, torch.int32), [length, *[1] * after]))
    found = (x == extreme) | is_nan(x) if x.dtype.is_floating_point else x == extreme
    return min(where(found, places, torch.iinfo(torch.int32).max), dim, keepdim)


def argmax(input: Value, dim: int, keepdim: bool = False) -> Any:
    """The int32 position of the first of the largest values."""
    return first_place(input, max(input, dim, keepdim=True), dim, keepdim)


def cumsum(input: Value, dim: int, prefer_plugin: bool = True) -> Any:
    """The running sum along an axis, each entry included."""
    wide = cast(input, torch.int64) if input.dtype in _NARROW else input
    return apply("cumsum", wide, axis=axis_of(input, dim))


def softmax(input: Value, dim: int | None = None) -> Any:
    """Along one axis, by default the last."""
    return apply("softmax", input, axis=axis_of(input, -1 if dim is None else dim))


def log_softmax(input: Value, dim: int) -> Any:
    """Computed in float32 and rounded once."""
    x = cast(input, working_dtype(input.dtype))
    x = x - max(x, dim, keepdim=True)
    return cast(x - log(sum(exp(x), dim, keepdim=True)), input.dtype)
