"""Ops that find positions along an axis, or go to them."""

from __future__ import annotations

import torch

from glulam.dtypes import FLOATS, FP8
from glulam.errors import ArgumentError
from glulam.graph.ops.record import N, Op, define, every_axis, expect, given_axis, no_axis, sample
from glulam.graph.shapes import Dim, Spec, check_axis, may_equal, resized, spec_of


def in_range(indices: torch.Tensor, length: int) -> torch.Tensor:
    """`indices`, checked on a CPU. On a GPU a check would stall the host, so they are clamped."""
    inside = indices.clamp(0, length - 1)
    if indices.numel() and (not length or (indices.is_cpu and not torch.equal(inside, indices))):
        wrong = indices[(inside != indices) | (not length)][0]
        raise ArgumentError(f"the index {wrong} is outside an axis of length {length}")
    return inside


def _check_indices(x: Spec, indices: Spec, axis: int) -> None:
    check_axis(x.shape, axis)
    expect(indices.dtype in (torch.int32, torch.int64), "indices must be int32 or int64", indices)
    expect(x.dtype != FP8, "only numbers can be indexed", x)


def _take_rule(x: Spec, indices: Spec, *, axis: int) -> Spec:
    """Whole entries of one axis. The axes of `indices` take its place."""
    _check_indices(x, indices, axis)
    return Spec(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _take(x: torch.Tensor, indices: torch.Tensor, *, axis: int) -> torch.Tensor:
    shape = _take_rule(spec_of(x), spec_of(indices), axis=axis).shape
    return x.index_select(axis, in_range(indices, x.shape[axis]).flatten()).view(shape)


def _gather_rule(x: Spec, indices: Spec, *, axis: int) -> Spec:
    """Single elements. `indices` is as long as `x` on every other axis."""
    _check_indices(x, indices, axis)
    alike = len(x.shape) == len(indices.shape)
    alike = alike and all(
        map(may_equal, resized(x.shape, axis, 0), resized(indices.shape, axis, 0))
    )
    expect(alike, f"the indices must differ from the data only on axis {axis}", x, indices)
    return Spec(x.dtype, indices.shape)


def _gather(x: torch.Tensor, indices: torch.Tensor, *, axis: int) -> torch.Tensor:
    _gather_rule(spec_of(x), spec_of(indices), axis=axis)
    return x.gather(axis, in_range(indices, x.shape[axis]).long())


def _scatter_rule(x: Spec, indices: Spec, updates: Spec, *, axis: int) -> Spec:
    """The inverse of a gather. Where indices repeat, any of their updates may win."""
    wanted = _gather_rule(x, indices, axis=axis)
    alike = (updates.dtype, len(updates.shape)) == (wanted.dtype, len(wanted.shape))
    alike = alike and all(map(may_equal, updates.shape, wanted.shape))
    expect(alike, f"the updates must be {wanted}", updates)
    return x


def _scatter(
    x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, *, axis: int
) -> torch.Tensor:
    _scatter_rule(spec_of(x), spec_of(indices), spec_of(updates), axis=axis)
    return x.scatter(axis, in_range(indices, x.shape[axis]).long(), updates)


def _positions_rule(mask: Spec, *, count: str) -> Spec:
    """Where `mask` holds. `count` names the result's axis, whose length depends on the data."""
    expect(mask.dtype == torch.bool and len(mask.shape) == 1, "expected one axis of bools", mask)
    return Spec(torch.int64, (Dim.of(count),))


def _topk_rule(x: Spec, *, k: int, axis: int, largest: bool) -> list[Spec]:
    shape, length = resized(x.shape, axis, k), x.shape[axis]
    fits = x.dtype in FLOATS and k >= 1 and (isinstance(length, Dim) or k <= length)
    expect(fits, f"the top {k} needs floats with as many on axis {axis}", x)
    return [Spec(x.dtype, shape), Spec(torch.int32, shape)]


def _topk(x: torch.Tensor, *, k: int, axis: int, largest: bool) -> list[torch.Tensor]:
    values, indices = x.topk(k, axis, largest)
    return [values, indices.int()]


def _orders(x: torch.Tensor) -> torch.Tensor:
    """Random indices of the last axis, of which none repeats in a row."""
    return x.float().argsort()


def _distinct(x: torch.Tensor) -> torch.Tensor:
    """Without ties, which backends may settle differently."""
    return x.flatten().argsort().view(x.shape).to(x.dtype)


define(
    Op(
        name="take",
        rule=_take_rule,
        compute=_take,
        mixes=[every_axis, no_axis],
        samples=lambda draw: [
            sample(draw(9, 8), _orders(draw(N, 9)).int(), axis=0),
            sample(draw(N, 6, 2).int(), torch.tensor([5, 0, 5]), axis=1),
            sample(draw(2, N) > 0, torch.tensor(1), axis=1),
        ],
    ),
    Op(
        name="gather",
        rule=_gather_rule,
        compute=_gather,
        mixes=[given_axis],
        samples=lambda draw: [
            sample(draw(N, 8), _orders(draw(N, 8))[:, :3], axis=1),
            sample(draw(4, N).long(), _orders(draw(N, 4)).T.int(), axis=0),
        ],
    ),
    Op(
        name="scatter",
        rule=_scatter_rule,
        compute=_scatter,
        mixes=[given_axis],
        samples=lambda draw: [
            sample(draw(N, 8), _orders(draw(N, 8))[:, :3], draw(N, 3), axis=1),
            sample(draw(4, N).int(), _orders(draw(N, 4)).T.int(), draw(4, N).int(), axis=0),
        ],
    ),
    Op(
        name="positions",
        rule=_positions_rule,
        compute=lambda mask, *, count: mask.nonzero()[:, 0],
        mixes=[every_axis],
        samples=lambda draw: [
            sample(draw(N) > -0.5, count="some"),
            sample(draw(N) > 9, count="none"),
        ],
        effect="counts",
    ),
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
)
