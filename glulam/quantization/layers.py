"""TensorRT-LLM's import path for the FP8 linears."""

from glulam.layers.linear import FP8Linear, FP8RowLinear

__all__ = ["FP8Linear", "FP8RowLinear"]
