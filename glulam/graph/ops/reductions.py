"""Ops that sum over axes: reductions, running sums, softmax and normalization."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import torch

from glulam.dtypes import FLOATS, in_dtype, working_dtype
from glulam.graph.ops.record import (
    Draw,
    N,
    Op,
    Sample,
    define,
    expect,
    given_axis,
    last_axis,
    sample,
)
from glulam.graph.shapes import Spec, check_axis, resized

_NUMBERS = (*FLOATS, torch.int32, torch.int64)

REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "prod": lambda x, axes, keep: reduce(lambda y, axis: y.prod(axis, keep), axes, x),
}


def _reduce_rule(x: Spec, *, kind: str, axes: tuple[int, ...]) -> Spec:
    """The reduced axes stay, with a length of 1."""
    shape = reduce(lambda shape, axis: resized(shape, axis, 1), axes, x.shape)
    expect(kind in REDUCTIONS and 0 < len(set(axes)) == len(axes), "expected distinct axes", x)
    expect(x.dtype in (FLOATS if kind == "mean" else _NUMBERS), f"{kind} needs other numbers", x)
    empty = kind in ("max", "min") and any(x.shape[axis] == 0 for axis in axes)
    expect(not empty, f"{kind} needs at least one value", x)
    return Spec(x.dtype, shape)


def _reduce(x: torch.Tensor, *, kind: str, axes: tuple[int, ...]) -> torch.Tensor:
    wide = x.to(working_dtype(x.dtype)) if kind == "prod" else x
    return REDUCTIONS[kind](wide, axes, True).to(x.dtype)


def _reduce_samples(draw: Draw) -> Iterator[Sample]:
    for kind in REDUCTIONS:
        yield sample(draw(N, 3, 4), kind=kind, axes=(2,))
        yield sample(draw(N, 2, 2), kind=kind, axes=(0, 2))
        if kind != "mean":
            yield from (sample((3 * draw(N, 4)).to(d), kind=kind, axes=(1,)) for d in _NUMBERS[-2:])
    spoiled = draw(N, 4).index_fill(0, torch.tensor(1), torch.nan)
    yield sample(spoiled, kind="max", axes=(0,))


def _given_axes(x: Spec, *, axes: tuple[int, ...], **attrs: Any) -> Iterable[int]:
    return axes


def _cumsum_rule(x: Spec, *, axis: int) -> Spec:
    check_axis(x.shape, axis)
    expect(x.dtype in _NUMBERS, "cumsum needs floats, int32 or int64", x)
    return x


def _softmax_rule(x: Spec, *, axis: int) -> Spec:
    check_axis(x.shape, axis)
    expect(x.dtype in FLOATS, "softmax needs floats", x)
    return x


def _normalize_rule(x: Spec, *, eps: float, centered: bool) -> Spec:
    """The last axis over its root mean square, in float32, for a formula to finish."""
    fits = x.dtype in FLOATS and bool(x.shape) and eps >= 0
    expect(fits, "a norm needs floats with an axis, and an eps of at least 0", x)
    return Spec(working_dtype(x.dtype), x.shape)


def _normalize(x: torch.Tensor, *, eps: float, centered: bool) -> torch.Tensor:
    norm: Any = torch.nn.functional.layer_norm if centered else torch.nn.functional.rms_norm
    return norm(in_dtype(x, working_dtype(x.dtype)), x.shape[-1:], eps=eps)


define(
    Op(
        name="reduce",
        rule=_reduce_rule,
        compute=_reduce,
        mixes=[_given_axes],
        samples=_reduce_samples,
    ),
    Op(
        name="cumsum",
        rule=_cumsum_rule,
        compute=lambda x, *, axis: x.cumsum(axis, dtype=working_dtype(x.dtype)).to(x.dtype),
        mixes=[given_axis],
        samples=lambda draw: [
            sample(draw(N, 8), axis=1),
            sample((3 * draw(N, 8)).int(), axis=0),
            sample((3 * draw(2, N)).long(), axis=1),
        ],
    ),
    Op(
        name="softmax",
        rule=_softmax_rule,
        compute=lambda x, *, axis: x.softmax(axis),
        mixes=[given_axis],
        samples=lambda draw: [sample(3 * draw(N, 3, 8), axis=axis) for axis in (0, 2)],
    ),
    Op(
        name="normalize",
        rule=_normalize_rule,
        compute=_normalize,
        mixes=[last_axis],
        samples=lambda draw: [
            sample(x, eps=1e-3, centered=centered)
            for x in (300 * draw(N, 3, 40) + 100, draw(2, N))
            for centered in (False, True)
        ],
    ),
)
