"""Quantizing and dequantizing."""

from __future__ import annotations

from typing import Any

import torch

from glulam.dtypes import FP8, DTypeLike, as_dtype, as_float_dtype, as_tensor, dtype_name
from glulam.errors import ArgumentError
from glulam.functional.elementwise import Operand, as_value, cast, clip, mul, round
from glulam.functional.shapes import transpose, view
from glulam.functional.tensor import Tensor, Value, apply, axis_of
from glulam.quantization.formats import INT8_PER_ROW, Format, Quantized


def quantize_to(x: Value, format: Format, scale: Value | None = None) -> Quantized[Any]:
    """`x` in `format`, with the given scale or else with scales from its own maxima."""
    if scale is None:
        scale = apply("scale", x, format=format)
    return Quantized(apply("quantize", x, scale, format=format), scale, format)


def quantize(input: Value, scale_factor: Any, dtype: DTypeLike, axis: int = -1) -> Any:
    """The "fp8" or "int8" codes of `input / scale_factor`, rounded to nearest even and saturated.

    `scale_factor` is one number, or one for each entry of `axis`.
    """
    return _along_axis("quantize", input, scale_factor, as_dtype(dtype), axis)


def dequantize(
    input: Value, scale_factor: Any, axis: int = -1, output_type: DTypeLike = "float16"
) -> Any:
    """`input * scale_factor` for FP8 or INT8 codes, as `output_type`."""
    dtype = as_float_dtype(output_type)
    return _along_axis("dequantize", input, scale_factor, input.dtype, axis, dtype=dtype)


def quantize_tensor(x: Value, scale: Operand) -> Any:
    """The int8 nearest to `x` times `scale`, from -128 to 127. `quantize` divides instead."""
    scaled = mul(cast(x, torch.float32), as_value(scale, torch.float32))
    return cast(clip(round(scaled), -128, 127), torch.int8)


def quantize_per_token(x: Value) -> tuple[Any, Any]:
    """int8 codes, and float32 scales of [..., 1]: each token's largest magnitude over 127."""
    tokens = quantize_to(x, INT8_PER_ROW)
    return tokens.codes, tokens.scale


def _along_axis(op: str, x: Value, scale: Any, codes: torch.dtype, axis: int, **attrs: Any) -> Any:
    if codes not in (FP8, torch.int8):
        raise ArgumentError(f"{op} works with fp8 or int8 codes, not {dtype_name(codes)}")
    if not isinstance(scale, Tensor | torch.Tensor):
        scale = as_tensor(scale)
    on_host = isinstance(scale, torch.Tensor) and scale.is_cpu  # a GPU's would have to be awaited
    if on_host and not torch.compiler.is_compiling():
        _check_scale(op, scale)
    if isinstance(scale, torch.Tensor) and isinstance(x, torch.Tensor):
        scale = scale.to(x.device)
    scale = view(cast(scale, torch.float32), [-1])
    if scale.shape == (1,):
        return apply(op, x, scale, format=Format(codes), **attrs)
    axis = axis_of(x, axis)
    if scale.shape != (x.shape[axis],):
        raise ArgumentError(
            f"{op} of {list(x.shape)} along axis {axis} needs 1 or {x.shape[axis]} scales, "
            f"not {scale.shape[0]}"
        )
    if axis == len(x.shape) - 1:
        return apply(op, x, scale, format=Format(codes, columns=1), **attrs)
    if len(x.shape) == 2:
        return apply(op, x, view(scale, [-1, 1]), format=Format(codes, rows=1), **attrs)
    moved = apply(op, transpose(x, axis, -1), scale, format=Format(codes, columns=1), **attrs)
    return transpose(moved, axis, -1)


def _check_scale(op: str, scale: torch.Tensor) -> None:
    wrong = ~(scale.isfinite() & (scale > 0))
    if wrong.any():
        raise ArgumentError(f"{op} needs finite, positive scales, not {scale[wrong][0].item()}")
