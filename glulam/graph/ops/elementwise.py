"""Ops on each element: a formula, what no formula can hold, a cast, and the parts of a gate."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from glulam.dtypes import FLOATS, dtype_name, in_dtype, working_dtype
from glulam.formula.gates import GATE_SECOND, GateLayout
from glulam.formula.tracing import Formula, trace
from glulam.graph.ops.record import Draw, N, Op, Sample, define, expect, last_axis, no_axis, sample
from glulam.graph.shapes import Dim, Spec, broadcast_shapes


def _pointwise_rule(*operands: Spec, formula: Formula, dtype: torch.dtype) -> Spec:
    expect(len(operands) == formula.arity, f"expected {formula.arity} operands", *operands)
    numbers = all(x.dtype in (*FLOATS, torch.bool) for x in operands)
    expect(numbers, "arithmetic needs floats", *operands)
    return Spec(dtype, broadcast_shapes(*(x.shape for x in operands)))


def _pointwise(
    *operands: torch.Tensor, formula: Callable[..., torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    working = working_dtype(dtype)
    return in_dtype(formula(*[in_dtype(x, working) for x in operands]), dtype)


class Kind(NamedTuple):
    """One function of the elementwise op. Its operands, but for `where`'s first, share a dtype."""

    compute: Callable[..., torch.Tensor]
    operands: int
    dtypes: tuple[torch.dtype, ...]


_WHOLE = (torch.int8, torch.uint8, torch.int32, torch.int64)
_NUMBERS, _BOOL = (*FLOATS, *_WHOLE), (torch.bool,)
OF_FLOATS = (
    *("sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
    *("ceil", "floor", "round", "isinf", "isnan"),
)
"""The kinds that take one operand of floats. torch and TensorRT have the same names for them."""
_TESTS = ("eq", "gt", "lt", "isinf", "isnan")

KINDS = {
    **{name: Kind(getattr(torch, name), 2, _WHOLE) for name in ("add", "sub", "mul")},
    **{name: Kind(getattr(torch, name), 2, _NUMBERS) for name in ("eq", "gt", "lt", "pow")},
    **{name: Kind(getattr(torch, name), 2, _NUMBERS) for name in ("maximum", "minimum")},
    **{name: Kind(getattr(torch, f"logical_{name}"), 2, _BOOL) for name in ("and", "or", "xor")},
    **{name: Kind(getattr(torch, name), 1, FLOATS) for name in OF_FLOATS},
    "div": Kind(partial(torch.div, rounding_mode="trunc"), 2, _WHOLE),
    "floordiv": Kind(partial(torch.div, rounding_mode="floor"), 2, _NUMBERS),
    "mod": Kind(torch.remainder, 2, _NUMBERS),
    "not": Kind(torch.logical_not, 1, _BOOL),
    "where": Kind(torch.where, 3, (*_NUMBERS, *_BOOL)),
}


def _elementwise_rule(*operands: Spec, kind: str) -> Spec:
    expect(len(operands) == KINDS[kind].operands, f"{kind} takes other operands", *operands)
    dtypes, names = [x.dtype for x in operands], ", ".join(map(dtype_name, KINDS[kind].dtypes))
    if kind == "where":
        expect(dtypes.pop(0) == torch.bool, "where needs a bool condition", operands[0])
    fits = len(set(dtypes)) == 1 and dtypes[0] in KINDS[kind].dtypes
    expect(fits, f"{kind} needs one of {names}", *operands)
    shape = broadcast_shapes(*(x.shape for x in operands))
    return Spec(torch.bool if kind in _TESTS else dtypes[0], shape)


def _elementwise_samples(draw: Draw) -> Iterator[Sample]:
    halves = (4 * draw(N, 8)).round() / 2  # with ties, and some that equal `row`
    row = torch.tensor([1, -2, 3, 2, -1, 1, 4, -3])
    for kind, (_, count, dtypes) in KINDS.items():
        for dtype in (d for d in (halves.dtype, torch.int32, torch.int64, *_BOOL) if d in dtypes):
            x, y = halves.to(dtype), (row.abs() if kind == "pow" else row).to(dtype)
            x = x.tanh() / 2 if kind in ("asin", "acos", "atanh") else x
            yield sample(*([x], [x, y], [halves > 0, x, y])[count - 1], kind=kind)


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
            for y in (draw(N, 3, 8), draw(N, 1, 1), draw(8), draw().float(), draw(N, 1, 8) > 0)
        ],
    ),
    Op(
        name="elementwise",
        rule=_elementwise_rule,
        compute=lambda *operands, kind: KINDS[kind].compute(*operands),
        mixes=[no_axis],
        samples=_elementwise_samples,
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
