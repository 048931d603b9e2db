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
    # TensorRT-RTX 1.6 crashes where two in float32 have equal queries, so each scales its own.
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
    api.need_layer(t.network, "add_rotary_embedding", "rotary embedding")
    operands = t.float32(x), t.tensor(cos), t.tensor(sin), interleaved, 2 * cos.shape[-1]
    return t.add.cast(t.add.output("add_rotary_embedding", *operands), x.dtype)
