"""Ops that rearrange a tensor, and those that make data of dynamic lengths."""

from __future__ import annotations

import math
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.graph.ops.record import (
    SAMPLE_AXIS,
    N,
    Op,
    define,
    every_axis,
    expect,
    given_axis,
    sample,
)
from glulam.graph.shapes import Dim, Length, Spec, least, may_equal, resized, spec_of


def _view_rule(x: Spec, *, shape: tuple[Length | None, ...]) -> Spec:
    """None in `shape` keeps the length of that axis, and -1 takes what is left."""
    given: list[Any] = [n for n in shape if n is not None and n != -1]
    fits = shape.count(-1) <= 1 and None not in shape[len(x.shape) :]
    fits = fits and all(isinstance(n, Dim) or n >= 0 for n in given)
    others: list[Any] = [n for axis, n in enumerate(x.shape) if shape[axis : axis + 1] != (None,)]
    size, known = math.prod(others), math.prod(given)
    rest = size // known if -1 in shape and known != 0 else 1
    fits = fits and may_equal(rest * known, size) and (known != 0 or -1 not in shape)
    if not fits:
        expect(False, f"a view as {[n or 0 for n in shape]} needs a tensor that fills it", x)
    lengths = (x.shape[a] if n is None else rest if n == -1 else n for a, n in enumerate(shape))
    return Spec(x.dtype, tuple(lengths))


def _view(x: torch.Tensor, *, shape: tuple[int | None, ...]) -> torch.Tensor:
    """The rule takes longer than the view, so it is asked only to explain a failure."""
    try:
        return x.reshape([x.shape[axis] if n is None else n for axis, n in enumerate(shape)])
    except (IndexError, RuntimeError):
        _view_rule(spec_of(x), shape=shape)
        raise


def _permute_rule(x: Spec, *, axes: tuple[int, ...]) -> Spec:
    expect(sorted(axes) == list(range(len(x.shape))), f"{list(axes)} must order all axes", x)
    return Spec(x.dtype, tuple(x.shape[axis] for axis in axes))


def _slice_rule(x: Spec, *, axis: int, start: Length, length: Length, step: int = 1) -> Spec:
    """`length` entries, `step` apart. A negative step goes backward from `start`."""
    shape, whole = resized(x.shape, axis, length), x.shape[axis]
    ends = [start, start + (length - 1) * step] if length != 0 else []
    margins = [length, *ends, *(whole - 1 - end for end in ends)]
    if not step or any(not isinstance(n, Dim) and n < 0 for n in margins):
        expect(False, f"{length} entries from {start} on, {step} apart, must fit axis {axis}", x)
    return Spec(x.dtype, shape)


def _slice(x: torch.Tensor, *, axis: int, start: int, length: int, step: int = 1) -> torch.Tensor:
    """The rule takes longer than the slice, so a plain one that clearly fits does without it."""
    if not (step == 1 and 0 <= axis < x.dim() and 0 <= start <= start + length <= x.shape[axis]):
        _slice_rule(spec_of(x), axis=axis, start=start, length=length, step=step)
    if step == 1 or length == 0:
        return x.narrow(axis, start if length else 0, length)
    low, high = sorted((start, start + (length - 1) * step))
    part = x[(slice(None),) * axis + (slice(low, high + 1, abs(step)),)]
    return part if step > 0 else part.flip(axis)


def _expand_rule(x: Spec, *, shape: tuple[Length, ...]) -> Spec:
    fits = len(shape) == len(x.shape) and all(isinstance(n, Dim) or n >= 0 for n in shape)
    fits = fits and all(n == 1 or may_equal(n, m) for n, m in zip(x.shape, shape, strict=True))
    expect(fits, f"only axes of length 1 can be expanded to {list(shape)}", x)
    return Spec(x.dtype, shape)


