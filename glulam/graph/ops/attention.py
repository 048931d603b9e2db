"""Attention and rotary embeddings, on tensors of [batch, heads, length, head size]."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from glulam.dtypes import FLOATS, in_dtype, working_dtype
from glulam.graph.ops.record import (
    Draw,
    N,
    Op,
    Sample,
    all_but_the_first_axis,
    define,
    expect,
    last_axis,
    sample,
)
from glulam.graph.shapes import Dim, Spec, broadcast_shapes, may_equal


def _attention_rule(
    q: Spec, k: Spec, v: Spec, mask: Spec | None, *, causal: bool, scale: float
) -> Spec:
    """Neighbouring query heads share a key head. `mask` is added to the scores.

    A `causal` one has no mask, and as many keys as queries. A query that sees no key gives zeros.
    """
    given = [x for x in (q, k, v, mask) if x]
    alike = {(x.dtype, len(x.shape)) for x in given} == {(q.dtype, 4)} and q.dtype in FLOATS
    expect(alike, "attention needs four axes and one float dtype", *given)
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    fixed = not any(isinstance(n, Dim) for n in (heads, size, k.shape[1]))
    pairs = (batch, k.shape[0]), (size, k.shape[3]), *zip(k.shape, v.shape, strict=True)
    fits = fixed and all(may_equal(*pair) for pair in pairs) and heads % k.shape[1] == 0
    expect(fits, "attention needs [batch, heads, length, size], with fixed heads and size", q, k, v)
    expect(
        not causal or (not mask and may_equal(queries, keys)), "causal needs equal lengths", q, k
    )
    scores = batch, heads, queries, keys
    if mask and not all(map(may_equal, broadcast_shapes(mask.shape, scores), scores)):
        expect(False, f"the mask must broadcast to {list(scores)}", mask)
    return q


def _attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    causal: bool,
    scale: float,
) -> torch.Tensor:
    group = q.shape[1] // k.shape[1]
    if group > 1 and mask is not None and q.is_cuda:  # torch's kernel for masks takes no groups
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=group > 1
    )


def _attention_samples(draw: Draw) -> Iterator[Sample]:
    q, k, v = draw(2, 4, N, 16), draw(2, 2, N, 16), draw(2, 2, N, 16)
    yield sample(q, k, v, None, causal=True, scale=0.25)
    yield sample(
        draw(N, 2, 3, 8), draw(N, 2, 5, 8), draw(N, 2, 5, 8), None, causal=False, scale=1.0
    )
    hidden = torch.zeros(2, 1, 1, N, dtype=q.dtype)
    hidden[0, ..., 1], hidden[1] = -torch.inf, -torch.inf
    yield from (sample(q, k, v, m, causal=False, scale=0.3) for m in (hidden, draw(1, 4, N, N)))


def _rotary_rule(x: Spec, cos: Spec, sin: Spec, *, interleaved: bool) -> Spec:
    """Turns the first 2n channels of each head, by angles of [batch, length, n].

    The pairs are neighbours if `interleaved`, and otherwise lie n apart.
    """
    fits = len(x.shape) == 4 and len(cos.shape) == 3 and x.dtype in FLOATS
    fits = (
        fits and not isinstance(x.shape[3] + cos.shape[2], Dim) and 2 * cos.shape[2] <= x.shape[3]
    )
    fits = fits and all(map(may_equal, cos.shape[:2], x.shape[::2]))
    expect(fits, "rotary needs [batch, heads, length, size] and [batch, length, n]", x, cos)
    alike = len(sin.shape) == 3 and all(map(may_equal, cos.shape, sin.shape))
    expect(alike and cos.dtype == sin.dtype == torch.float32, "expected float32 angles", cos, sin)
    return x


def _rotary(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, *, interleaved: bool
) -> torch.Tensor:
    count, axis = cos.shape[-1], -1 if interleaved else -2
    is_whole = 2 * count == x.shape[-1]
    turned = in_dtype(x if is_whole else x[..., : 2 * count], working_dtype(x.dtype))
    a, b = turned.unflatten(-1, (count, 2) if interleaved else (2, count)).unbind(axis)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    turned = in_dtype(turned, x.dtype)
    return turned if is_whole else torch.cat([turned, x[..., 2 * count :]], -1)


def _rotary_samples(draw: Draw) -> Iterator[Sample]:
    for count, interleaved in ((8, False), (8, True), (2, False)):
        angles = 3 * draw(2, N, count).float()
        yield sample(draw(2, 3, N, 16), angles.cos(), angles.sin(), interleaved=interleaved)


define(
    Op(
        name="attention",
        rule=_attention_rule,
        compute=_attention,
        mixes=[all_but_the_first_axis],
        samples=_attention_samples,
    ),
    Op(
        name="rotary",
        rule=_rotary_rule,
        compute=_rotary,
        mixes=[last_axis, all_but_the_first_axis],
        samples=_rotary_samples,
    ),
)
