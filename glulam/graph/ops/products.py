"""Matrix products: of two tensors, and of an input with a weight, in floats or in codes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from glulam.dtypes import FLOATS, dtype_name, wide_product
from glulam.graph.ops.quantized import check_scale
from glulam.graph.ops.record import (
    Draw,
    N,
    Op,
    Sample,
    define,
    every_axis,
    expect,
    last_axis,
    last_two_axes,
    sample,
)
from glulam.graph.shapes import Spec, broadcast_shapes, may_equal, names_in
from glulam.quantization.formats import INT8_PER_ROW, Format
from glulam.quantization.packed import NVFP4, Packed
from glulam.quantization.rounding import rounded
from glulam.quantization.woven import Woven

SAMPLED = Packed(columns=32, zero_points=True, ordered=True), NVFP4
"""4-bit formats that between them have every part."""


def _linear_rule(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    x_scale: Spec | None,
    weight_scale: Spec | None,
    *others: Spec,
    x_format: Format | None,
    weight_format: Format | None,
    dtype: torch.dtype,
    wide: bool = False,
) -> Spec:
    """`dtype` is that of the float operands, and of the result unless that is `wide`.

    `others` are the parts of the weight's format after its codes and its scale, in their order.
    """
    packed = isinstance(weight_format, Packed | Woven)
    fits = len(weight.shape) == 2 and bool(x.shape)
    fits = fits and (packed or may_equal(x.shape[-1], weight.shape[1]))
    expect(fits, "linear needs [..., in] and [out, in]", x, weight)
    expect(bias in (None, (dtype, weight.shape[:1])), "the bias must match the outputs", bias)
    expect(
        bool(weight_format) or not x_format, "a quantized input needs a quantized weight", weight
    )
    operands = [(x, x_scale, x_format)]
    if isinstance(weight_format, Packed | Woven):
        expect(not x_format, f"a weight in {weight_format} needs an input of floats", x)
        expect(isinstance(x.shape[-1], int), "a 4-bit weight needs an input of a fixed width", x)
        check: Any = _check_parts if isinstance(weight_format, Packed) else _check_woven
        check(x, weight_format, [weight, weight_scale, *others])
    else:
        expect(not others, "only a 4-bit weight has more parts than codes and a scale", *others)
        operands.append((weight, weight_scale, weight_format))
    for operand, scale, format in operands:
        wanted = format.dtype if format else dtype
        expect(operand.dtype == wanted, f"expected {dtype_name(wanted)}", operand)
        check_scale(operand, scale, format)
    expect(not (wide and bias), "a wide linear takes no bias", bias)
    return Spec(torch.float32 if wide else dtype, (*x.shape[:-1], weight.shape[0]))


def _check_parts(x: Spec, format: Packed, given: list[Any]) -> None:
    """A rank that has some columns of an ordered weight has the groups of all of them."""
    parts, need = format.parts, f"a weight in {format} has {', '.join(format.parts)}"
    fixed = all(part and len(part.shape) == 2 and not names_in(*part.shape) for part in given)
    expect(fixed and len(given) == len(parts), f"{need}, each a matrix", *given)
    for (name, part), spec in zip(parts.items(), given, strict=True):
        shape = given[1].shape if part.undivided else part.shape((given[0].shape[0], x.shape[-1]))
        rows = given[0].shape[0] if part.rows else 1
        wanted = Spec(part.dtype, (rows, max(shape[1], 1)))
        expect(spec == wanted, f"for the input {x}, the {name} of {format} must be {wanted}", spec)


def _check_woven(x: Spec, format: Woven, given: list[Any]) -> None:
    rows = given[0].shape[0]
    codes, groups = format.shapes(rows, int(x.shape[-1]))
    scale = given[1] and Spec(torch.float32, (rows, 1))
    wanted = [Spec(format.dtype, codes), scale, Spec(format.scale_dtype, groups)]
    fits = given == wanted and (format.is_fp4 or format.scale_dtype == x.dtype)
    expect(fits, f"for the input {x}, a weight in {format} must be {wanted}", *given)


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    *others: torch.Tensor,
    x_format: Format | None,
    weight_format: Format | None,
    dtype: torch.dtype,
    wide: bool = False,
) -> torch.Tensor:
    if weight_format is None:
        return wide_product(x, weight) if wide else torch.nn.functional.linear(x, weight, bias)
    x = x_format.decode(x, x_scale) if x_format else x.float()
    with torch.autocast(x.device.type, enabled=False):
        values = weight_format.decode(weight, weight_scale, *others)
        has_spare = 0 < values.shape[1] - x.shape[-1] < weight_format.column_multiple
        y = x @ (values[:, : x.shape[-1]] if has_spare else values).T
    return (y if bias is None else y + bias).to(torch.float32 if wide else dtype)


def _linear_samples(draw: Draw) -> Iterator[Sample]:
    x, weight, format = draw(N, 3, 32), draw(16, 32), INT8_PER_ROW
    floats = {"x_format": None, "weight_format": None, "dtype": x.dtype}
    yield sample(x, weight, draw(16), None, None, **floats)
    yield sample(x, draw(N, 32), None, None, None, **floats)
    # `wide` promises float32's range, not its precision: these sums are exact in 8 bits.
    large, signs = 2.0**14 * x.sign(), weight.sign()
    yield sample(large, signs, None, None, None, **floats, wide=True)
    x_scale, scale = format.scale_for(x), format.scale_for(weight)
    codes, weight_only = format.encode(weight, scale), floats | {"weight_format": format}
    yield sample(x, codes, None, None, scale, **weight_only)
    ones = torch.ones_like(scale)
    yield sample(large, signs.to(codes.dtype), None, None, ones, **weight_only, wide=True)
    both = weight_only | {"x_format": format}
    yield sample(format.encode(x, x_scale), codes, draw(16), x_scale, scale, **both)
    for packed in SAMPLED:
        codes, scale, *others = rounded(draw(16, 75), packed).values()
        attrs = floats | {"weight_format": packed}
        yield sample(draw(N, 75), codes, draw(16), None, scale, *others, **attrs)


def _matmul_rule(a: Spec, b: Spec) -> Spec:
    fits = min(len(a.shape), len(b.shape)) >= 2 and may_equal(a.shape[-1], b.shape[-2])
    expect(fits, "matmul needs [..., m, k] and [..., k, n]", a, b)
    expect(a.dtype == b.dtype and a.dtype in FLOATS, "matmul needs one float dtype", a, b)
    return Spec(a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


define(
    Op(
        name="linear",
        rule=_linear_rule,
        compute=_linear,
        mixes=[last_axis, every_axis, every_axis, last_axis, every_axis],
        samples=_linear_samples,
    ),
    Op(
        name="matmul",
        rule=_matmul_rule,
        compute=lambda a, b: torch.matmul(a, b),
        mixes=[last_axis, last_two_axes],
        samples=lambda draw: [
            sample(draw(N, 8), draw(8, 4)),
            sample(draw(2, 1, 4, N), draw(3, N, 8)),
        ],
    ),
)
