"""Ops that find positions along an axis, or go to them."""

from __future__ import annotations

import torch

from glulam.dtypes import FLOATS
from glulam.errors import ArgumentError
from glulam.graph.ops.record import N, Op, define, every_axis, expect, given_axis, sample
from glulam.graph.shapes import Dim, Spec, may_equal, resized


def _topk_rule(x: Spec, *, k: int, axis: int, largest: bool) -> list[Spec]:
    shape, length = resized(x.shape, axis, k), x.shape[axis]
    fits = x.dtype in FLOATS and k >= 1 and (isinstance(length, Dim) or k <= length)
    expect(fits, f"the top {k} needs floats with as many on axis {axis}", x)
    return [Spec(x.dtype, shape), Spec(torch.int32, shape)]


def _topk(x: torch.Tensor, *, k: int, axis: int, largest: bool) -> list[torch.Tensor]:
    values, indices = x.topk(k, axis, largest)
    return [values, indices.int()]


def _write_rule(cache: Spec, update: Spec, starts: Spec) -> Spec:
    fits = len(cache.shape) == len(update.shape) == 4 and cache.dtype == update.dtype
    fits = fits and all(map(may_equal, resized(update.shape, 2, cache.shape[2]), cache.shape))
    expect(fits, "a cache takes [batch, heads, length, size] like its own", cache, update)
    one_each = len(starts.shape) == 1 and may_equal(starts.shape[0], cache.shape[0])
    expect(one_each and starts.dtype == torch.int32, "each row needs an int32 start", starts)
    return cache


def _write(cache: torch.Tensor, update: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """Looking at the starts on a GPU would wait for it, so there they are moved into range."""
    _write_rule(*(Spec(x.dtype, x.shape) for x in (cache, update, starts)))
    length, last = update.shape[2], cache.shape[2] - update.shape[2]
    if last < 0 or (starts.is_cpu and not torch.equal(starts, starts.clamp(0, last))):
        raise ArgumentError(
            f"{length} positions from {starts.tolist()} on do not fit a cache of {cache.shape[2]}"
        )
    positions = starts.clamp(0, last)[:, None] + torch.arange(length, device=cache.device)
    return cache.scatter_(2, positions[:, None, :, None].expand(update.shape), update.detach())


def _distinct(x: torch.Tensor) -> torch.Tensor:
    """Without ties, which backends may settle differently."""
    return x.flatten().argsort().view(x.shape).to(x.dtype)


define(
    Op(
        name="topk",
        rule=_topk_rule,
        compute=_topk,
        mixes=[given_axis],
        samples=lambda draw: [
            sample(_distinct(draw(N, 8)), k=3, axis=1, largest=True),
            sample(_distinct(draw(N, 8)), k=1, axis=0, largest=False),
        ],
    ),
    Op(
        name="write",
        rule=_write_rule,
        compute=_write,
        mixes=[every_axis],
        samples=lambda draw: [
            sample(0 * draw(2, 3, 16, 8), draw(2, 3, N, 8), torch.tensor([0, 5]).int())
        ],
        writes=True,
    ),
)
