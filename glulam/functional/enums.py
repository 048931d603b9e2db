"""TensorRT-LLM's enumerations. Their numbers differ between its versions, so go by the names."""

from __future__ import annotations

from enum import IntEnum, auto
from typing import Any, Self

from glulam.errors import unknown


class Choice(IntEnum):
    """Counts from 0, and is written and read by name."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: Any) -> int:
        return count

    @classmethod
    def choices(cls) -> list[str]:
        return [choice.name for choice in cls]

    @classmethod
    def from_string(cls, s: str | Self) -> Self:
        if isinstance(s, cls):
            return s
        if s not in cls.__members__:
            raise unknown(cls.__name__, s, cls.choices())
        return cls[str(s)]

    def __str__(self) -> str:
        return self.name


class PositionEmbeddingType(Choice):
    learned_absolute = auto()
    rope_gptj = auto()
    rope_gpt_neox = auto()
    long_rope = auto()
    alibi = auto()
    alibi_with_scale = auto()
    relative = auto()
    chatglm = auto()
    yarn = auto()
    mrope = auto()

    def is_rope(self) -> bool:
        return "rope" in self.name

    def is_alibi(self) -> bool:
        return "alibi" in self.name


class AttentionMaskType(Choice):
    padding = auto()
    causal = auto()
    sliding_window_causal = auto()
    bidirectional = auto()
    bidirectionalglm = auto()
    blocksparse = auto()
    custom_mask = auto()


class RotaryScalingType(Choice):
    none = auto()
    linear = auto()
    dynamic = auto()
    longrope = auto()
    llama3 = auto()
    yarn = auto()
    mrope = auto()


class LayerNormType(Choice):
    LayerNorm = auto()
    RmsNorm = auto()
    GroupNorm = auto()


class LayerNormPositionType(Choice):
    pre_layernorm = auto()
    post_layernorm = auto()


class MLPType(Choice):
    MLP = auto()
    GatedMLP = auto()
    FusedGatedMLP = auto()


class AllReduceStrategy(Choice):
    """All give the same sum, and glulam always uses NCCL."""

    NCCL = auto()
    ONESHOT = auto()
    TWOSHOT = auto()
    UB = auto()
    AUTO = auto()
    RING = NCCL
