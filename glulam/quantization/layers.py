"""TensorRT-LLM's import path for the FP8 linears, and for the layers that quantize."""

from glulam.functional.quantized import quantize_per_token, quantize_tensor
from glulam.layers.linear import FP8Linear, FP8RowLinear
from glulam.layers.quantize import Dequantize, Quantize, QuantizePerToken

__all__ = [
    "Dequantize",
    "FP8Linear",
    "FP8RowLinear",
    "Quantize",
    "QuantizePerToken",
    "quantize_per_token",
    "quantize_tensor",
]
