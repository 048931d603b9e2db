"""Attention and rotary embeddings, on tensors of [batch, heads, length, head size]."""

from __future__ import annotations

import math
from typing import Any

import torch

from glulam.functional import reductions
from glulam.functional.activations import tanh
from glulam.functional.elementwise import cast, where
from glulam.functional.indexing import pad
from glulam.functional.lengths import arange, beside
from glulam.functional.products import matmul
from glulam.functional.reductions import softmax
from glulam.functional.shapes import expand_dims, expand_dims_like, repeat_interleave, unsqueeze
from glulam.functional.size import length_of
from glulam.functional.tensor import Value, apply


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Value | None = None,
) -> Any:
    """softmax(scale q k^T + mask) v. Neighbouring query heads share a key and a value head.

    A bool `mask` says which keys are seen. If `causal`, no query sees a later key, where the last
    query stands at the last key. A query that sees no key gives zeros. With a `cap`, each score
    becomes cap tanh(score / cap) before the mask is added. `sinks` [heads] are one more score in
    each head's softmax, whose weight goes to no value.
    """
    if mask is not None and mask.dtype == torch.bool:
        mask = where(mask, 0.0, -math.inf)
    plain = not cap and mask is None and sinks is None
    if causal and not (plain and length_of(q.shape[-2]) == length_of(k.shape[-2])):
        mask, causal = where(causal_mask(q, k), 0.0 if mask is None else mask, -math.inf), False
    mask = mask if mask is None else expand_dims_like(cast(mask, q.dtype), q)
    if sinks is not None:
        k, v, mask = _with_sinks(k, v, mask, cast(beside(q, sinks), q.dtype))
    scale = max(int(q.shape[-1]), 1) ** -0.5 if scale is None else scale
    if cap:
        return _capped(q, k, v, mask, scale, cap)
    return apply("attention", q, k, v, mask, causal=causal, scale=float(scale))


def _with_sinks(k: Value, v: Value, mask: Any, sinks: Value) -> tuple[Any, Any, Any]:
    """A key and a value of zeros go first, and the mask gives that key its score."""
    k, v = (pad(x, [0, 0, 1, 0]) for x in (k, v))
    if mask is not None and length_of(mask.shape[3]) != 1:
        mask = pad(mask, [1, 0])
    first = beside(sinks, arange(0, k.shape[2], torch.int32)) < 1
    return k, v, where(first, expand_dims(sinks, (0, 2, 3)), 0.0 if mask is None else mask)


def _capped(q: Value, k: Value, v: Value, mask: Any, scale: float, cap: float) -> Any:
    """Neither torch's attention nor TensorRT's has a cap, so it is composed, in float32."""
    keys, values = (
        repeat_interleave(cast(x, torch.float32), q.shape[1] // k.shape[1], 1) for x in (k, v)
    )
    scores = cap * tanh(matmul(cast(q, torch.float32), keys, transb=True) * (scale / cap))
    if mask is None:
        return cast(matmul(softmax(scores), values), q.dtype)
    sees = reductions.max(mask, -1, keepdim=True) > -math.inf
    weights = where(sees, softmax(scores + where(sees, mask, 0.0)), 0.0)
    return cast(matmul(weights, values), q.dtype)


def causal_mask(q: Value, k: Value) -> Any:
    """Bools [queries, keys] for the keys that are not later than a query."""
    queries, keys = q.shape[-2], k.shape[-2]
    places = unsqueeze(beside(q, arange(keys - queries, keys, torch.int32)), 1)
    return beside(q, arange(0, keys, torch.int32)) < places + 1


def rotary(x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Any:
    """Turns the first 2n channels of each head, by float32 angles of [batch, length, n].

    The pairs are neighbours if `interleaved`, and otherwise lie n apart.
    """
    return apply("rotary", x, cos, sin, interleaved=interleaved)
