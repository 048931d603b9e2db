"""Writing to a cache of [slots, heads, positions, size], and attending to what it holds.

Each row of a call has a slot of its own, and a start: the position of its first token.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from glulam.dtypes import FLOATS, working_dtype
from glulam.errors import ArgumentError
from glulam.graph.ops.indexing import in_range
from glulam.graph.ops.record import Draw, N, Op, Sample, define, every_axis, expect, sample
from glulam.graph.shapes import Dim, Spec, may_equal, spec_of


def _check_rows(x: Spec, *each: Spec | None) -> None:
    for numbers in filter(None, each):
        fits = len(numbers.shape) == 1 and may_equal(numbers.shape[0], x.shape[0])
        expect(fits and numbers.dtype == torch.int32, "each row needs an int32 start", numbers)


def _positions(cache: torch.Tensor, starts: torch.Tensor, length: int) -> torch.Tensor:
    """Looking at the starts on a GPU would wait for it, so there they are moved into range."""
    last = cache.shape[2] - length
    inside = starts.clamp(0, last)
    if last < 0 or (starts.is_cpu and not torch.equal(starts, inside)):
        raise ArgumentError(
            f"{length} positions from {starts.tolist()} on do not fit a cache of {cache.shape[2]}"
        )
    return inside[:, None] + torch.arange(length, device=cache.device)


def _write_rule(cache: Spec, update: Spec, starts: Spec, slots: Spec | None) -> Spec:
    """Without `slots`, there is a row for each slot."""
    fits = len(cache.shape) == len(update.shape) == 4 and cache.dtype == update.dtype
    axes = (1, 3) if slots else (0, 1, 3)
    fits = fits and all(may_equal(update.shape[axis], cache.shape[axis]) for axis in axes)
    expect(fits, "a cache takes [batch, heads, length, size] like its own", cache, update)
    _check_rows(update, starts, slots)
    return cache


def _write(
    cache: torch.Tensor, update: torch.Tensor, starts: torch.Tensor, slots: torch.Tensor | None
) -> torch.Tensor:
    listed = None if slots is None else spec_of(slots)
    _write_rule(spec_of(cache), spec_of(update), spec_of(starts), listed)
    rows = torch.arange(len(cache), device=cache.device) if slots is None else slots
    places = in_range(rows, len(cache))[:, None], _positions(cache, starts, update.shape[2])
    cache.transpose(1, 2)[places] = update.detach().transpose(1, 2)
    return cache


def _write_samples(draw: Draw) -> Iterator[Sample]:
    starts, slots = torch.tensor([0, 5]).int(), torch.tensor([2, 0]).int()
    yield sample(0 * draw(2, 3, 16, 8), draw(2, 3, N, 8), starts, None)
    yield sample(0 * draw(4, 3, 16, 8), draw(2, 3, N, 8), starts, slots)


def _recall_rule(
    q: Spec,
    cache: Spec,
    starts: Spec,
    slots: Spec,
    slopes: Spec | None,
    *,
    scale: float,
    window: int | None,
    cap: float | None,
) -> Spec:
    """Causal attention. The cache's heads are the keys' and then the values'.

    A query sees the last `window` positions up to its own, and what lies after the row's last token
    is never used. Scores become `cap * tanh(score / cap)`, and then gain ALiBi's `slopes`.
    """
    fits = len(q.shape) == len(cache.shape) == 4 and q.dtype == cache.dtype and q.dtype in FLOATS
    fits = fits and not any(isinstance(n, Dim) for n in (*cache.shape, *q.shape[1::2]))
    fits = fits and q.shape[3] == cache.shape[3] and cache.shape[1] % 2 == 0 < cache.shape[1]
    fits = fits and 2 * q.shape[1] % cache.shape[1] == 0
    expect(fits, "expected queries, and a cache with keys and values for groups of them", q, cache)
    expect(slopes in (None, (torch.float32, q.shape[1:2])), "a head has one float32 slope", slopes)
    expect(all(x is None or x > 0 for x in (window, cap)), "a window or cap must be positive", q)
    _check_rows(q, starts, slots)
    return q


def _recall(
    q: torch.Tensor,
    cache: torch.Tensor,
    starts: torch.Tensor,
    slots: torch.Tensor,
    slopes: torch.Tensor | None,
    *,
    scale: float,
    window: int | None,
    cap: float | None,
) -> torch.Tensor:
    def attend(q: torch.Tensor, held: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
        """`ages` [batch, queries, keys] say how far each key lies before each query."""
        k, v = held.to(working_dtype(q.dtype)).chunk(2, 1)
        grouped = (q.to(k.dtype) * scale).reshape(*k.shape[:2], -1, k.shape[3])
        scores = (grouped @ k.mT).view(*q.shape[:3], -1)
        scores = cap * (scores / cap).tanh() if cap else scores
        scores = scores if slopes is None else scores - slopes[:, None, None] * ages[:, None]
        hidden = (ages < 0) | (ages >= window) if window else ages < 0
        weights = scores.masked_fill_(hidden[:, None], -torch.inf).softmax(-1)
        return (weights.view(*grouped.shape[:3], -1) @ v).view(q.shape).to(q.dtype)

    own, slots = _positions(cache, starts, q.shape[2]), in_range(slots, len(cache))
    if not cache.is_cpu:  # where the rows' lengths cannot be looked at
        ages = own[:, :, None] - torch.arange(cache.shape[2], device=cache.device)
        return attend(q, cache[slots].where(ages[:, None, -1, :, None] >= 0, 0), ages)
    y = torch.empty_like(q)
    for row, (slot, start) in enumerate(zip(slots.tolist(), starts.tolist(), strict=True)):
        first, end = max(0, start + 1 - (window or start + 1)), start + q.shape[2]
        ages = own[row, None, :, None] - torch.arange(first, end)
        y[row] = attend(q[row, None], cache[slot, None, :, first:end], ages)
    return y


def _recall_samples(draw: Draw) -> Iterator[Sample]:
    q, cache = draw(2, 6, N, 16), draw(3, 4, 24, 16)
    rows = torch.tensor([0, 9]).int(), torch.tensor([2, 0]).int()
    cache[:, :, 9 + N :] = cache[1] = torch.nan
    yield sample(q, cache, *rows, None, scale=0.25, window=None, cap=None)
    yield sample(q, cache, *rows, draw(6).float().abs() / 8, scale=0.5, window=4, cap=2.0)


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
