"""`scaled_dot_product_attention`, and what `nn.MultiheadAttention` calls."""

from __future__ import annotations

import math
from typing import Any

import torch

from glulam import functional as fn
from glulam.dtypes import working_dtype
from glulam.errors import ArgumentError
from glulam.functional.attention import attention
from glulam.functional.from_torch.layers import need_eval
from glulam.functional.from_torch.table import define, refuse
from glulam.functional.size import length_of
from glulam.functional.tensor import Tensor
from glulam.graph.shapes import DYNAMIC


def _additive(seen: Tensor) -> Any:
    return seen if seen.dtype.is_floating_point else fn.where(seen, 0.0, -math.inf)


def _weights(q: Tensor, k: Tensor, mask: Any, scale: float | None) -> Any:
    """The softmax of the scores, in float32. A query that sees no key gets zeros."""
    wide, scale = working_dtype(q.dtype), q.size(-1) ** -0.5 if scale is None else scale
    scores = fn.matmul(q.cast(wide), k.cast(wide).mT) * scale
    scores = scores if mask is None else scores + _additive(mask)
    return fn.where(fn.max(scores, -1, True) == -math.inf, 0.0, fn.softmax(scores))


def _fits_the_op(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether the op takes these. torch also lets them broadcast, and v have its own head size."""
    if {x.rank() for x in (q, k, v)} != {4} or DYNAMIC in (*q.shape[1::2], k.size(1)):
        return False
    batches_and_sizes = {length_of(x.shape[::3]) for x in (q, k, v)}
    return len(batches_and_sizes) == 1 and k.size(1) == v.size(1)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    need_eval(dropout_p, "attention with dropout")
    q, k, v, mask = query, key, value, attn_mask
    native = _fits_the_op(q, k, v) and (enable_gqa or k.size(1) in (1, q.size(1)))
    if is_causal and not (native and length_of(q.size(-2)) == length_of(k.size(-2))):
        # torch has the first query at the first key, where the op has the last at the last.
        seen = q.new_ones(q.size(-2), k.size(-2), dtype=torch.bool).tril()
        mask, is_causal = fn.where(seen, 0.0 if mask is None else _additive(mask), -math.inf), False
    if native:
        return attention(q, k, v, mask, causal=is_causal, scale=scale)
    if enable_gqa:
        k, v = (fn.repeat_interleave(x, q.size(-3) // x.size(-3), -3) for x in (k, v))
    weights = _weights(q, k, mask, scale)
    return (weights @ v.cast(weights.dtype)).cast(q.dtype)


def _multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    in_weight: Any,
    in_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Any,
    **given: Any,
) -> Any:
    """Of [length, batch, features]. torch passes the rest as keywords."""
    refuse(bias_k=bias_k, add_zero_attn=add_zero_attn, static_k=given.get("static_k"))
    refuse(bias_v=bias_v, static_v=given.get("static_v"))
    need_eval(given["training"] and dropout_p, "attention with dropout")
    mask, padding = given.get("attn_mask"), given.get("key_padding_mask")
    if query.rank() != 3 or (given["is_causal"] and mask is None):
        raise ArgumentError("MultiheadAttention needs a batch axis, and if is_causal its attn_mask")
    apart = given["use_separate_proj_weight"]
    weights = [given[f"{x}_proj_weight"] for x in "qkv"] if apart else in_weight.chunk(3)
    biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
    q, k, v = (
        fn.linear(x, weight, bias).unflatten(-1, [heads, -1]).permute(1, 2, 0, 3)
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True)
    )
    mask, padding = (
        x if x is None or x.is_floating_point() else _additive(~x) for x in (mask, padding)
    )
    if mask is not None and mask.rank() == 3:
        mask = mask.unflatten(0, [-1, heads])
    if padding is not None:
        mask = padding[:, None, None] if mask is None else padding[:, None, None] + mask
    y = fn.linear(attention(q, k, v, mask).permute(2, 0, 1, 3).flatten(2), out_weight, out_bias)
    if not given["need_weights"]:
        return y, None
    shares = _weights(q, k, mask, None)
    return y, (shares.mean(1) if given["average_attn_weights"] else shares).cast(q.dtype)


define({"scaled_dot_product_attention": _attention, "multi_head_attention_forward": _multi_head})
