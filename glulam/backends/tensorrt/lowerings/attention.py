"""Attention and rotary embeddings, as TensorRT's own layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.graph.node import Node

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


@lowering("attention")
def _attention(
    t: Translator,
    node: Node,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    *,
    causal: bool,
    scale: float,
) -> ITensor:
    add, trt = t.add, t.add.trt
    api.need_layer(t.network, "add_attention_v2", "attention layer")
    k, v, mask = t.late(k, q), t.late(v, q), mask and t.late(mask, q)
    # TensorRT-RTX 1.6 crashes where two float32 attention layers have the same queries. So each
    # layer multiplies its queries by a factor of its own, and divides its keys by it.
    earlier = sum(x.op == "attention" for x in t.tensors)
    factor = 1 + earlier / 64 if q.dtype == torch.float32 else 1
    query = add.cast(add.binary("PROD", t.float32(q), scale * factor), q.dtype)
    key = add.binary("DIV", t.tensor(k), factor) if factor != 1 else t.tensor(k)
    kind = trt.CausalMaskKind.UPPER_LEFT if causal else trt.CausalMaskKind.NONE
    operands = query, key, t.tensor(v), trt.AttentionNormalizationOp.SOFTMAX, kind
    layer = add.add("add_attention_v2", *operands, decomposable=True)
    if mask is None:
        return layer.get_output(0)
    # Its softmax gives NaN for a query that sees no key, which would spread through later layers.
    added = t.float32(mask)
    sees = add.binary("GREATER", add.reduce("MAX", added, [3]), -torch.inf)
    added = add.cast(add.select(sees, added, 0.0), q.dtype)
    layer.mask = t.expanded(added, mask.shape, (*mask.shape[:2], q.shape[2], k.shape[2]))
    return add.binary("PROD", layer.get_output(0), add.cast(sees, q.dtype))


@lowering("rotary")
def _rotary(
    t: Translator, node: Node, x: Node, cos: Node, sin: Node, *, interleaved: bool
) -> ITensor:
    """With dynamic shapes, TensorRT-RTX 1.6 fails on interleaved pairs, so those are set apart."""
    api.need_layer(t.network, "add_rotary_embedding", "rotary embedding")
    add, turned, values = t.add, 2 * cos.shape[-1], t.float32(x)
    order = torch.tensor([*range(0, turned, 2), *range(1, turned, 2), *range(turned, x.shape[3])])
    if interleaved:
        values = add.output("add_gather", values, add.constant(order), 3)
    y = add.output("add_rotary_embedding", values, t.tensor(cos), t.tensor(sin), False, turned)
    if interleaved:
        y = add.output("add_gather", y, add.constant(order.argsort()), 3)
    return add.cast(y, x.dtype)
