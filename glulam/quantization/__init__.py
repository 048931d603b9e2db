"""Quantization formats, schemes and modes."""

from glulam import _lazy
from glulam.quantization.mode import QuantAlgo, QuantMode
from glulam.quantization.schemes import SCHEMES

__all__ = ["SCHEMES", "QuantAlgo", "QuantMode"]

# Its submodules `layers` and `functional` import packages that import this one.
__getattr__, __dir__ = _lazy.attributes(__name__, __name__)
