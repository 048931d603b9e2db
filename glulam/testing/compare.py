"""Judging a result against its reference, with limits that follow from dtype and scheme."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from glulam.dtypes import FP8, DTypeLike, as_float_dtype, as_tensor
from glulam.quantization.schemes import Scheme, SchemeLike, as_scheme


class Error(NamedTuple):
    """An error, or a limit on one.

    `rms` is relative to the reference's RMS, and `maximum` to its largest magnitude.
    """

    rms: float
    maximum: float

    def within(self, limit: Error) -> bool:
        return self.rms <= limit.rms and self.maximum <= limit.maximum


ROUNDING = {
    torch.float64: Error(1e-12, 1e-11),
    torch.float32: Error(1e-5, 3e-5),
    torch.float16: Error(1.5e-3, 4e-3),
    torch.bfloat16: Error(1e-2, 3e-2),
}
"""One to three times what a gated MLP loses when each of its steps is rounded."""

SAME_SCHEME = Error(0.05, 0.1)
"""Between two quantized results, in which a value rounded another way may take the next code."""

_QUANTIZING = {FP8: Error(0.12, 0.2), torch.int8: Error(0.06, 0.12)}
_WEIGHTS_ONLY = Error(0.025, 0.06)
_FOUR_BITS = Error(0.3, 0.5)


def limit_for(dtype: torch.dtype, scheme: Scheme | None) -> Error:
    """How far a result in `dtype` and `scheme` may be from the exact float one."""
    if scheme is None:
        return ROUNDING[dtype]
    if scheme.is_packed:
        return _FOUR_BITS
    return _QUANTIZING[scheme.activation.dtype] if scheme.activation else _WEIGHTS_ONLY


def measure(actual: torch.Tensor, expected: torch.Tensor) -> Error:
    """The error of `actual`, which is infinite unless both have the same NaNs and infinities."""
    difference, expected = _difference(actual, expected)
    if not difference.any():
        return Error(0.0, 0.0)
    rms, maximum = (difference.norm(p) / expected.norm(p) for p in (2, math.inf))
    return Error(rms.item(), maximum.item())


def _difference(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The difference and the reference, both finite where the two agree."""
    actual, expected = (x.detach().cpu().double() for x in (actual, expected))
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual - expected).masked_fill(same, 0)
    return difference.nan_to_num(math.inf, math.inf, -math.inf), expected.nan_to_num(0, 0, 0)


def fault(actual: torch.Tensor, expected: torch.Tensor, limit: Error) -> str | None:
    """Where and by how much `actual` is off, and what that looks like; None if it is close."""
    if actual.shape != expected.shape:
        return f"the result has shape {list(actual.shape)}, not {list(expected.shape)}"
    error = measure(actual, expected)
    difference, finite = _difference(actual, expected)
    gain = _gain(difference, finite)
    # Quantization noise would hide such a gain. Coarse rounding has one, near its error squared.
    scaled = abs(gain) > max(limit.rms / 4, 0.015, 2 * limit.rms**2)
    if error.within(limit) and not scaled:
        return None
    worst = tuple(map(int, torch.unravel_index(difference.abs().argmax(), actual.shape)))
    beyond = difference.abs() > limit.maximum * finite.abs().max()
    lines = [
        f"RMS error {error.rms:.3g} (limit {limit.rms:.3g}), "
        f"maximum error {error.maximum:.3g} (limit {limit.maximum:.3g})",
        f"worst at {list(worst)}: {actual[worst].item():.6g}, not {expected[worst].item():.6g}",
    ]
    if beyond.any():
        spans = (f"{axis.min()}..{axis.max()}" for axis in beyond.nonzero().T)
        lines.append(f"{beyond.sum()} of {beyond.numel()} values are off, in [{', '.join(spans)}]")
    if gain and measure(actual.double() / (1 + gain), expected).within(limit):
        lines.append(f"the result is about {1 + gain:.4g} times the reference: is a scale wrong?")
    return "\n".join([*lines, *_patterns(actual, expected, limit)])


def _gain(difference: torch.Tensor, expected: torch.Tensor) -> float:
    """The part of the error that scales all tokens alike; 0 where noise could explain it."""
    if expected.dim() < 2 or expected.shape[-1] < 16:
        return 0.0
    gains = ((difference * expected).sum(-1) / expected.square().sum(-1)).flatten()
    gains = gains[gains.isfinite()]
    if len(gains) < 8:
        return 0.0
    gain = gains.median().item()
    return gain if abs(gain) > 5 * gains.std().item() / math.sqrt(len(gains)) else 0.0


def _patterns(actual: torch.Tensor, expected: torch.Tensor, limit: Error) -> list[str]:
    """The usual causes that show in the two tensors alone."""
    if not actual.dim() or measure(actual, expected).within(limit):
        return []
    found, width = [], actual.shape[-1]
    if width % 2 == 0 and measure(actual.roll(width // 2, -1), expected).within(limit):
        found.append("the halves of the last axis are swapped")
    rows = _difference(actual, expected)[0].reshape(-1, width)
    if len(rows) > 1 and measure(actual.cpu() - rows.mean(0), expected).within(limit):
        found.append("every token is off by the same vector: is a bias counted twice, or missing?")
    return found


def assert_close(
    actual: Any, expected: Any, *, dtype: DTypeLike = None, scheme: SchemeLike = None
) -> None:
    """Fail unless `actual` is as near to the float result `expected` as its precision allows.

    Both are torch or numpy data, on any device. `dtype` is the precision in which `actual` was
    computed, by default its own, and `scheme` its quantization.
    """
    __tracebackhide__ = True
    actual, expected = as_tensor(actual), as_tensor(expected)
    limit = limit_for(as_float_dtype(actual.dtype if dtype is None else dtype), as_scheme(scheme))
    if found := fault(actual, expected, limit):
        raise AssertionError(found)
