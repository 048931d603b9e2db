"""The layers. Each quantizes and shards itself, through its `quantize_` and `shard_`."""

from glulam.layers.cache import Cache
from glulam.layers.channels import shard_together
from glulam.layers.linear import ColumnLinear, Linear, RowLinear
from glulam.layers.mlp import MLP, FusedGatedMLP, GatedMLP
from glulam.layers.norm import GroupNorm, LayerNorm, RmsNorm

__all__ = [
    "MLP",
    "Cache",
    "ColumnLinear",
    "FusedGatedMLP",
    "GatedMLP",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "RmsNorm",
    "RowLinear",
    "shard_together",
]
