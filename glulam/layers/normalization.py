"""TensorRT-LLM's import path for the norms."""

from glulam.layers.norm import GroupNorm, LayerNorm, RmsNorm

__all__ = ["GroupNorm", "LayerNorm", "RmsNorm"]
