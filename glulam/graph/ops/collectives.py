"""Ops across the ranks of a `group`."""

from __future__ import annotations

import torch

from glulam.backward_guard import without_gradient
from glulam.distributed import collectives
from glulam.graph.ops.record import N, Op, define, expect, given_axis, no_axis, sample
from glulam.graph.shapes import Spec, check_axis, resized


def _allreduce_rule(x: Spec, *, group: tuple[int, ...]) -> Spec:
    distinct = 0 < len(set(group)) == len(group) and min(group) >= 0
    expect(distinct, f"{list(group)} must be distinct ranks", x)
    return x


def _allreduce(x: torch.Tensor, *, group: tuple[int, ...]) -> torch.Tensor:
    return without_gradient(collectives.all_reduce(x, group), x, "an all-reduce")


def _allgather_rule(x: Spec, *, group: tuple[int, ...], axis: int) -> Spec:
    _allreduce_rule(x, group=group)
    check_axis(x.shape, axis)
    return Spec(x.dtype, resized(x.shape, axis, x.shape[axis] * len(group)))


def _allgather(x: torch.Tensor, *, group: tuple[int, ...], axis: int) -> torch.Tensor:
    joined = collectives.all_gather(x, group).movedim(0, axis).flatten(axis, axis + 1)
    return without_gradient(joined, x, "an all-gather")


define(
    Op(
        name="allreduce",
        rule=_allreduce_rule,
        compute=_allreduce,
        mixes=[no_axis],
        samples=lambda draw: [sample(draw(N, 8), group=(0, 1))],
    ),
    Op(
        name="allgather",
        rule=_allgather_rule,
        compute=_allgather,
        mixes=[given_axis],
        samples=lambda draw: [sample(draw(N, 8), group=(0, 1), axis=axis) for axis in (0, 1)],
    ),
)
