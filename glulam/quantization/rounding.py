"""Rounding a weight to the nearest codes. At four bits, each group's clipping is searched for."""

from __future__ import annotations

import torch

from glulam.dtypes import FP8
from glulam.quantization.formats import SMALLEST_MAXIMUM, Format
from glulam.quantization.packed import MIDDLE, Packed, in_groups, pack

_CHUNK = 1 << 18
"""The values that are searched at once on a CPU, which then fit its cache."""

_E2M1_MOST, _E4M3_MOST = 6.0, 448.0
_EXPONENT = 0x7F800000
"""A float32's exponent bits. Masking a number with them rounds it down to a power of two."""

_STEPS = {
    torch.float32: (14, 14.5, 15, 15.5, 16, 16.5, 17, 17.5, 18, 19, 20),
    FP8: (12, 8, 9, 10, 11, 13, 14),
    torch.uint8: (12, 6, 24),
}
"""By the dtype of the scales: the scales that are tried are a group's range over these numbers."""


def rounded(weight: torch.Tensor, format: Format) -> dict[str, torch.Tensor]:
    """The parts of `format` that hold the matrix `weight`."""
    if not isinstance(format, Packed):
        scale = format.scale_for(weight)
        return {"codes": format.encode(weight, scale), "scale": scale}
    weight, (rows, columns) = weight.detach(), weight.shape
    parts, unit = {}, weight.new_ones((), dtype=torch.float32)
    if "global_scale" in format.parts:
        largest = torch.stack(weight.aminmax()).abs().max().float().clamp(min=SMALLEST_MAXIMUM)
        unit = largest / (_E2M1_MOST * _E4M3_MOST)
        parts["global_scale"] = (1 / unit if format.global_divides else unit).repeat(rows, 1)
    if format.ordered:
        places = torch.arange(columns, dtype=torch.int32, device=weight.device)
        parts["group_index"] = places[None] // (format.columns or columns)
    step = max(1, _CHUNK * (1 if weight.is_cpu else 64) // columns)
    pieces = zip(*(_search(piece, format, unit) for piece in weight.split(step)), strict=True)
    parts |= zip(("codes", "scale", "zero_points"), map(torch.cat, pieces), strict=True)
    return {name: parts[name] for name in format.parts}


def _search(weight: torch.Tensor, format: Packed, unit: torch.Tensor) -> list[torch.Tensor]:
    """The codes, the scales in `unit`s and the zero points of some rows."""
    groups = in_groups(weight.float() / unit, format.columns)
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True).clamp(min=0)
    if format.zero_points:
        span = (high - low).clamp(min=SMALLEST_MAXIMUM)
        zero = (-15 * low / span).round()
    else:
        span, zero = 2 * torch.maximum(high, -low), torch.full_like(low, MIDDLE)
    scales = [_storable(span / n, format, weight.dtype) for n in _STEPS[format.scale_dtype]]

    def error(scale: torch.Tensor) -> torch.Tensor:
        """Each group's 3-norm of errors. The 2-norm clips more outliers, and costs perplexity."""
        exact = groups / scale
        errors = _nearest(exact, zero, format).sub_(exact).abs_()
        return errors.pow_(3).sum(-1, True).pow_(1 / 3) * scale

    best = torch.cat([error(scale) for scale in scales], -1).argmin(-1, True)
    scale = torch.cat(scales, -1).gather(-1, best)
    values = _nearest(groups / scale, zero, format)
    if format.is_integer:
        codes = values + zero
    else:
        size = values.abs()
        codes = torch.where(size <= 2, 2 * size, (size + 2).clamp(max=7)) + 8 * (values < 0)
    codes = pack(codes.flatten(1)[:, : weight.shape[1]].to(torch.uint8), format.zero_code)
    scale = scale.view(torch.int32) >> 23 if format.exponent_scale else scale
    return [codes, scale[..., 0].to(format.scale_dtype), zero[..., 0].to(torch.uint8)]


def _storable(scale: torch.Tensor, format: Packed, dtype: torch.dtype) -> torch.Tensor:
    """The nearest positive scale that the format has. INT4's are also numbers of `dtype`.

    That lets a backend multiply by them in the layer's own precision, with no further rounding.
    """
    if format.exponent_scale:
        bits = (scale.clamp(SMALLEST_MAXIMUM, 2.0**127).view(torch.int32) + (1 << 22)) & _EXPONENT
        return bits.view(torch.float32)
    limits = torch.finfo(FP8 if format.scale_dtype == FP8 else dtype)
    least = max(limits.smallest_normal * limits.eps, SMALLEST_MAXIMUM)
    most = min(limits.max, torch.finfo(torch.float32).max)
    return scale.clamp(least, most).to(FP8 if format.scale_dtype == FP8 else dtype).float()


def _nearest(x: torch.Tensor, zero: torch.Tensor, format: Packed) -> torch.Tensor:
    """The nearest of the values that codes stand for. A tie goes to the even one."""
    if format.is_integer:
        return x.round().clamp_(-zero, 15 - zero)
    size = x.abs().clamp_(max=_E2M1_MOST)
    gap = (size.clamp(min=1).view(torch.int32) & _EXPONENT).view(torch.float32).mul_(0.5)
    return size.div_(gap).round_().mul_(gap).copysign_(x)
