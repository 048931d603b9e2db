"""Rearranging, dividing and joining tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.functional.elementwise import cast
from glulam.functional.size import Size
from glulam.functional.tensor import Value, apply, axis_of


def view(input: Value, shape: Sequence[int], zero_is_placeholder: bool = True) -> Any:
    """The same values in another shape. -1 takes what is left, and 0 keeps an axis's length."""
    return apply(
        "view", input, shape=tuple(None if zero_is_placeholder and n == 0 else n for n in shape)
    )


def permute(input: Value, dims: Sequence[int]) -> Any:
    """`input` with its axes in this order."""
    return apply("permute", input, axes=tuple(axis_of(input, dim) for dim in dims))


def transpose(input: Value, dim0: int, dim1: int) -> Any:
    """`input` with two axes exchanged."""
    axes = list(range(len(input.shape)))
    a, b = axis_of(input, dim0), axis_of(input, dim1)
    axes[a], axes[b] = b, a
    return permute(input, axes)


def split(tensor: Value, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list[Any]:
    """Pieces of a fixed axis: of one size (the last may be shorter), or of the given sizes."""
    axis = axis_of(tensor, dim)
    length, sizes = int(tensor.shape[axis]), split_size_or_sections
    if isinstance(sizes, int):
        starts = range(0, length, sizes) if sizes > 0 else ()
        sizes = [min(sizes, length - start) for start in starts]
    if isinstance(sizes, Size) or sum(sizes) != length or min(sizes, default=0) < 0:
        raise ArgumentError(
            f"axis {dim} of {list(tensor.shape)} cannot be split by {split_size_or_sections}"
        )
    return [
        apply("slice", tensor, axis=axis, start=sum(sizes[:index]), length=size)
        for index, size in enumerate(sizes)
    ]


def chunk(tensor: Value, chunks: int, dim: int = 0) -> list[Any]:
    """`chunks` equal pieces of a fixed axis."""
    length = tensor.shape[axis_of(tensor, dim)]
    if chunks < 1 or length < 0 or length % chunks:
        raise ArgumentError(f"axis {dim} of {list(tensor.shape)} is not {chunks} equal chunks")
    return split(tensor, [length // chunks] * chunks, dim)


def concat(inputs: Sequence[Value], dim: int = 0) -> Any:
    """The inputs joined along one axis, in a dtype that holds them all."""
    if not inputs:
        raise ArgumentError("concat needs at least one tensor")
    dtype = reduce(torch.promote_types, [x.dtype for x in inputs])
    return apply("concat", *(cast(x, dtype) for x in inputs), axis=axis_of(inputs[0], dim))
