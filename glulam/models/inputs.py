"""The inputs of a decoder in TensorRT-LLM's manner without plugins, for `Builder` and `Session`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glulam.functional.tensor import Tensor
from glulam.layers.attention_params import KeyValueCacheParams


def growing_cache_inputs(
    attentions: Sequence[Any], dtype: str, most_rows: int, longest_prompt: int, longest: int
) -> dict[str, Any]:
    """The first profile is for a prompt, with no past. The second is for one token after a past."""

    def up_to(least: int, most: int) -> tuple[int, int, int]:
        return least, (least + most) // 2, most

    axes: dict[str, list[Any]] = {
        "batch": [up_to(1, most_rows)] * 2,
        "length": [up_to(1, longest_prompt), 1],
        "keys": [up_to(1, longest_prompt), up_to(1, longest)],
        "past": [0, up_to(0, longest - 1)],
    }

    def tensor(name: str, dtype: str, *shape: str | int) -> Tensor:
        ranges = {
            axis if isinstance(axis, str) else f"axis {index}": axes.get(str(axis), [axis] * 2)
            for index, axis in enumerate(shape)
        }
        return Tensor(name, dtype, [-1 if isinstance(n, str) else n for n in shape], ranges)

    sizes = [(layer.num_attention_kv_heads, layer.attention_head_size) for layer in attentions]
    return {
        "input_ids": tensor("input_ids", "int32", "batch", "length"),
        "position_ids": tensor("position_ids", "int32", "batch", "length"),
        "use_cache": bool(sizes),
        "last_token_ids": tensor("last_token_ids", "int32", "batch"),
        "attention_mask": tensor("attention_mask", "int32", "batch", "keys"),
        "kv_cache_params": KeyValueCacheParams(
            [
                tensor(f"past_key_value_{index}", dtype, "batch", 2, heads, "past", size)
                for index, (heads, size) in enumerate(sizes)
            ]
        ),
    }
