"""Quantizing and dequantizing as layers."""

from __future__ import annotations

from typing import Any

import torch

from glulam.dtypes import DTypeLike, as_dtype, as_float_dtype
from glulam.errors import whole_number
from glulam.functional.quantized import dequantize, quantize, quantize_per_token
from glulam.functional.tensor import Tensor, Value, lift
from glulam.module import Module
from glulam.parameter import Scale


class _Scaled(Module):
    def __init__(self, axis: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        super().__init__()
        self.axis, self.scaling_factor = axis, Scale.unset("scaling_factor", shape, dtype)

    def _scale_for(self, x: Value) -> Value:
        """A network reads the scale when it is built."""
        scale = self.scaling_factor
        return lift(scale, x.network) if isinstance(x, Tensor) else scale.checked()


class Quantize(_Scaled):
    """The codes of x / scaling_factor: one number, or one for each of `in_channels` on `axis`.

    As in TensorRT-LLM, the axis -1 stands for none.
    """

    def __init__(
        self,
        output_dtype: DTypeLike = "int8",
        scaling_factor_dtype: DTypeLike = "float32",
        in_channels: int = -1,
        axis: int = -1,
    ) -> None:
        shape = () if axis == -1 else (whole_number("in_channels", in_channels),)
        super().__init__(axis, shape, as_float_dtype(scaling_factor_dtype))
        self.output_dtype = as_dtype(output_dtype)

    def forward(self, x: Value) -> Any:
        return quantize(x, self._scale_for(x), self.output_dtype, self.axis)


class Dequantize(_Scaled):
    """Codes times `scaling_factor`, which is one number, in float16."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__(axis, (), torch.float32)

    def forward(self, input: Value) -> Any:
        return dequantize(input, self._scale_for(input), self.axis)


class QuantizePerToken(Module):
    def forward(self, x: Value) -> tuple[Any, Any]:
        return quantize_per_token(x)
