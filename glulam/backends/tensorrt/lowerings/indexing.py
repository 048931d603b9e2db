"""Finding positions, and going to them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.graph.node import Node
from glulam.graph.shapes import Length

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


def _in_range(t: Translator, indices: Node, length: Length) -> ITensor:
    """TensorRT would read or write outside the tensor."""
    add, last = t.add, t.lengths([length - 1])
    low, high = (add.cast(add.reshape(n, ()), indices.dtype) for n in (add.indices([0]), last))
    return add.binary("MAX", add.binary("MIN", t.tensor(indices), high), low)


@lowering("take")
def _take(t: Translator, node: Node, x: Node, indices: Node, *, axis: int) -> ITensor:
    return t.add.output("add_gather", t.tensor(x), _in_range(t, indices, x.shape[axis]), axis)


@lowering("gather")
def _gather(t: Translator, node: Node, x: Node, indices: Node, *, axis: int) -> ITensor:
    operands = t.tensor(x), _in_range(t, indices, x.shape[axis]), t.add.trt.GatherMode.ELEMENT
    return t.add.output("add_gather_v2", *operands, axis=axis)


@lowering("scatter")
def _scatter(
    t: Translator, node: Node, x: Node, indices: Node, updates: Node, *, axis: int
) -> ITensor:
    operands = t.tensor(x), _in_range(t, indices, x.shape[axis]), t.tensor(updates)
    return t.add.output("add_scatter", *operands, t.add.trt.ScatterMode.ELEMENT, axis=axis)


@lowering("positions")
def _positions(t: Translator, node: Node, mask: Node, *, count: str) -> ITensor:
    """Each position goes to its place in order, or else to a spare one at the end."""
    add, (length,), holds = t.add, mask.shape, t.tensor(mask)
    ones = add.cast(holds, torch.int64)
    order = add.binary("SUB", add.cumsum(ones, 0), ones)
    places = add.select(holds, order, t.lengths([length]))
    zeros = t.expanded(add.indices([0]), (1,), (length + 1,))
    operands = zeros, places, add.arange(t.lengths([length])), add.trt.ScatterMode.ELEMENT
    padded = t.sliced(add.output("add_scatter", *operands, axis=0), (0,), (length,), (1,))
    return t.counted(count, padded, add.reduce("SUM", ones, [0]))


@lowering("topk")
def _topk(t: Translator, node: Node, x: Node, *, k: int, axis: int, largest: bool) -> list[ITensor]:
    kind = getattr(t.add.trt.TopKOperation, "MAX" if largest else "MIN")
    layer = t.add.add("add_topk", t.tensor(x), kind, k, 1 << axis)
    return [layer.get_output(0), layer.get_output(1)]
