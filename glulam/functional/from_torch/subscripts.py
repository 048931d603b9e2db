"""`x[index]` and `x[index] = y`."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from glulam import functional as fn
from glulam.errors import ArgumentError
from glulam.functional.elementwise import Operand, as_value
from glulam.functional.from_torch.table import define
from glulam.functional.indexing import take, true_places
from glulam.functional.lengths import beside, lengths
from glulam.functional.shapes import broadcast_together, narrow, reshape
from glulam.functional.size import Size, larger, smaller
from glulam.functional.tensor import Tensor, apply

_PLAIN = (numbers.Integral, Size, slice, type(None), type(...))


def from_start(place: Any, length: Any) -> Any:
    """A position, which counts from the end if it is negative, as one from the start."""
    if isinstance(place, Tensor):
        return fn.where(fn.lt(place, 0), place + length, place)
    return place + length * smaller(larger(-place, 0), 1)


def _slice(x: Tensor, axis: int, cut: slice) -> Any:
    length, (step,) = x.shape[axis], lengths(1 if cut.step is None else cut.step, 1)
    if isinstance(step, Size) or step < 1:
        raise ArgumentError(f"a slice needs a fixed, positive step, not {step}")

    def inside(end: Any) -> Any:
        return smaller(larger(from_start(lengths(end, 1)[0], length), 0), length)

    start = 0 if cut.start is None else inside(cut.start)
    span = (length if cut.stop is None else inside(cut.stop)) - start
    span = span if cut.start is None or cut.stop is None else larger(span, 0)
    if step > 1 or (cut.start is None and cut.stop is None):
        return narrow(x, axis, start, (span + step - 1) // step, step)
    # Kept even if it takes all of the example's axis, or the module could pass for token-wise.
    return apply("slice", x, axis=axis, start=start, length=span)


def _parts(x: Tensor, index: Any) -> list[Any]:
    """Ints, sizes, slices, None and tensors, which between them take each axis of `x`."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if isinstance(index, list) and not all(isinstance(n, Size | numbers.Integral) for n in index):
        raise ArgumentError("a list that is an index holds only integers; use a tuple or a tensor")
    for at, part in enumerate(parts):
        if isinstance(part, bool) or not isinstance(part, _PLAIN):
            part = torch.tensor(part) if isinstance(part, list | tuple) else part
            parts[at] = part = beside(x, as_value(part))
            if part.dtype not in (torch.int32, torch.int64) and not _is_mask(part):
                raise ArgumentError(f"an index holds int32, int64 or axes of bools, not {part}")
    dots = [at for at, part in enumerate(parts) if part is ...] or [len(parts)]
    taken = sum(p.rank() if _is_mask(p) else p is not None and p is not ... for p in parts)
    if taken > x.rank() or len(dots) > 1:
        raise ArgumentError(f"too many indices for a tensor of shape {list(x.shape)}")
    parts[dots[0] : dots[0] + 1] = [slice(None)] * (x.rank() - taken)
    return parts


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == torch.bool and part.rank() > 0


def _get(x: Tensor, index: Any) -> Any:
    """As in torch, single entries are chosen first, and tensors of indices last."""
    axis = 0
    places: dict[int, Tensor] = {}
    for part in _parts(x, index):
        if part is None or isinstance(part, slice):
            x = fn.unsqueeze(x, axis) if part is None else _slice(x, axis, part)
            axis += 1
        elif _is_mask(part):
            places[axis] = true_places(fn.expand(part, x.shape[axis : axis + part.rank()]))
            x = fn.flatten(x, axis, axis + part.rank() - 1)
            axis += 1
        elif isinstance(part, Tensor) and part.rank():
            places[axis] = from_start(part, x.shape[axis])
            axis += 1
        else:
            whole = isinstance(part, numbers.Integral)
            x = fn.select(x, axis, part if whole else from_start(part, x.shape[axis]))
    return _at(x, places) if places else x


def _at(x: Tensor, places: dict[int, Tensor]) -> Any:
    """`x` at a tensor of indices for each of some axes.

    As in torch, the indices' shape replaces those axes if they are neighbours, and else goes first.
    """
    axes = list(places)
    if len(axes) == 1:
        return take(x, places[axes[0]], axes[0])
    indices = fn.stack(broadcast_together(*places.values()), -1)
    y = fn.gather_nd(x.movedim(axes, range(len(axes))), indices, 0)
    new, first = range(indices.rank() - 1), axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return y.movedim(new, [first + axis for axis in new])


def _set(x: Tensor, index: Any, value: Operand) -> None:
    value = beside(x, as_value(value, x.dtype))
    if _is_mask(index) and not value.rank():  # with no length that depends on the data
        mask = reshape(index, [index.shape, [1] * (x.rank() - index.rank())])
        x._overwrite(fn.where(mask, value, x))
        return
    places = _get(reshape(fn.arange(0, x.numel(), "int64"), x.shape), index)
    updates = fn.flatten(fn.expand(value, places.shape))
    x._overwrite(reshape(fn.scatter(fn.flatten(x), 0, fn.flatten(places), updates), x.shape))


define({"Tensor.__getitem__": _get, "Tensor.__setitem__": _set}, views=True)
