"""A cache: TensorRT's own layer updates it, and its attention reads it through a mask."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.functional import reductions
from glulam.functional.attention import attention
from glulam.functional.elementwise import maximum, minimum, mul, where
from glulam.functional.indexing import take
from glulam.functional.lengths import arange, beside, shape
from glulam.functional.shapes import chunk, expand_dims, narrow, unsqueeze
from glulam.graph.node import Node

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


def _inside(starts: Any, cache: Any, x: Any) -> Any:
    """`starts`, clamped so that the tokens of `x` lie inside the cache."""
    return maximum(minimum(starts, cache.shape[2] - shape(x, 2, "int32")), 0)


@lowering("write")
def _write(t: Translator, node: Node, *operands: Node | None) -> ITensor:
    """The layer writes to every slot, so one that has no row is given what it holds already."""
    api.need_layer(t.network, "add_kv_cache_update", "layer that updates a cache")
    cache, update, starts, slots = map(t.recorded, (*operands, None)[:4])
    starts = _inside(starts, cache, update)
    if slots is not None:
        count = cache.shape[0]
        every = torch.arange(count, dtype=torch.int32)[:, None]
        numbers = beside(slots, arange(0, slots.shape[0], torch.int32))
        rows = reductions.max(where(minimum(maximum(slots, 0), count - 1) == every, numbers, -1), 1)
        used, rows = rows > -1, maximum(rows, 0)
        held = narrow(cache, 2, 0, update.shape[2])
        update = where(expand_dims(used, (1, 2, 3)), take(update, rows, 0), held)
        starts = where(used, take(starts, rows, 0), 0)
    tensors = map(t.translated, (cache, update, starts))
    return t.add.output("add_kv_cache_update", *tensors, t.add.trt.KVCacheMode.LINEAR)


@lowering("recall")
def _recall(
    t: Translator,
    node: Node,
    queries: Node,
    held: Node,
    firsts: Node,
    *others: Node | None,
    scale: float,
    window: int | None,
    cap: float | None,
) -> ITensor:
    """Positions past a row's last token become zeros: a mask would not stop an old NaN there."""
    q, cache, starts, slots, slopes, sinks = map(
        t.recorded, (queries, held, t.late(firsts, queries), *others, None)[:6]
    )
    starts, keys = _inside(starts, cache, q), torch.arange(cache.shape[2], dtype=torch.int32)
    own = unsqueeze(starts, 1) + beside(q, arange(0, q.shape[2], torch.int32))
    ages = expand_dims(own, (1, 3)) - keys
    written = expand_dims(starts + shape(q, 2, "int32"), (1, 2, 3)) > keys[:, None]
    k, v = chunk(where(written, take(cache, slots, 0), 0), 2, 1)
    mask = (ages > -1) & (ages < window) if window else ages > -1
    if slopes is not None:
        mask = where(mask, mul(ages, -expand_dims(slopes, (1, 2))), -torch.inf)
    return t.translated(attention(q, k, v, mask, scale=scale, cap=cap, sinks=sinks))
