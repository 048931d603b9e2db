"""Quantization formats as Q/DQ layers, composed with others where TensorRT has no layer for one."""

from __future__ import annotations

import math

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.layers import ITensor, Layers
from glulam.quantization.formats import SMALLEST_MAXIMUM, Format

UNIT = 2.0**-8
"""The Q/DQ scale of codes whose real scale is applied apart. At 1, float16 sums would overflow."""


class QuantizedLayers(Layers):
    """Scales are float32 tensors in the shape that `Format.scale_shape` gives. Blocks are whole."""

    def q(self, x: ITensor, scale: ITensor, codes: torch.dtype, axis: int = 0) -> ITensor:
        return self.output("add_quantize", x, scale, api.str_dtype_to_trt(codes), axis=axis)

    def dq(self, codes: ITensor, scale: ITensor, dtype: torch.dtype, axis: int = 0) -> ITensor:
        return self.output("add_dequantize", codes, scale, api.str_dtype_to_trt(dtype), axis=axis)

    def padded(self, x: ITensor, width: int) -> ITensor:
        """`x` with its last column repeated up to `width`, which changes no block's maximum."""
        if x.shape[-1] == width:
            return x
        columns = [min(column, x.shape[-1] - 1) for column in range(width)]
        return self.output("add_gather", x, self.indices(columns), len(x.shape) - 1)

    def _blocks(self, x: ITensor, block: int) -> ITensor:
        return self.resize_last(x, x.shape[-1] // block, block)

    def scale_for(self, x: ITensor, format: Format) -> ITensor:
        """Dynamic scales for rows, or blocks of rows. A NaN gives its block an infinite one.

        E8M0 scales come as the float32 numbers that they stand for.
        """
        x = self.cast(x, torch.float32)
        magnitude = self.select(self.unary("ISNAN", x), math.inf, self.unary("ABS", x))
        if format.columns:
            magnitude = self._blocks(magnitude, format.columns)
        last = 1 << (len(magnitude.shape) - 1)
        reduce = self.trt.ReduceOperation.MAX
        maximum = self.output("add_reduce", magnitude, reduce, last, not format.columns)
        maximum = self.binary("MAX", maximum, SMALLEST_MAXIMUM)
        if not format.exponent_scale:
            return self.binary("DIV", maximum, format.largest)
        nearest = self._power_of_two(self.binary("DIV", maximum, format.largest), "ROUND")
        too_small = self.binary("GREATER", maximum, self.binary("PROD", nearest, format.largest))
        return self.select(too_small, self.binary("PROD", nearest, 2.0), nearest)

    def _power_of_two(self, x: ITensor, rounding: str) -> ITensor:
        exponent = self.binary("PROD", self.unary("LOG", x), math.log2(math.e))
        return self.binary("POW", 2.0, self.unary(rounding, exponent))

    def power_of_two_above(self, x: ITensor) -> ITensor:
        """For each row, the least that is at least 1 and its largest magnitude, as float32."""
        magnitude = self.unary("ABS", self.cast(x, torch.float32))
        maximum = self.binary("MAX", self.reduce("MAX", magnitude, [len(x.shape) - 1]), 1.0)
        return self._power_of_two(maximum, "CEIL")

    def rescale(self, op: str, x: ITensor, scale: ITensor, format: Format) -> ITensor:
        """float32 `x` times ("PROD") or over ("DIV") the scale of its block, in `UNIT`s."""
        scale = self.binary("PROD", scale, 1 / UNIT)
        if (format.columns or 1) == 1:
            return self.binary(op, x, scale)
        blocks = self._blocks(x, format.columns or 1)
        result = self.binary(op, blocks, self.resize_last(scale, scale.shape[-1], 1))
        return self.resize_last(result, x.shape[-1], merge=2)

    def encode(self, x: ITensor, scale: ITensor, format: Format) -> ITensor:
        """Codes for any scales, which Q alone takes only as constants."""
        scaled = self.rescale("DIV", self.cast(x, torch.float32), scale, format)
        if format.dtype == torch.int8:  # Q would saturate at -128
            scaled = self.clamp_min(scaled, -format.largest * UNIT)
        return self.q(scaled, self.number(UNIT), format.dtype)

    def decode(self, codes: ITensor, scale: ITensor, format: Format, unit: ITensor) -> ITensor:
        """The float32 values of codes with any scales. `unit` holds `UNIT`."""
        return self.rescale("PROD", self.dq(codes, unit, torch.float32), scale, format)

    def late_unit(self, scales: ITensor) -> ITensor:
        """`UNIT`, made to depend on these positive scales so that it is unknown at build time.

        With a constant, TensorRT would fold a composed weight and store it in 16 or 32 bits.
        """
        axes = (1 << len(scales.shape)) - 1
        largest = self.output("add_reduce", scales, self.trt.ReduceOperation.MAX, axes, False)
        return self.select(self.binary("EQUAL", largest, -1.0), 1.0, UNIT)
