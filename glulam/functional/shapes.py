"""Rearranging, dividing and joining tensors."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from glulam.dtypes import DTypeLike
from glulam.errors import ArgumentError
from glulam.functional.elementwise import Operand, as_value
from glulam.functional.lengths import Lengths, beside, lengths
from glulam.functional.size import Size, length_of
from glulam.functional.tensor import Tensor, Value, apply, axes_of, axis_of
from glulam.graph.shapes import DYNAMIC, broadcast_shapes


def view(input: Value, shape: Lengths, zero_is_placeholder: bool = True) -> Any:
    """The same values in another shape. -1 takes what is left, and 0 keeps an axis's length."""
    given = (None if zero_is_placeholder and n == 0 else n for n in lengths(shape))
    return apply("view", input, shape=tuple(given))


def reshape(x: Value, shape: Sequence[Any]) -> Any:
    """`view` as torch has it, in which 0 is an empty axis."""
    return view(x, shape, zero_is_placeholder=False)


def permute(input: Value, dims: Sequence[int]) -> Any:
    """`input` with its axes in this order."""
    return apply("permute", input, axes=tuple(axis_of(input, dim) for dim in dims))


def transpose(input: Value, dim0: int, dim1: int) -> Any:
    """`input` with two axes exchanged."""
    axes = list(range(len(input.shape)))
    a, b = axis_of(input, dim0), axis_of(input, dim1)
    axes[a], axes[b] = b, a
    return permute(input, axes)


def flatten(input: Value, start_dim: int = 0, end_dim: int = -1) -> Any:
    """`input` with the axes from `start_dim` to `end_dim` as one."""
    if not len(input.shape):
        return reshape(input, [1])
    shape, first, last = input.shape, axis_of(input, start_dim), axis_of(input, end_dim)
    if first > last:
        raise ArgumentError(f"flatten needs start_dim <= end_dim, not {start_dim} and {end_dim}")
    return reshape(input, [*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]])


def expand_dims(input: Value, dim: int | Sequence[int], shape_cast_dtype: DTypeLike = None) -> Any:
    """`input` with new axes of length 1. `dim` names them as axes of the result."""
    dims = list(dim) if isinstance(dim, Sequence) else [dim]
    rank, old = len(input.shape) + len(dims), iter(input.shape)
    new = {d % rank for d in dims if -rank <= d < rank}
    if len(new) < len(dims):
        raise ArgumentError(f"a tensor of shape {list(input.shape)} cannot gain the axes {dims}")
    return reshape(input, [1 if axis in new else next(old) for axis in range(rank)])


def unsqueeze(input: Value, axis: int) -> Any:
    return expand_dims(input, axis)


def squeeze(
    input: Value, dim: int | Sequence[int] | None = None, zero_is_placeholder: bool = False
) -> Any:
    """`input` without those of these axes, or of all its axes, whose length is 1.

    Whether a dynamic axis goes would depend on the call, so none may be among them.
    """
    axes = axes_of(input, dim)
    if any(input.shape[axis] == DYNAMIC for axis in axes):
        raise ArgumentError(
            f"squeeze cannot tell if a dynamic axis of {list(input.shape)} has the length 1; "
            "name fixed axes, or use view"
        )
    return reshape(input, [n for a, n in enumerate(input.shape) if n != 1 or a not in axes])


def expand_dims_like(left: Operand, right: Value) -> Any:
    """`left`, which may be a number, with leading axes of length 1 up to the rank of `right`."""
    left = beside(right, as_value(left))
    missing = len(right.shape) - len(left.shape)
    return expand_dims(left, range(missing)) if missing > 0 else left


def broadcast_helper(left: Operand, right: Operand) -> tuple[Any, Any]:
    """Both as tensors of one rank."""
    left = expand_dims_like(left, right if hasattr(right, "shape") else as_value(right))
    return left, expand_dims_like(right, left)


def expand(input: Value, expand_shape: Lengths) -> Any:
    """`input` with its axes of length 1 repeated. As in torch, -1 keeps an axis as it is."""
    shape = lengths(expand_shape)
    if (missing := len(shape) - len(input.shape)) > 0:
        input = expand_dims(input, range(missing))
    kept = (
        m if type(n) is int and n == -1 else n for n, m in zip(shape, input.shape, strict=False)
    )
    return apply("expand", input, shape=tuple(kept))


