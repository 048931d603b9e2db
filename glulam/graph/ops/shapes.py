"""Ops that rearrange a tensor, and the one that turns a dynamic length into data."""

from __future__ import annotations

import math
from typing import Any

import torch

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
from glulam.graph.shapes import Dim, Length, Spec, may_equal, resized, spec_of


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
        expect(fits, f"a view as {[n or 0 for n in shape]} needs a tensor that fills it", x)
    lengths = (x.shape[a] if n is None else rest if n == -1 else n for a, n in enumerate(shape))
    return Spec(x.dtype, tuple(lengths))


def _permute_rule(x: Spec, *, axes: tuple[int, ...]) -> Spec:
    expect(sorted(axes) == list(range(len(x.shape))), f"{list(axes)} must order all axes", x)
    return Spec(x.dtype, tuple(x.shape[axis] for axis in axes))


def _slice_rule(x: Spec, *, axis: int, start: int, length: int) -> Spec:
    shape, whole = resized(x.shape, axis, length), x.shape[axis]
    fits = not isinstance(whole, Dim) and 0 <= start <= start + length <= whole
    expect(fits, f"a slice needs a fixed axis {axis} of at least {start + length}", x)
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


define(
    Op(
        name="view",
        rule=_view_rule,
        compute=lambda x, *, shape: x.reshape(_view_rule(spec_of(x), shape=shape).shape),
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
        compute=lambda x, *, axis, start, length: x.narrow(axis, start, length),
        mixes=[given_axis],
        samples=lambda draw: [sample(draw(N, 6, 4), axis=1, start=2, length=3)],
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
)
