"""Activations that end in an 8-bit format, and the way back from one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.ops import operators
from glulam.ops.inputs import Input, Scale, as_scale, as_source, result_dtype, static_scale
from glulam.ops.recipe import encode_options
from glulam.quantization.formats import Quantized


def activate_and_quantize(
    x: Input,
    activation: str,
    format: str,
    *,
    scale: Scale | None = None,
    input_scales: Sequence[Scale] = (),
    **params: Any,
) -> Quantized[torch.Tensor]:
    """Any activation, taken from float32 straight to `format`, in one launch and with no gradient.

    `format` is "fp8" (one scale), "fp8_rowwise" or "int8" (per token), "fp8_block" (1 x 128) or
    "mxfp8". "fp8" takes a static `scale`, or else finds one in a pass of its own. `x` is first
    multiplied by each of `input_scales`, with broadcasting, and can then be an int32 GEMM result.
    """
    data, scales, block = as_source(x, input_scales)
    static = static_scale(scale, format, data.device)
    options = encode_options(params)
    return operators.quantize(data, static, scales, block, activation, options, format)


def swiglu_oai_mxfp8_quant(
    gate_up: Input,
    alpha: float,
    beta: float,
    limit: float | None,
    *,
    layout: str | None = None,
    glu_interleave_size: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`swiglu_oai_split` of [..., 2F] as MXFP8: codes [..., F] and uint8 scales [..., F / 32]."""
    result = activate_and_quantize(
        gate_up,
        "clamped_swiglu",
        "mxfp8",
        alpha=alpha,
        glu_linear_offset=beta,
        limit=limit,
        layout=layout,
        glu_interleave_size=glu_interleave_size,
    )
    return result.codes, result.scale


def symmetric_quantization_per_token(x: Input) -> tuple[torch.Tensor, torch.Tensor]:
    """int8 codes, and float32 scales [..., 1] that are each row's largest magnitude over 127."""
    result = activate_and_quantize(x, "identity", "int8")
    return result.codes, result.scale


def dequant_dynamic(
    x: torch.Tensor, scale_1: Scale, scale_2: Scale, out_dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """x * scale_2 * scale_1 in float32, with broadcasting. `x` is usually an int32 GEMM result."""
    scales = [as_scale(scale, x.device) for scale in (scale_2, scale_1)]
    shapes = [x.shape, *(scale.shape for scale in scales)]
    try:
        x = x.expand(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise ArgumentError(
            f"{list(shapes[0])} does not broadcast with scales {list(shapes[2])} and "
            f"{list(shapes[1])}; a scale for each token has the shape [..., 1]"
        ) from None
    return operators.activate(x, None, scales, 1, "identity", "", result_dtype(x, out_dtype))
