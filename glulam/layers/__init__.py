"""The layers. Each quantizes and shards itself, through its `quantize_` and `shard_`."""

from glulam.layers.attention import (
    Attention,
    AttentionMaskType,
    AttentionParams,
    BertAttention,
    KeyValueCacheParams,
    PositionEmbeddingType,
)
from glulam.layers.cache import Cache
from glulam.layers.channels import shard_together
from glulam.layers.embedding import Embedding, PromptTuningEmbedding
from glulam.layers.linear import ColumnLinear, Linear, RowLinear
from glulam.layers.lora import LoraParams
from glulam.layers.mlp import MLP, FusedGatedMLP, GatedMLP
from glulam.layers.norm import GroupNorm, LayerNorm, RmsNorm

__all__ = [
    "MLP",
    "Attention",
    "AttentionMaskType",
    "AttentionParams",
    "BertAttention",
    "Cache",
    "ColumnLinear",
    "Embedding",
    "FusedGatedMLP",
    "GatedMLP",
    "GroupNorm",
    "KeyValueCacheParams",
    "LayerNorm",
    "Linear",
    "LoraParams",
    "PositionEmbeddingType",
    "PromptTuningEmbedding",
    "RmsNorm",
    "RowLinear",
    "shard_together",
]
