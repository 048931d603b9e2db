"""Every op of the graph, as a rule from its operands to the dtype and shape of its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from glulam.dtypes import FLOATS, dtype_name
from glulam.errors import ArgumentError
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula
from glulam.quantization.formats import Format

DYNAMIC = -1


class Spec(NamedTuple):
    """What is known of a value before it is computed. `DYNAMIC` marks an axis of any length."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


def _expect(holds: bool, need: str, *operands: Spec | None) -> None:
    if not holds:
        raise ArgumentError(f"{need}, not {' and '.join(str(x) for x in operands if x)}")


def _agree(a: int, b: int) -> bool:
    return a == b or DYNAMIC in (a, b)


def _resized(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    if not 0 <= axis < len(shape):
        raise ArgumentError(f"a tensor of shape {list(shape)} has no axis {axis}")
    return (*shape[:axis], length, *shape[axis + 1 :])


def _broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = []
    for lengths in zip_longest(*map(reversed, shapes), fillvalue=1):
        fixed = set(lengths) - {1, DYNAMIC}
        if len(fixed) > 1:
            raise ArgumentError(f"the shapes {[list(s) for s in shapes]} do not broadcast")
        result.append(fixed.pop() if fixed else min(lengths))
    return tuple(reversed(result))


def _pointwise(*operands: Spec, formula: Formula, dtype: torch.dtype) -> Spec:
    _expect(len(operands) == formula.arity, f"expected {formula.arity} operands", *operands)
    _expect(all(x.dtype in FLOATS for x in operands), "arithmetic needs floats", *operands)
    return Spec(dtype, _broadcast(*(x.shape for x in operands)))


def _part(x: Spec, *, layout: GateLayout, gate: bool) -> Spec:
    _expect(bool(x.shape) and x.shape[-1] != DYNAMIC, "a gate needs a fixed last axis", x)
    return Spec(x.dtype, (*x.shape[:-1], layout.channels(x.shape[-1])))


def _scale(x: Spec, *, format: Format) -> Spec:
    _expect(x.dtype in FLOATS and x.shape[-1] != DYNAMIC, "expected floats of a fixed width", x)
    return Spec(format.scale_dtype, format.scale_shape(x.shape))


def _check_scale(x: Spec, scale: Spec | None, format: Format | None) -> None:
    wanted = format and Spec(format.scale_dtype, format.scale_shape(x.shape))
    if scale != wanted:
        raise ArgumentError(f"the scale of {x} in {format} must be {wanted}, not {scale}")


def _quantize(x: Spec, scale: Spec, *, format: Format) -> Spec:
    _expect(x.dtype in FLOATS, "quantize needs floats", x)
    _check_scale(x, scale, format)
    return Spec(format.dtype, x.shape)


def _dequantize(codes: Spec, scale: Spec, *, format: Format, dtype: torch.dtype) -> Spec:
    _expect(codes.dtype == format.dtype, f"expected {format} codes", codes)
    _check_scale(codes, scale, format)
    return Spec(dtype, codes.shape)


def _linear(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    x_scale: Spec | None,
    weight_scale: Spec | None,
    *,
    x_format: Format | None,
    weight_format: Format | None,
    dtype: torch.dtype,
) -> Spec:
    fits = len(weight.shape) == 2 and x.shape[-1:] == weight.shape[1:]
    _expect(fits, "linear needs [..., in] and [out, in]", x, weight)
    _expect(bias in (None, (dtype, weight.shape[:1])), "the bias must match the outputs", bias)
    for operand, scale, format in ((x, x_scale, x_format), (weight, weight_scale, weight_format)):
        wanted = format.dtype if format else dtype
        _expect(operand.dtype == wanted, f"expected {dtype_name(wanted)}", operand)
        _check_scale(operand, scale, format)
    return Spec(dtype, (*x.shape[:-1], weight.shape[0]))


def _matmul(a: Spec, b: Spec) -> Spec:
    fits = min(len(a.shape), len(b.shape)) >= 2 and _agree(a.shape[-1], b.shape[-2])
    _expect(fits, "matmul needs [..., m, k] and [..., k, n]", a, b)
    _expect(a.dtype == b.dtype and a.dtype in FLOATS, "matmul needs one float dtype", a, b)
    return Spec(a.dtype, (*_broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


def _view(x: Spec, *, shape: tuple[int, ...]) -> Spec:
    """0 in `shape` keeps the length of that axis, and -1 takes what is left."""
    kept = [axis for axis, length in enumerate(shape) if length == 0]
    need = f"a view as {list(shape)} needs a tensor that fills it"
    _expect(shape.count(-1) <= 1 and min(shape, default=0) >= -1, need, x)
    _expect(max(kept, default=-1) < len(x.shape), need, x)
    others = [length for axis, length in enumerate(x.shape) if axis not in kept]
    rest = DYNAMIC
    if DYNAMIC not in others:
        rest, spare = divmod(math.prod(others), math.prod(n for n in shape if n > 0))
        _expect(not spare and (-1 in shape or rest == 1), need, x)
    lengths = (x.shape[axis] if n == 0 else rest if n == -1 else n for axis, n in enumerate(shape))
    return Spec(x.dtype, tuple(lengths))


def _permute(x: Spec, *, axes: tuple[int, ...]) -> Spec:
    _expect(sorted(axes) == list(range(len(x.shape))), f"{list(axes)} must order all axes", x)
    return Spec(x.dtype, tuple(x.shape[axis] for axis in axes))


def _slice(x: Spec, *, axis: int, start: int, length: int) -> Spec:
    shape = _resized(x.shape, axis, length)
    fits = 0 <= start <= start + length <= x.shape[axis]
    _expect(fits, f"a slice needs a fixed axis {axis} of at least {start + length}", x)
    return Spec(x.dtype, shape)


def _concat(*parts: Spec, axis: int) -> Spec:
    rests = [_resized(x.shape, axis, 0) for x in parts]
    alike = len({(x.dtype, len(x.shape)) for x in parts}) == 1
    fits = alike and all(all(map(_agree, rest, map(max, *rests, rest))) for rest in rests)
    _expect(fits, f"concat needs tensors that differ only on axis {axis}", *parts)
    lengths = [x.shape[axis] for x in parts]
    total = DYNAMIC if DYNAMIC in lengths else sum(lengths)
    return Spec(parts[0].dtype, _resized(tuple(map(max, *rests, rests[0])), axis, total))


def _allgather(x: Spec, *, group: tuple[int, ...], axis: int) -> Spec:
    _resized(x.shape, axis, 0)
    return Spec(x.dtype, _resized(x.shape, axis, max(DYNAMIC, x.shape[axis] * len(group))))


RULES: dict[str, Callable[..., Spec]] = {
    "pointwise": _pointwise,
    "part": _part,
    "scale": _scale,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "linear": _linear,
    "matmul": _matmul,
    "cast": lambda x, *, dtype: Spec(dtype, x.shape),
    "view": _view,
    "permute": _permute,
    "slice": _slice,
    "concat": _concat,
    "allreduce": lambda x, *, group: x,
    "allgather": _allgather,
}
"""The ops with operands. The three without are "input", "constant" and "foreign"."""


def spec_of(value: Any) -> Spec:
    """The dtype and shape of a torch tensor, a graph tensor or a node."""
    return Spec(value.dtype, tuple(value.shape))
