"""Shape tensors: lengths as integer tensors, and the way back from those to lengths."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from glulam.dtypes import DTypeLike, as_dtype, as_tensor
from glulam.errors import ArgumentError
from glulam.functional.elementwise import as_value, cast, maximum, minimum
from glulam.functional.size import Size, size_of
from glulam.functional.tensor import Tensor, Value, apply, axis_of, constant, lift
from glulam.graph.passes.lengths import known_lengths
from glulam.graph.shapes import spec_of

Lengths: TypeAlias = Any
"""A shape tensor, or a list of ints, sizes and tensors. One length needs no list."""


def shape(
    input: Value,
    dim: int | None = None,
    cast_to_dtype: DTypeLike = None,
    clip_before_cast: Sequence[int] | None = None,
) -> Any:
    """The lengths of `input` as an int64 tensor, or that of one axis as a tensor of rank 0."""
    if dim is not None:
        result = beside(input, as_value(input.shape[axis_of(input, dim)]))
    else:
        each = [apply("view", shape(input, a), shape=(1,)) for a in range(len(input.shape))]
        result = apply("concat", *each, axis=0) if each else beside(input, torch.arange(0))
    if clip_before_cast is not None:
        lower, upper = clip_before_cast
        result = minimum(maximum(result, lower), upper)
    return result if cast_to_dtype is None else cast(result, cast_to_dtype)


def beside(other: Any, x: Value) -> Any:
    """`x` in the network of `other`, or on its device."""
    if isinstance(x, Tensor):
        return x
    if isinstance(other, Tensor | Size):
        return lift(x, other.network)
    return x.to(other.device) if isinstance(other, torch.Tensor) else constant(x)


def find_lengths(given: Lengths) -> list[Any] | None:
    """Ints and sizes for all that is `given`, or None if that depends on an input's values."""
    if isinstance(given, Size | numbers.Integral):
        return [given if isinstance(given, Size) else int(given)]
    if isinstance(given, Sequence) and not isinstance(given, str):
        parts = [find_lengths(each) for each in given]
        return None if None in parts else [n for part in parts for n in part or ()]
    x = given if isinstance(given, Tensor) else as_tensor(given)
    if x.dtype.is_floating_point or len(x.shape) > 1:
        raise ArgumentError(f"lengths are integers on at most one axis, not {spec_of(x)}")
    if isinstance(x, torch.Tensor):
        return x.long().flatten().tolist()
    known = known_lengths(x._read())
    return None if known is None else [size_of(n, x.network) for n in known]


def lengths(given: Lengths, count: int | None = None) -> list[Any]:
    """`find_lengths`, where they must be known. There must be `count`, if that is given."""
    found = find_lengths(given)
    if found is None:
        raise ArgumentError(
            f"{given} must follow from constants and the inputs' shapes by integer arithmetic; "
            "a length cannot depend on an input's values"
        )
    if count not in (None, len(found)):
        raise ArgumentError(f"expected {count} lengths, not {found}")
    return found


def arange(start: Lengths, end: Lengths, dtype: DTypeLike) -> Any:
    """`start`, `start` + 1 and so on, up to but without `end`."""
    (first,), (last,) = lengths(start, 1), lengths(end, 1)
    like = end if isinstance(end, Tensor | torch.Tensor | Size) else start
    steps = beside(like, apply("arange", length=last - first))
    return cast(steps if first == 0 else steps + first, as_dtype(dtype))


def assertion(condition: Value | bool, message: str = "") -> None:
    """Refuse a call unless each element of `condition`, which is made of shapes, is true."""
    for holds in lengths(condition):
        apply("assertion", holds=holds, message=str(message))
