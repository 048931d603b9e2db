"""TensorRT-LLM's import path for the functions that quantize and dequantize."""

from glulam.functional.quantized import dequantize, quantize, quantize_per_token, quantize_tensor

__all__ = ["dequantize", "quantize", "quantize_per_token", "quantize_tensor"]
