"""Quantization schemes: each is one record of a weight format and an activation format."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

from glulam.errors import ArgumentError, unknown
from glulam.quantization.formats import (
    FP8_1X128,
    FP8_128X128,
    FP8_PER_ROW,
    FP8_PER_TENSOR,
    INT8_PER_ROW,
    MXFP8,
    Format,
)
from glulam.quantization.mode import QuantAlgo, QuantMode


@dataclass(frozen=True)
class Scheme:
    """How a linear is quantized. A static scheme's activation scale comes from calibration."""

    name: str
    weight: Format
    activation: Format | None
    algo: QuantAlgo | None
    static: bool = False

    @property
    def granule(self) -> int:
        """The number of channels that must stay on one rank because they share a scale."""
        parts = (p for f in (self.weight, self.activation) if f for p in f.parts.values())
        return math.lcm(*(size or 1 for part in parts for size in part.block))


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", FP8_PER_TENSOR, FP8_PER_TENSOR, QuantAlgo.FP8, static=True),
        Scheme("fp8_rowwise", FP8_PER_ROW, FP8_PER_ROW, QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN),
        Scheme("fp8_block", FP8_128X128, FP8_1X128, QuantAlgo.FP8_BLOCK_SCALES),
        Scheme("mxfp8", MXFP8, MXFP8, None),
        Scheme("int8", INT8_PER_ROW, INT8_PER_ROW, QuantAlgo.W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN),
        Scheme("int8_weight_only", INT8_PER_ROW, None, QuantAlgo.W8A16),
    )
}

SchemeLike: TypeAlias = Scheme | QuantMode | QuantAlgo | str | None


def as_scheme(spec: SchemeLike) -> Scheme | None:
    """The scheme that a name, `QuantAlgo` or `QuantMode` stands for; None for a float layer."""
    if spec is None or isinstance(spec, Scheme):
        return spec
    if isinstance(spec, int):
        return _from_mode(QuantMode(spec))
    if isinstance(spec, str) and spec in QuantAlgo.__members__:
        return _from_mode(QuantMode.from_quant_algo(spec))
    if not isinstance(spec, str) or spec not in SCHEMES:
        raise unknown("quantization scheme", spec, SCHEMES)
    return SCHEMES[spec]


def _from_mode(mode: QuantMode) -> Scheme | None:
    bits = int(mode) & ~int(QuantMode.INT8_KV_CACHE | QuantMode.FP8_KV_CACHE)
    if not bits:
        return None
    by_mode = {int(QuantMode.from_quant_algo(s.algo)): s for s in SCHEMES.values() if s.algo}
    if bits not in by_mode:
        known = ", ".join(f"{value} ({scheme.name})" for value, scheme in by_mode.items())
        raise ArgumentError(f"{mode!r} is not implemented; the modes that are: {known}")
    return by_mode[bits]
