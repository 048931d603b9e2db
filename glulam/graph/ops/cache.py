"""Writing to a cache of [slots, heads, positions, size], and attending to what it holds.

Each row of a call has a slot of its own, and a start: the position of its first token.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn.functional import scaled_dot_product_attention

from glulam.dtypes import FLOATS, in_dtype, working_dtype
from glulam.errors import ArgumentError
from glulam.graph.ops.record import Draw, N, Op, Sample, define, every_axis, expect, sample
from glulam.graph.shapes import Dim, Spec, may_equal, spec_of


def _check_rows(x: Spec, *each: Spec | None) -> None:
    for numbers in filter(None, each):
        fits = len(numbers.shape) == 1 and may_equal(numbers.shape[0], x.shape[0])
        expect(fits and numbers.dtype == torch.int32, "each row needs an int32 start", numbers)


def _rows_on_cpu(
    cache: torch.Tensor, starts: torch.Tensor, slots: torch.Tensor, length: int
) -> list[tuple[int, int]]:
    """Each row's slot and start, which must be in range."""
    count, _, positions, _ = cache.shape
    rows = list(zip(slots.tolist(), starts.tolist(), strict=True))
    if not all(0 <= slot < count and 0 <= start <= positions - length for slot, start in rows):
        raise ArgumentError(
            f"{length} positions from {starts.tolist()} on do not fit a cache of {positions}, or "
            f"it lacks one of the slots {slots.tolist()}"
        )
    return rows


