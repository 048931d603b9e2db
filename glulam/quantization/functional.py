"""TensorRT-LLM's import path for `quantize` and `dequantize`."""

from glulam.functional.quantized import dequantize, quantize

__all__ = ["dequantize", "quantize"]
