"""Ops on each element: a formula, a cast, and the two parts of a gate that a formula takes."""

from __future__ import annotations

from collections.abc import Callable

import torch

from glulam.dtypes import FLOATS, working_dtype
from glulam.formula.gates import GATE_SECOND, GateLayout
from glulam.formula.tracing import Formula, trace
from glulam.graph.ops.record import N, Op, define, expect, last_axis, no_axis, sample
from glulam.graph.shapes import Dim, Spec, broadcast_shapes


def _pointwise_rule(*operands: Spec, formula: Formula, dtype: torch.dtype) -> Spec:
    expect(len(operands) == formula.arity, f"expected {formula.arity} operands", *operands)
    expect(all(x.dtype in FLOATS for x in operands), "arithmetic needs floats", *operands)
    return Spec(dtype, broadcast_shapes(*(x.shape for x in operands)))


def _pointwise(
    *operands: torch.Tensor, formula: Callable[..., torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    return formula(*(x.to(working_dtype(dtype)) for x in operands)).to(dtype)


def _part_rule(x: Spec, *, layout: GateLayout, gate: bool) -> Spec:
    fixed = bool(x.shape) and not isinstance(x.shape[-1], Dim)
    expect(fixed, "a gate needs a fixed last axis", x)
    return Spec(x.dtype, (*x.shape[:-1], layout.channels(x.shape[-1])))


def _cast_rule(x: Spec, *, dtype: torch.dtype) -> Spec:
    return Spec(dtype, x.shape)


define(
    Op(
        name="pointwise",
        rule=_pointwise_rule,
        compute=_pointwise,
        mixes=[no_axis],
        samples=lambda draw: [
            sample(x, y, formula=trace(lambda a, b: a.tanh() * b - 1, 2), dtype=x.dtype)
            for x in [draw(N, 3, 8)]
            for y in (draw(N, 3, 8), draw(N, 1, 1), draw(8), draw().float())
        ],
    ),
    Op(
        name="part",
        rule=_part_rule,
        compute=lambda x, *, layout, gate: layout.part(x, gate),
        mixes=[last_axis],
        samples=lambda draw: [
            sample(draw(N, 16), layout=GATE_SECOND, gate=True),
            sample(draw(2, N, 16), layout=GateLayout(True, 4), gate=False),
        ],
    ),
    Op(
        name="cast",
        rule=_cast_rule,
        compute=lambda x, *, dtype: x.to(dtype),
        mixes=[no_axis],
        samples=lambda draw: [
            sample(draw(N, 8), dtype=torch.float16),
            sample(4 * draw(N, 8), dtype=torch.int32),
            sample((4 * draw(N)).long(), dtype=draw().dtype),
            sample(draw(N) > 0, dtype=draw().dtype),
        ],
    ),
)
