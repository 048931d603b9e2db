"""Finding positions along an axis, and going to them.

An index outside its axis raises on a CPU. On a GPU it is taken for the nearest one inside, unless
it is a constant of a network, which is refused when it is recorded.
"""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from glulam.errors import ArgumentError, unknown
from glulam.functional.elementwise import Operand, as_value, cast, maximum, minimum, where
from glulam.functional.lengths import Lengths, arange, beside, find_lengths, lengths
from glulam.functional.reductions import cumsum
from glulam.functional.shapes import (
    broadcast_together,
    concat,
    expand,
    flatten,
    narrow,
    reshape,
    squeeze,
    unbind,
    unsqueeze,
)
from glulam.functional.size import Size, larger, length_of, longest
from glulam.functional.tensor import Tensor, Value, apply, axis_of
from glulam.graph.node import Node, ancestors, is_fixed
from glulam.graph.ops.indexing import in_range
from glulam.graph.passes.fold import fold
from glulam.graph.shapes import spec_of

_SLICE_MODES = {
    "STRICT_BOUNDS": lambda at, n: at,
    "WRAP": lambda at, n: at % n,
    "CLAMP": lambda at, n: minimum(maximum(at, 0), n - 1),
    "FILL": lambda at, n: minimum(maximum(at, 0), n - 1),
    "REFLECT": lambda at, n: minimum(*(x % maximum(2 * n - 2, 1) for x in (at, -at))),
}
"""For each of TensorRT's sample modes, the entry of an axis of `n` that a position reads."""

_PAD_MODES = {"constant": "FILL", "reflect": "REFLECT", "replicate": "CLAMP", "circular": "WRAP"}


def _indexed(op: str, x: Value, indices: Value, *updates: Value, axis: int) -> Any:
    """`apply` for an op that takes indices. No kernel checks those, so constants are checked here.

    A parameter does not count as one, since it may be loaded between the recording and the build.
    """
    y = apply(op, x, indices, *updates, axis=axis)
    if isinstance(y, Tensor):
        places, fixed = y._node.operands[1], set[Node]()
        for node in ancestors([places]):
            value = node.attrs.get("value")
            if not is_fixed(node, fixed) or isinstance(value, torch.nn.Parameter):
                return y
            fixed.add(node)
        in_range(fold(places).cpu(), longest(x.shape[axis]))
    return y


def take(x: Value, indices: Operand, axis: int) -> Any:
    """Whole entries of one axis, whose place the axes of `indices` take."""
    return _indexed("take", x, as_value(indices), axis=axis_of(x, axis))


def slice(
    input: Value,
    starts: Lengths,
    sizes: Lengths,
    strides: Lengths = None,
    mode: Any = None,
    fill_value: Operand = None,
) -> Any:
    """On each axis, `sizes` entries from `starts` on. Only `starts` may depend on values.

    `mode` is a `trt.SampleMode`, or its name, and says what lies outside `input`.
    """
    rank, name = len(input.shape), str(getattr(mode, "name", mode or "STRICT_BOUNDS")).upper()
    if name not in _SLICE_MODES:
        raise unknown("slice mode", mode, _SLICE_MODES)
    firsts = find_lengths(starts)
    if firsts is None:  # they depend on values, and so stay tensors
        firsts = unbind(concat(starts) if isinstance(starts, list) else starts)
    if len(firsts) != rank:
        raise ArgumentError(f"a slice of {list(input.shape)} needs {rank} starts, not {starts}")
    steps = [1] * rank if strides is None else lengths(strides, rank)
    for axis, cut in enumerate(zip(firsts, lengths(sizes, rank), steps, strict=True)):
        input = _slice_axis(input, axis, *cut, name, fill_value)
    return input


def _slice_axis(x: Value, axis: int, start: Any, size: Any, step: Any, mode: str, fill: Any) -> Any:
    length = x.shape[axis]
    whole = not isinstance(start, Tensor) and length_of((start, size)) == (0, length_of(length))
    known = not isinstance(start, Tensor) and isinstance(step, int) and step
    if known and (mode == "STRICT_BOUNDS" or (whole and step == 1)):
        return narrow(x, axis, start, size, step)
    wanted = arange(0, size, torch.int64) * step + start
    found = _SLICE_MODES[mode](wanted, length)
    y = take(x, found, axis)
    if mode != "FILL":
        return y
    inside = reshape(found == wanted, [size, *[1] * (len(x.shape) - axis - 1)])
    return where(inside, y, reshape(as_value(0 if fill is None else fill, x.dtype), []))


def pad(input: Value, pad: Lengths, mode: str = "constant", value: Operand = None) -> Any:
    """`pad` holds the entries to add before and after each axis, from the last axis backward."""
    margins, rank = lengths(pad), len(input.shape)
    if mode not in _PAD_MODES:
        raise unknown("padding mode", mode, _PAD_MODES)
    if len(margins) % 2 or len(margins) > 2 * rank:
        raise ArgumentError(f"padding for {list(input.shape)} comes in pairs, not as {margins}")
    for axis, before, after in zip(range(rank)[::-1], margins[::2], margins[1::2], strict=False):
        if mode == "circular":  # a negative margin crops first, and only the rest wraps around
            first, last = larger(-before, 0), larger(-after, 0)
            input = narrow(input, axis, first, input.shape[axis] - first - last)
            before, after = before + first, after + last
        size = before + input.shape[axis] + after
        input = _slice_axis(input, axis, -before, size, 1, _PAD_MODES[mode], value)
    return input


