"""Quantization schemes: each is one record of a weight format and an activation format."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from glulam import logger
from glulam.errors import ArgumentError, unknown, whole_number
from glulam.quantization.formats import (
    FP8_1X128,
    FP8_128X128,
    FP8_PER_ROW,
    FP8_PER_TENSOR,
    INT8_PER_ROW,
    INT8_PER_TENSOR,
    MXFP8,
    Format,
)
from glulam.quantization.mode import QuantAlgo, QuantMode
from glulam.quantization.packed import INT4, MXFP4, NVFP4, Packed

WHOLE_ROW = -1
"""The `group_size` at which a row is one group."""

_OF_THE_FORMAT = "zero_points", "ordered", "global_divides"
_OF_THE_INPUT = "pre_quant_scale", "smoother"


@dataclass(frozen=True)
class Scheme:
    """How a linear is quantized. A static scheme's activation scale comes from calibration.

    With `pre_quant_scale`, each channel of the input is first multiplied by a number of its own.
    With `smoother`, each channel of a row-parallel linear's input is first divided by one.
    """

    name: str
    weight: Format
    activation: Format | None
    algo: QuantAlgo | None
    static: bool = False
    pre_quant_scale: bool = False
    smoother: bool = False

    def __str__(self) -> str:
        inputs = [option for option in _OF_THE_INPUT if getattr(self, option)]
        return f"{self.name} ({', '.join([str(self.weight), *inputs])})"

    @property
    def granule(self) -> int:
        """The number of channels that must stay on one rank because they share a scale."""
        parts = (p for f in (self.weight, self.activation) if f for p in f.parts.values())
        return math.lcm(*(size or 1 for part in parts for size in part.block))

    @property
    def is_packed(self) -> bool:
        """Whether its weights have four bits."""
        return isinstance(self.weight, Packed)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `varied` that this scheme takes, with its own values."""
        found = {option: getattr(self, option) for option in _OF_THE_INPUT}
        if not isinstance(self.weight, Packed):
            return found
        if self.weight.is_integer:
            found["group_size"] = self.weight.columns or WHOLE_ROW
        has_global = "global_scale" in self.weight.parts
        has = self.weight.is_integer, self.weight.is_integer, has_global
        own = (option for option, wanted in zip(_OF_THE_FORMAT, has, strict=True) if wanted)
        return found | {option: getattr(self.weight, option) for option in own}

    def varied(self, **options: Any) -> Scheme:
        """The same scheme with other `options`, such as `group_size=32` or `zero_points=True`."""
        for option, value in options.items():
            if option not in self.options:
                raise ArgumentError(f"{self.name} has no {option}, only {', '.join(self.options)}")
            if option != "group_size" and value not in (True, False):
                raise ArgumentError(f"{option} must be True or False, not {value!r:.80}")
        weight: dict[str, Any] = {x: bool(options[x]) for x in _OF_THE_FORMAT if x in options}
        others: dict[str, Any] = {x: bool(options[x]) for x in _OF_THE_INPUT if x in options}
        if (size := options.get("group_size")) == WHOLE_ROW:  # in which no order has a meaning
            weight, others["algo"] = weight | {"columns": None, "ordered": False}, QuantAlgo.W4A16
        elif "group_size" in options:
            weight["columns"] = whole_number("group_size", size, 2**24)
            others["algo"] = QuantAlgo.W4A16_GPTQ
        return replace(self, weight=replace(self.weight, **weight), **others)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("fp8", FP8_PER_TENSOR, FP8_PER_TENSOR, QuantAlgo.FP8, static=True),
        Scheme("fp8_rowwise", FP8_PER_ROW, FP8_PER_ROW, QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN),
        Scheme("fp8_block", FP8_128X128, FP8_1X128, QuantAlgo.FP8_BLOCK_SCALES),
        Scheme("mxfp8", MXFP8, MXFP8, None),
        Scheme("int8", INT8_PER_ROW, INT8_PER_ROW, QuantAlgo.W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN),
        Scheme("int8_weight_only", INT8_PER_ROW, None, QuantAlgo.W8A16),
        Scheme("int4_weight_only", INT4, None, QuantAlgo.W4A16_GPTQ),
        Scheme("nvfp4_weight_only", NVFP4, None, QuantAlgo.NVFP4),
        Scheme("mxfp4_weight_only", MXFP4, None, QuantAlgo.W4A16_MXFP4),
    )
}


