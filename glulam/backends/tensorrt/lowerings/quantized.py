"""Quantizing and dequantizing."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.backends.tensorrt.quantized import UNIT
from glulam.dtypes import FP8
from glulam.graph.node import Node
from glulam.quantization.formats import FP8_PER_TENSOR, Format

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


def in_blocks(format: Format | None) -> bool:
    return format is not None and (format.columns or 1) > 1


def scalar(t: Translator, scale: Node) -> ITensor:
    return t.constant(scale, "scalar", lambda value: value.reshape(()))


@lowering("scale")
def _scale(t: Translator, node: Node, x: Node, *, format: Format) -> ITensor:
    return t.add.scale_for(t.tensor(x), format)


@lowering("quantize")
def _quantize(t: Translator, node: Node, x: Node, scale: Node, *, format: Format) -> ITensor:
    if format == FP8_PER_TENSOR and scale in t.fixed:
        return t.add.q(t.tensor(x), scalar(t, scale), FP8)
    return t.add.encode(t.tensor(x), t.tensor(scale), format)


@lowering("dequantize")
def dequantize(
    t: Translator, node: Node, codes: Node, scale: Node, *, format: Format, dtype: torch.dtype
) -> ITensor:
    if format == FP8_PER_TENSOR and scale in t.fixed:
        return t.add.dq(t.tensor(codes), scalar(t, scale), dtype)
    values = t.add.decode(t.tensor(codes), t.tensor(scale), format, t.add.number(UNIT))
    return t.add.cast(values, dtype)
