"""Finding positions, and going to them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.graph.node import Node

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


@lowering("topk")
def _topk(t: Translator, node: Node, x: Node, *, k: int, axis: int, largest: bool) -> list[ITensor]:
    kind = getattr(t.add.trt.TopKOperation, "MAX" if largest else "MIN")
    layer = t.add.add("add_topk", t.tensor(x), kind, k, 1 << axis)
    return [layer.get_output(0), layer.get_output(1)]


@lowering("write")
def _write(t: Translator, node: Node, cache: Node, update: Node, starts: Node) -> ITensor:
    add = t.add
    api.need_layer(t.network, "add_kv_cache_update", "layer that updates a cache")
    last = add.cast(t.lengths([cache.shape[2] - update.shape[2]]), torch.int32)
    first = add.constant(torch.zeros(1, dtype=torch.int32))
    inside = add.binary("MAX", add.binary("MIN", t.tensor(starts), last), first)
    operands = t.tensor(cache), t.tensor(update), inside
    return add.output("add_kv_cache_update", *operands, add.trt.KVCacheMode.LINEAR)