def _smooth_quant(name: str, weight: Format, activation: Format, algo: str) -> Scheme:
    static = activation == INT8_PER_TENSOR
    return Scheme(name, weight, activation, QuantAlgo(f"W8A8_SQ_{algo}"), static, smoother=True)


_ONLY_BY_ALGO = (
    SCHEMES["int4_weight_only"].varied(group_size=WHOLE_ROW),
    _smooth_quant("int8_static", INT8_PER_ROW, INT8_PER_TENSOR, "PER_CHANNEL_PER_TENSOR_PLUGIN"),
    _smooth_quant("int8_static_per_tensor", INT8_PER_TENSOR, INT8_PER_TENSOR, "PER_TENSOR_PLUGIN"),
    _smooth_quant("int8_per_tensor", INT8_PER_TENSOR, INT8_PER_ROW, "PER_TENSOR_PER_TOKEN_PLUGIN"),
)
"""Schemes that are chosen by TensorRT-LLM's names for them."""

_QUANTIZING_INPUTS: dict[Any, str] = {
    QuantAlgo.W4A8_AWQ: "int4_weight_only",
    QuantAlgo.NVFP4: "nvfp4_weight_only",
    QuantAlgo.W4A8_NVFP4_FP8: "nvfp4_weight_only",
    QuantAlgo.W4A8_MXFP4_FP8: "mxfp4_weight_only",
    QuantAlgo.W4A8_MXFP4_MXFP8: "mxfp4_weight_only",
}
"""The names under which TensorRT-LLM also quantizes inputs, which stay floats here."""

SchemeLike: TypeAlias = Scheme | QuantMode | QuantAlgo | str | None


def by_algo() -> dict[str, Scheme]:
    """Each scheme by its `quant_algo` in a checkpoint that is saved."""
    return {algo_of(x): x for x in reversed((*SCHEMES.values(), *_ONLY_BY_ALGO))}


def algo_of(scheme: Scheme) -> str:
    """A scheme's `quant_algo`. One that TensorRT-LLM lacks goes by its own name in capitals."""
    return scheme.algo or scheme.name.upper()


def as_scheme(spec: SchemeLike) -> Scheme | None:
    """The scheme that a name, `QuantAlgo` or `QuantMode` stands for; None for a float layer."""
    if spec is None or isinstance(spec, Scheme):
        return spec
    if isinstance(spec, int):
        return _from_mode(QuantMode(spec))
    if isinstance(spec, str) and spec in _QUANTIZING_INPUTS:
        return _weight_only(QuantAlgo(spec))
    if isinstance(spec, str) and spec in QuantAlgo.__members__:
        return _from_mode(QuantMode.from_quant_algo(spec))
    named = {scheme.name: scheme for scheme in _ONLY_BY_ALGO} | SCHEMES
    if not isinstance(spec, str) or spec not in named:
        raise unknown("quantization scheme", spec, SCHEMES)
    return named[spec]


@functools.cache  # a model has hundreds of linears, and says it once
def _weight_only(algo: QuantAlgo) -> Scheme:
    name = _QUANTIZING_INPUTS[algo]
    logger.warning("%s runs weight-only, as %s: its inputs stay floats", algo, name)
    return SCHEMES[name]


def _from_mode(mode: QuantMode) -> Scheme | None:
    caches = QuantMode.INT8_KV_CACHE | QuantMode.FP8_KV_CACHE | QuantMode.NVFP4_KV_CACHE
    bits = int(mode) & ~int(caches)
    if not bits:
        return None
    if (name := QuantMode(bits).name) in _QUANTIZING_INPUTS:
        return _weight_only(QuantAlgo(str(name)))
    schemes = reversed(by_algo().values())
    by_mode = {int(QuantMode.from_quant_algo(s.algo)): s for s in schemes if s.algo}
    if bits not in by_mode:
        known = ", ".join(f"{value} ({scheme.name})" for value, scheme in by_mode.items())
        raise ArgumentError(f"{mode!r} is not implemented; the modes that are: {known}")
    return by_mode[bits]
