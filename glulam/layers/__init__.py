"""Column- and row-parallel linears, and the MLPs made of them."""

from glulam.layers.linear import ColumnLinear, Linear, RowLinear
from glulam.layers.mlp import MLP, FusedGatedMLP, GatedMLP

__all__ = ["MLP", "ColumnLinear", "FusedGatedMLP", "GatedMLP", "Linear", "RowLinear"]