def _rows_on_gpu(
    cache: torch.Tensor, starts: torch.Tensor, slots: torch.Tensor, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots, and each token's position. A check would wait, so they are moved into range."""
    if (last := cache.shape[2] - length) < 0:
        raise ArgumentError(f"{length} positions do not fit a cache of {cache.shape[2]}")
    tokens = torch.arange(length, device=cache.device)
    return slots.clamp(0, len(cache) - 1), starts.clamp(0, last)[:, None] + tokens


def _write_rule(cache: Spec, update: Spec, starts: Spec, slots: Spec | None = None) -> Spec:
    """Without `slots`, there is a row for each slot."""
    fits = len(cache.shape) == len(update.shape) == 4 and cache.dtype == update.dtype
    axes = (1, 3) if slots else (0, 1, 3)
    fits = fits and all(may_equal(update.shape[axis], cache.shape[axis]) for axis in axes)
    expect(fits, "a cache takes [batch, heads, length, size] like its own", cache, update)
    _check_rows(update, starts, slots)
    return cache


def _write(
    cache: torch.Tensor,
    update: torch.Tensor,
    starts: torch.Tensor,
    slots: torch.Tensor | None = None,
) -> torch.Tensor:
    listed = None if slots is None else spec_of(slots)
    _write_rule(spec_of(cache), spec_of(update), spec_of(starts), listed)
    slots = torch.arange(len(cache), device=cache.device) if slots is None else slots
    update, length = update.detach(), update.shape[2]
    if cache.is_cpu:
        for row, (slot, start) in enumerate(_rows_on_cpu(cache, starts, slots, length)):
            cache[slot, :, start : start + length] = update[row]
    else:
        slots, positions = _rows_on_gpu(cache, starts, slots, length)
        cache.transpose(1, 2)[slots[:, None], positions] = update.transpose(1, 2)
    return cache


def _write_samples(draw: Draw) -> Iterator[Sample]:
    starts, slots = torch.tensor([0, 5]).int(), torch.tensor([2, 0]).int()
    yield sample(0 * draw(2, 3, 16, 8), draw(2, 3, N, 8), starts)
    yield sample(0 * draw(4, 3, 16, 8), draw(2, 3, N, 8), starts, slots)


def _recall_rule(
    q: Spec,
    cache: Spec,
    starts: Spec,
    slots: Spec,
    slopes: Spec | None,
    sinks: Spec | None = None,
    *,
    scale: float,
    window: int | None,
    cap: float | None,
) -> Spec:
    """Causal attention. The cache's heads are the keys' and then the values'.

    A query sees the last `window` positions up to its own, and what lies after the row's last token
    is never used. Scores become `cap * tanh(score / cap)`, and then gain ALiBi's `slopes`.
    `sinks` are one more score in each head's softmax, whose weight goes to no value.
    """
    fits = len(q.shape) == len(cache.shape) == 4 and q.dtype == cache.dtype and q.dtype in FLOATS
    fits = fits and not any(isinstance(n, Dim) for n in (*cache.shape, *q.shape[1::2]))
    fits = fits and q.shape[3] == cache.shape[3] and cache.shape[1] % 2 == 0
    fits = fits and cache.shape[1] > 0 and 2 * q.shape[1] % cache.shape[1] == 0
    expect(fits, "expected queries, and a cache with keys and values for groups of them", q, cache)
    for name, x in (("slope", slopes), ("sink", sinks)):
        expect(x in (None, (torch.float32, q.shape[1:2])), f"a head has one float32 {name}", x)
    expect(all(x is None or x > 0 for x in (window, cap)), "a window or cap must be positive", q)
    _check_rows(q, starts, slots)
    return q


def _recall(
    q: torch.Tensor,
    cache: torch.Tensor,
    starts: torch.Tensor,
    slots: torch.Tensor,
    slopes: torch.Tensor | None,
    sinks: torch.Tensor | None = None,
    *,
    scale: float,
    window: int | None,
    cap: float | None,
) -> torch.Tensor:
    def attend(q: torch.Tensor, held: torch.Tensor, ages: torch.Tensor | None) -> torch.Tensor:
        """`ages` [batch, 1, queries, keys] say how far each key lies before each query."""
        k, v = in_dtype(held, working_dtype(q.dtype)).chunk(2, 1)
        grouped = in_dtype(q, k.dtype).reshape(*k.shape[:2], -1, k.shape[3])
        if ages is None:
            return scaled_dot_product_attention(grouped, k, v, scale=scale).reshape(q.shape)
        scores = (grouped * scale @ k.mT).view(*q.shape[:3], -1)
        scores = cap * (scores / cap).tanh() if cap else scores
        scores = scores if slopes is None else scores - slopes[:, None, None] * ages
        hidden = (ages < 0) | (ages >= window) if window else ages < 0
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        if sinks is not None:
            weights = weights * (scores.logsumexp(-1, True) - sinks[:, None, None]).sigmoid()
        return (weights.view(*grouped.shape[:3], -1) @ v).view(q.shape)

    length = q.shape[2]
    ages: torch.Tensor | None
    if not cache.is_cpu:
        slots, own = _rows_on_gpu(cache, starts, slots, length)
        ages = own[:, None, :, None] - torch.arange(cache.shape[2], device=cache.device)
        return attend(q, cache[slots].where(ages[:, :, -1, :, None] >= 0, 0), ages).to(q.dtype)
    y, plain = torch.empty_like(q), length == 1 and not cap and slopes is None and sinks is None
    for row, (slot, start) in enumerate(_rows_on_cpu(cache, starts, slots, length)):
        first, end = max(0, start + 1 - (window or start + 1)), start + length
        ages = (
            None if plain else torch.arange(start, end).view(1, 1, -1, 1) - torch.arange(first, end)
        )
        y[row] = attend(q[row, None], cache[slot, None, :, first:end], ages)
    return y


def _recall_samples(draw: Draw) -> Iterator[Sample]:
    q, cache = draw(2, 6, N, 16), draw(3, 4, 24, 16)
    rows = torch.tensor([0, 9]).int(), torch.tensor([2, 0]).int()
    cache[:, :, 9 + N :] = cache[1] = torch.nan
    yield sample(q, cache, *rows, None, scale=0.25, window=None, cap=None)
    yield sample(q, cache, *rows, draw(6).float().abs() / 8, scale=0.5, window=4, cap=2.0)
    yield sample(q, cache, *rows, None, 2 * draw(6).float(), scale=0.25, window=4, cap=None)


define(
    Op(
        name="write",
        rule=_write_rule,
        compute=_write,
        mixes=[every_axis],
        samples=_write_samples,
        effect="writes",
    ),
    Op(
        name="recall",
        rule=_recall_rule,
        compute=_recall,
        mixes=[every_axis],
        samples=_recall_samples,
    ),
)
