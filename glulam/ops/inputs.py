"""What callers pass for inputs and scales, checked and put in the form that the operators take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from glulam.dtypes import FLOATS, dtype_name
from glulam.errors import ArgumentError
from glulam.ops.compute import FORMATS, find_format
from glulam.ops.quantized_tensor import QuantizedTensor
from glulam.quantization.formats import Quantized

Input: TypeAlias = torch.Tensor | Quantized[torch.Tensor]
Scale: TypeAlias = torch.Tensor | float


class Source(NamedTuple):
    """An input that is `data` times each of `scales`, which hold for `block` columns at a time."""

    data: torch.Tensor
    scales: tuple[torch.Tensor, ...]
    block: int


def as_source(x: Input, scales: Sequence[Scale] = ()) -> Source:
    """Floats, codes that bring their own scale, or any numbers with `scales` to multiply them."""
    if not isinstance(x, Quantized | QuantizedTensor):
        if not isinstance(x, torch.Tensor):
            raise ArgumentError(f"expected a torch tensor, not {type(x).__name__}")
        return Source(x, tuple(_broadcast_scale(x, scale) for scale in scales), 1)
    codes, scale = x.codes, x.scale
    format = x.format if isinstance(x, Quantized) else find_format(x.format_name)
    if scales:
        raise ArgumentError("a quantized input has its own scale, and takes no input_scales")
    if format not in FORMATS.values():
        raise ArgumentError(f"{format} is a format for weights; dequantize the input first")
    wanted = (format.dtype, format.scale_dtype, format.scale_shape(codes.shape), codes.device)
    if (codes.dtype, scale.dtype, scale.shape, scale.device) != wanted:
        raise ArgumentError(
            f"{format} of {list(codes.shape)} needs scales {dtype_name(wanted[1])} "
            f"{list(wanted[2])} on {codes.device}, not {dtype_name(codes.dtype)} codes with "
            f"{dtype_name(scale.dtype)} {list(scale.shape)} on {scale.device}"
        )
    return Source(codes, (scale,), format.columns or 1)


def result_dtype(x: Input, dtype: torch.dtype | None = None) -> torch.dtype:
    """`dtype` if one is given, and else that of `x`. Bare codes have none, and give float32."""
    if dtype is None:
        return x.dtype if isinstance(x, torch.Tensor) else torch.float32
    if dtype not in FLOATS:
        raise ArgumentError(f"out_dtype must be torch.float32, float16 or bfloat16, not {dtype!r}")
    return dtype


def as_scale(scale: Scale, device: torch.device) -> torch.Tensor:
    """A number or a tensor of floats as a tensor on `device`."""
    if not isinstance(scale, torch.Tensor):
        return torch.full((), scale, dtype=torch.float32, device=device)
    if scale.dtype not in FLOATS or (scale.device != device and scale.numel() != 1):
        raise ArgumentError(
            f"a scale must be floats on {device}, not {dtype_name(scale.dtype)} on {scale.device}"
        )
    return scale.to(device)


def _broadcast_scale(x: torch.Tensor, scale: Scale) -> torch.Tensor:
    scale = as_scale(scale, x.device)
    fits = scale.dim() <= x.dim()
    for given, length in zip(scale.shape[::-1], x.shape[::-1], strict=False):
        fits = fits and (given == 1 or given == length)
    if not fits:
        raise ArgumentError(f"a scale of {list(scale.shape)} does not broadcast to {list(x.shape)}")
    return scale


def static_scale(
    scale: Scale | None, format: str | None, device: torch.device
) -> torch.Tensor | None:
    """A scale that the caller chose for a whole tensor, as float32 of shape (1,)."""
    if scale is None:
        return None
    if format is None or find_format(format).rows is not None:
        raise ArgumentError(f"only the format 'fp8' takes a static scale, not {format!r}")
    if not isinstance(scale, torch.Tensor) and not 0 < scale < torch.inf:
        raise ArgumentError(f"a static scale must be positive and finite, not {scale}")
    scale = as_scale(scale, device)
    if scale.numel() != 1:
        raise ArgumentError(f"a static scale is one number, not {list(scale.shape)}")
    return scale.detach().float().reshape(1)
