"""Rearranging, dividing and joining, and going to positions along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glulam import functional as fn
from glulam.errors import ArgumentError
from glulam.functional.elementwise import as_value
from glulam.functional.from_torch.subscripts import from_start
from glulam.functional.from_torch.table import define
from glulam.functional.indexing import take
from glulam.functional.lengths import Lengths, lengths
from glulam.functional.shapes import reshape
from glulam.functional.size import Size
from glulam.functional.tensor import Tensor, apply, axes_of, axis_of


def _unflatten(input: Tensor, dim: int, sizes: Lengths) -> Any:
    axis = axis_of(input, dim)
    return reshape(input, [input.shape[:axis], sizes, input.shape[axis + 1 :]])


def _movedim(input: Tensor, source: Any, destination: Any) -> Any:
    moved = dict(zip(axes_of(input, destination), axes_of(input, source), strict=True))
    rest = (axis for axis in range(input.rank()) if axis not in moved.values())
    return input.permute([moved[at] if at in moved else next(rest) for at in range(input.rank())])


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Any, ...]:
    """The last may be shorter, and there may be fewer, so a dynamic axis must divide evenly."""
    if isinstance(length := input.size(dim), Size) or chunks < 1 or not length:
        return tuple(fn.chunk(input, chunks, dim))
    return tuple(fn.split(input, -(-length // chunks), dim))


def _narrow(input: Tensor, dim: int, start: Lengths, length: Lengths) -> Any:
    start, length = lengths([start, length], 2)
    start = from_start(start, input.size(dim))
    return apply("slice", input, axis=axis_of(input, dim), start=start, length=length)


def _repeat(input: Tensor, *sizes: Lengths, repeats: Lengths = ()) -> Any:
    counts = lengths([sizes, repeats])
    if len(counts) < input.rank():
        raise ArgumentError(f"repeat needs a count for each axis of {list(input.shape)}")
    pairs = list(zip(counts, [*[1] * (len(counts) - input.rank()), *input.shape], strict=True))
    spread = fn.expand(reshape(input, [(1, length) for _, length in pairs]), pairs)
    return reshape(spread, [count * length for count, length in pairs])


def _roll(input: Tensor, shifts: Lengths, dims: int | Sequence[int] | None = None) -> Any:
    if dims is None:
        return reshape(_roll(fn.flatten(input), shifts, 0), input.shape)
    axes = axes_of(input, dims)
    for axis, shift in zip(axes, lengths(shifts, len(axes)), strict=True):
        length = input.shape[axis]
        input = take(input, fn.modulo(fn.arange(0, length, "int64") - shift, length), axis)
    return input


def _triangle(x: Tensor, diagonal: Any, lower: bool) -> Any:
    rows, columns = (fn.arange(0, x.size(axis), "int32") for axis in (-2, -1))
    offsets = columns - fn.unsqueeze(rows, 1)
    return fn.where(offsets <= diagonal if lower else offsets >= diagonal, x, as_value(0, x.dtype))


def _scatter(input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None) -> Any:
    if not isinstance(src, Tensor):
        src = input.new_full(index.shape, value if src is None else src)
    return fn.scatter(input, dim, index, src)


def _one_hot(input: Tensor, num_classes: int = -1) -> Any:
    if type(num_classes) is int and num_classes < 0:
        raise ArgumentError("one_hot needs num_classes, which cannot depend on an input's values")
    classes = fn.arange(0, num_classes, "int64")
    return (fn.unsqueeze(take(classes, input, 0), -1) == classes).cast("int64")


define(
    {
        "view reshape": lambda input, *sizes, shape=(): reshape(input, [sizes, shape]),
        "view_as reshape_as": lambda input, other: reshape(input, other.shape),
        "contiguous detach": lambda input: reshape(input, input.shape),
        "flatten": fn.flatten,
        "unflatten": _unflatten,
        "squeeze": fn.squeeze,
        "unsqueeze": lambda input, dim: fn.unsqueeze(input, dim),
        "permute": lambda input, dims: fn.permute(input, dims),
        "transpose swapaxes": fn.transpose,
        "t": lambda input: input.transpose(0, -1),
        "movedim": _movedim,
        "expand broadcast_to": lambda input, *sizes, size=(): fn.expand(input, [sizes, size]),
        "expand_as": lambda input, other: fn.expand(input, other.shape),
        "split": lambda tensor, split_size_or_sections, dim=0: tuple(
            fn.split(tensor, split_size_or_sections, dim)
        ),
        "chunk": _chunk,
        "unbind": lambda input, dim=0: tuple(fn.unbind(input, dim)),
        "narrow": _narrow,
        "select": fn.select,
    },
    views=True,
)
define(
    {
        "cat concat concatenate": lambda tensors, dim=0: fn.concat(tensors, dim),
        "stack": lambda tensors, dim=0: fn.stack(tensors, dim),
        "repeat": _repeat,
        "repeat_interleave": lambda input, repeats, dim=None: fn.repeat_interleave(
            fn.flatten(input) if dim is None else input, repeats, dim or 0
        ),
        "flip": lambda input, *axes, dims=(): fn.flip(input, lengths([axes, dims])),
        "roll": _roll,
        "tril": lambda input, diagonal=0: _triangle(input, diagonal, lower=True),
        "triu": lambda input, diagonal=0: _triangle(input, diagonal, lower=False),
        "pad": fn.pad,
        "index_select": fn.index_select,
        "gather": lambda input, dim, index: fn.gather(input, dim, index),
        "scatter": _scatter,
        "masked_select": fn.masked_select,
        "nonzero": lambda input: fn.nonzero(input).cast("int64").mT,
        "one_hot": _one_hot,
    }
)
