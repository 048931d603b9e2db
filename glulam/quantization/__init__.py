"""Quantization formats, schemes and modes."""

from glulam.quantization.mode import QuantAlgo, QuantMode
from glulam.quantization.schemes import SCHEMES

__all__ = ["SCHEMES", "QuantAlgo", "QuantMode"]