def broadcast_together(*tensors: Value) -> list[Any]:
    """These tensors, each expanded to the shape that arithmetic on them would have."""
    shape = broadcast_shapes(*(length_of(tuple(x.shape)) for x in tensors))
    network = next((x.network for x in tensors if isinstance(x, Tensor)), None)
    sizes = [n if isinstance(n, int) else Size(n, network) for n in shape]  # type: ignore[arg-type]
    return [expand(x, sizes) for x in tensors]


def repeat_interleave(tensor: Value, repeats: Lengths, dim: int) -> Any:
    """Each entry of one axis `repeats` times in a row."""
    axis, shape = axis_of(tensor, dim), list(tensor.shape)
    shape.insert(axis + 1, *lengths(repeats, 1))
    return flatten(expand(unsqueeze(tensor, axis + 1), shape), axis, axis + 1)


def narrow(x: Value, axis: int, start: Any, length: Any, step: int = 1) -> Any:
    """`length` entries of one axis from `start` on, `step` apart. Both may be sizes."""
    if length_of((start, length, step)) == (0, length_of(x.shape[axis]), 1):
        return x
    steps = {"step": step} if step != 1 else {}
    return apply("slice", x, axis=axis, start=start, length=length, **steps)


def flip(input: Value, dims: Sequence[int]) -> Any:
    """`input` with these axes reversed."""
    for axis in axes_of(input, dims):
        input = narrow(input, axis, input.shape[axis] - 1, input.shape[axis], -1)
    return input


def split(tensor: Value, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list[Any]:
    """Pieces of the given sizes, or of a fixed axis in one size, where the last may be shorter."""
    axis, sizes = axis_of(tensor, dim), split_size_or_sections
    length = tensor.shape[axis]
    if isinstance(sizes, numbers.Integral):
        starts = range(0, int(length), int(sizes)) if int(sizes) > 0 else ()
        sizes = [min(int(sizes), length - start) for start in starts]
    sizes = lengths(sizes)
    if length_of(sum(sizes)) != length_of(length) or any(type(n) is int and n < 0 for n in sizes):
        raise ArgumentError(
            f"axis {dim} of {list(tensor.shape)} cannot be split by {split_size_or_sections}"
        )
    return [
        apply("slice", tensor, axis=axis, start=sum(sizes[:index]), length=size)
        for index, size in enumerate(sizes)
    ]


def chunk(tensor: Value, chunks: int, dim: int = 0) -> list[Any]:
    """`chunks` equal pieces of an axis."""
    length = tensor.shape[axis_of(tensor, dim)]
    if chunks < 1 or length_of(length % chunks) != 0:
        raise ArgumentError(f"axis {dim} of {list(tensor.shape)} is not {chunks} equal chunks")
    return split(tensor, [length // chunks] * chunks, dim)


def unbind(input: Value, dim: int = 0) -> list[Any]:
    """The entries of a fixed axis, each without that axis."""
    return [squeeze(piece, dim) for piece in split(input, 1, dim)]


def concat(inputs: Sequence[Operand], dim: int = 0) -> Any:
    """The inputs joined along one axis, in a dtype that holds them all.

    A number, a size or a tensor of rank 0 counts as one element, which is how shapes are made.
    """
    if not inputs:
        raise ArgumentError("concat needs at least one tensor")
    typed = [x for x in inputs if not isinstance(x, Size | numbers.Integral)] or inputs
    dtype = reduce(torch.promote_types, [as_value(x).dtype for x in typed])
    parts = [as_value(x, dtype) for x in inputs]
    parts = [x if len(x.shape) else reshape(x, [1]) for x in parts]
    result = apply("concat", *parts, axis=axis_of(parts[0], dim))
    return result if any(isinstance(x, torch.Tensor) for x in inputs) else beside(None, result)


def stack(inputs: Sequence[Value], dim: int = 0) -> Any:
    """The inputs, which have one shape, along a new axis."""
    return concat([unsqueeze(x, dim) for x in inputs], dim)
