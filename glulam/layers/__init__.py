"""The layers. Each quantizes and shards itself, through its `quantize_` and `shard_`."""

from glulam.functional.experts import Routing
from glulam.layers.activation import Mish
from glulam.layers.attention import (
    Attention,
    AttentionMaskType,
    AttentionParams,
    BertAttention,
    KeyValueCacheParams,
    PositionEmbeddingType,
)
from glulam.layers.cache import Cache
from glulam.layers.cast import Cast
from glulam.layers.channels import shard_together
from glulam.layers.conv import Conv1d, Conv2d, ConvTranspose2d
from glulam.layers.embedding import Embedding, PromptTuningEmbedding
from glulam.layers.linear import ColumnLinear, Linear, RowLinear
from glulam.layers.lora import LoraParams
from glulam.layers.mlp import MLP, FusedGatedMLP, GatedMLP
from glulam.layers.moe import MOE, MixtureOfExperts, MoeConfig, SharedMoE
from glulam.layers.norm import GroupNorm, LayerNorm, RmsNorm
from glulam.layers.pooling import AvgPool2d

__all__ = [
    "MLP",
    "MOE",
    "Attention",
    "AttentionMaskType",
    "AttentionParams",
    "AvgPool2d",
    "BertAttention",
    "Cache",
    "Cast",
    "ColumnLinear",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Embedding",
    "FusedGatedMLP",
    "GatedMLP",
    "GroupNorm",
    "KeyValueCacheParams",
    "LayerNorm",
    "Linear",
    "LoraParams",
    "Mish",
    "MixtureOfExperts",
    "MoeConfig",
    "PositionEmbeddingType",
    "PromptTuningEmbedding",
    "RmsNorm",
    "Routing",
    "RowLinear",
    "SharedMoE",
    "shard_together",
]