def select(input: Value, dim: int, index: Operand) -> Any:
    """One entry of an axis, without that axis. An int may count from the end."""
    axis = axis_of(input, dim)
    if not isinstance(index, Size | numbers.Integral):
        return take(input, reshape(as_value(index), []), axis)
    backward = isinstance(index, numbers.Integral) and int(index) < 0
    return squeeze(narrow(input, axis, index + input.shape[axis] if backward else index, 1), axis)


def index_select(input: Value, dim: int, index: Operand) -> Any:
    """The entries of one axis that `index` lists."""
    if len((index := as_value(index)).shape) > 1:
        raise ArgumentError(f"index_select needs indices on one axis, not {spec_of(index)}")
    return take(input, flatten(index), dim)


def _trimmed(x: Value, indices: Value, keeping: int | None = None) -> Any:
    """`x`, as long as `indices` on each axis but one."""
    if len(x.shape) != len(indices.shape):
        raise ArgumentError(f"{spec_of(x)} needs indices of its own rank, not {spec_of(indices)}")
    for axis, length in enumerate(indices.shape):
        x = x if axis == keeping else narrow(x, axis, 0, length)
    return x


def gather(input: Value, dim: int, indices: Operand) -> Any:
    """As in torch, an element for each index. An int stands for a list of one."""
    axis, indices = axis_of(input, dim), as_value(indices)
    indices = indices if len(indices.shape) else reshape(indices, [1])
    return _indexed("gather", _trimmed(input, indices, axis), indices, axis=axis)


def scatter(input: Value, dim: int, indices: Value, updates: Value) -> Any:
    """As in torch, a copy with `updates` at `indices`. Where those repeat, any update may win."""
    axis, updates = axis_of(input, dim), _trimmed(updates, indices)
    for other, (length, used) in enumerate(zip(input.shape, indices.shape, strict=False)):
        if other != axis and length_of(length) != length_of(used):
            part = scatter(narrow(input, other, 0, used), axis, indices, updates)
            return concat([part, narrow(input, other, used, length - used)], other)
    return _indexed("scatter", input, indices, updates, axis=axis)


def _flat_places(x: Value, indices: Value, batch_dims: int) -> tuple[Any, int]:
    """One index for each row of `indices`, into that many of the first axes of `x` as one."""
    depth = batch_dims + indices.shape[-1] if len(indices.shape) > batch_dims >= 0 else 0
    if not batch_dims < depth <= len(x.shape):
        raise ArgumentError(
            f"{spec_of(indices)} holds no positions in {spec_of(x)} after {batch_dims} batch axes"
        )
    batch = [*x.shape[:batch_dims], *[1] * (len(indices.shape) - 1 - batch_dims)]
    places = reshape(arange(0, math.prod(batch), torch.int64), batch)
    for length, index in zip(x.shape[batch_dims:depth], unbind(indices, -1), strict=True):
        checked = take(arange(0, length, torch.int64), index, 0)
        places = beside(checked, places) * length + checked
    return places, depth


def gather_nd(input: Value, indices: Value, batch_dims: int = 1) -> Any:
    """The last axis of `indices` holds a position in the axes after the shared `batch_dims`."""
    places, depth = _flat_places(input, indices, batch_dims)
    return take(flatten(input, 0, depth - 1), places, 0)


def scatter_nd(input: Value, mask: Value, source: Value) -> Any:
    """A copy with `source` at the positions that the last axis of the integer `mask` holds."""
    places, depth = _flat_places(input, mask, 0)
    wanted = [*places.shape, *input.shape[depth:]]
    shape = math.prod(places.shape), math.prod(input.shape[depth:])
    rows = reshape(input, [math.prod(input.shape[:depth]), shape[1]])
    places, source = expand(reshape(places, [shape[0], 1]), shape), expand(source, wanted)
    return reshape(scatter(rows, 0, places, reshape(source, shape)), input.shape)


def true_places(mask: Value) -> Any:
    """The positions at which the flattened `mask` holds. Their number is a new dynamic axis."""
    count = mask.network._new_axis("count") if isinstance(mask, Tensor) else "count"
    return apply("positions", flatten(mask), count=count)


def nonzero(input: Value) -> Any:
    """The int32 positions of what is not zero, as [rank, count]: the transpose of torch's."""
    shape, places = list(input.shape) or [1], true_places(cast(input, torch.bool))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides, shape = (beside(places, unsqueeze(concat(each), 1)) for each in (strides, shape))
    return cast(places // strides % shape, torch.int32)


def masked_select(input: Value, mask: Value) -> Any:
    """The elements where the bool `mask` holds, on one axis."""
    input, mask = broadcast_together(input, mask)
    return take(flatten(input), true_places(mask), 0)


def masked_scatter(input: Value, mask: Value, source: Value) -> Any:
    """A copy with the elements of `source`, one after another, where the bool `mask` holds."""
    input, mask = broadcast_together(input, mask)
    counts = reshape(cumsum(cast(flatten(mask), torch.int32), 0), mask.shape)
    spare = concat([beside(source, torch.zeros(1, dtype=source.dtype)), flatten(source)])
    return where(mask, take(spare, counts, 0), input)


def topk(
    input: Value, k: int, dim: int, largest: bool = True, prefer_plugin: bool = True
) -> tuple[Any, Any]:
    """The `k` largest or smallest values along an axis, in order, and their int32 positions."""
    (k,) = lengths(k, 1)
    if isinstance(k, Size):
        raise ArgumentError("topk needs a fixed k")
    values, indices = apply("topk", input, k=k, axis=axis_of(input, dim), largest=bool(largest))
    return values, indices