def _concat_rule(*parts: Spec, axis: int) -> Spec:
    need = f"concat needs tensors that differ only on axis {axis}"
    expect(len({(x.dtype, len(x.shape)) for x in parts}) == 1, need, *parts)
    columns = list(zip(*(resized(x.shape, axis, 0) for x in parts), strict=True))
    shape = [min(lengths, key=lambda n: isinstance(n, Dim)) for lengths in columns]
    agree = (may_equal(n, m) for n, lengths in zip(shape, columns, strict=True) for m in lengths)
    expect(all(agree), need, *parts)
    return Spec(parts[0].dtype, resized(shape, axis, sum(x.shape[axis] for x in parts)))


def _length_rule(*, of: Length) -> Spec:
    return Spec(torch.int64, ())


def _arange_rule(*, length: Length) -> Spec:
    if not isinstance(length, Dim) and length < 0:
        raise ArgumentError(f"a range cannot end {-length} before its start")
    return Spec(torch.int64, (length,))


def _assertion_rule(*, holds: Length, message: str) -> Spec:
    if holds == 0:
        raise ArgumentError(f"the inputs' shapes fail an assertion: {message}")
    return Spec(torch.bool, ())


def _assertion(*, holds: int, message: str) -> torch.Tensor:
    return torch.ones((), dtype=_assertion_rule(holds=holds, message=message).dtype)


define(
    Op(
        name="view",
        rule=_view_rule,
        compute=_view,
        mixes=[every_axis],
        samples=lambda draw: [
            sample(draw(N, 4, 6), shape=(None, 2, -1)),
            sample(draw(N, 4, 6), shape=(-1, 6)),
            sample(draw(N, N, 6).int(), shape=(2 * SAMPLE_AXIS, SAMPLE_AXIS, -1)),
        ],
    ),
    Op(
        name="permute",
        rule=_permute_rule,
        compute=lambda x, *, axes: x.permute(axes),
        mixes=[every_axis],
        samples=lambda draw: [sample(draw(N, 4, 6), axes=(2, 0, 1))],
    ),
    Op(
        name="slice",
        rule=_slice_rule,
        compute=_slice,
        mixes=[given_axis],
        samples=lambda draw: [
            sample(draw(N, 6, 4), axis=1, start=2, length=3),
            sample(draw(N, 6).long(), axis=1, start=1, length=3, step=2),
            sample(draw(2, N) > 0, axis=1, start=SAMPLE_AXIS - 1, length=SAMPLE_AXIS - 1, step=-1),
            sample(draw(16, 4), axis=0, start=1, length=SAMPLE_AXIS),
        ],
    ),
    Op(
        name="expand",
        rule=_expand_rule,
        compute=lambda x, *, shape: x.expand(shape),
        mixes=[every_axis],
        samples=lambda draw: [
            sample(draw(N, 1, 4), shape=(SAMPLE_AXIS, 3, 4)),
            sample(draw(1, 4) > 0, shape=(2 * SAMPLE_AXIS, 4)),
        ],
    ),
    Op(
        name="concat",
        rule=_concat_rule,
        compute=lambda *parts, axis: torch.cat(parts, axis),
        mixes=[given_axis],
        samples=lambda draw: [
            sample(draw(N, 4), draw(N, 2), draw(N, 1), axis=1),
            sample(draw(N, 4), draw(2, 4), axis=0),
        ],
    ),
    Op(
        name="length",
        rule=_length_rule,
        compute=lambda *, of: torch.full((), of, dtype=torch.int64),
        mixes=[every_axis],
        samples=lambda draw: [sample(of=SAMPLE_AXIS), sample(of=(3 * SAMPLE_AXIS - 2) // 4)],
    ),
    Op(
        name="arange",
        rule=_arange_rule,
        compute=lambda *, length: torch.arange(length),
        mixes=[every_axis],
        samples=lambda draw: [sample(length=least(SAMPLE_AXIS, 5) + 1), sample(length=4)],
    ),
    Op(
        name="assertion",
        rule=_assertion_rule,
        compute=_assertion,
        mixes=[every_axis],
        samples=lambda draw: [sample(holds=SAMPLE_AXIS - 1, message="one row is too few")],
        effect="checks",
    ),
)
