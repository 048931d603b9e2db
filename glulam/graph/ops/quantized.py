"""Ops between floats and a format's codes and scales."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from glulam.dtypes import FLOATS
from glulam.errors import ArgumentError
from glulam.graph.ops.record import (
    Draw,
    N,
    Op,
    Sample,
    define,
    every_axis,
    expect,
    last_axis,
    sample,
)
from glulam.graph.shapes import Dim, Spec
from glulam.quantization.formats import FP8_PER_ROW, FP8_PER_TENSOR, INT8_PER_ROW, Format
from glulam.quantization.packed import Packed
from glulam.quantization.woven import Woven


def check_scale(x: Spec, scale: Spec | None, format: Format | None) -> None:
    expect(not isinstance(format, Packed | Woven), f"{format} is only for a linear's weight", x)
    wanted = format and Spec(format.scale_dtype, format.scale_shape(x.shape))
    if scale != wanted:
        raise ArgumentError(f"the scale of {x} in {format} must be {wanted}, not {scale}")


def _scale_rule(x: Spec, *, format: Format) -> Spec:
    fits = x.dtype in FLOATS and not isinstance(x.shape[-1], Dim)
    expect(fits, "expected floats of a fixed width", x)
    expect(not isinstance(format, Packed | Woven), f"{format} is only for a linear's weight", x)
    return Spec(format.scale_dtype, format.scale_shape(x.shape))


def _quantize_rule(x: Spec, scale: Spec, *, format: Format) -> Spec:
    expect(x.dtype in FLOATS, "quantize needs floats", x)
    check_scale(x, scale, format)
    return Spec(format.dtype, x.shape)


def _dequantize_rule(codes: Spec, scale: Spec, *, format: Format, dtype: torch.dtype) -> Spec:
    expect(codes.dtype == format.dtype, f"expected {format} codes", codes)
    check_scale(codes, scale, format)
    return Spec(dtype, codes.shape)


def _sharing_a_scale(x: Spec, *, format: Format, **attrs: Any) -> Iterable[int]:
    return last_axis(x) if format.rows == 1 else every_axis(x)


def _under_a_scale(x: Spec, *, format: Format, **attrs: Any) -> Iterable[int]:
    """With a given scale, rows matter only where a block of them has its own."""
    return last_axis(x) if format.rows in (1, None) else every_axis(x)


def _scaled(draw: Draw) -> Iterator[Sample]:
    """Scales are powers of two, so that no rounding of a quotient can change a code."""
    for format in (FP8_PER_TENSOR, FP8_PER_ROW, INT8_PER_ROW):
        x = draw(N, 32)
        yield sample(x, format.scale_for(x).log2().round().exp2(), format=format)


define(
    Op(
        name="scale",
        rule=_scale_rule,
        compute=lambda x, *, format: format.scale_for(x),
        mixes=[_sharing_a_scale],
        samples=lambda draw: [sample(draw(N, 32), format=f) for f in (FP8_PER_ROW, INT8_PER_ROW)],
    ),
    Op(
        name="quantize",
        rule=_quantize_rule,
        compute=lambda x, scale, *, format: format.encode(x, scale),
        mixes=[_under_a_scale],
        samples=_scaled,
    ),
    Op(
        name="dequantize",
        rule=_dequantize_rule,
        compute=lambda codes, scale, *, format, dtype: format.decode(codes, scale).to(dtype),
        mixes=[_under_a_scale],
        samples=lambda draw: [
            sample(attrs["format"].encode(x, scale), scale, **attrs, dtype=draw().dtype)
            for (x, scale), attrs in _scaled(draw)
        ],
    ),
)
