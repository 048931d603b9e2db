"""The records in which TensorRT-LLM's models hand the cache and the lengths to `Attention`."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from glulam.errors import ArgumentError
from glulam.layers.arguments import refuse
from glulam.layers.places import Places


@dataclass(eq=False)
class KeyValueCacheParams:
    """`past_key_value` lists caches of [batch, 2, kv_heads, past, head_size].

    A layer reads the first. The lengths repeat what its shape says, and `cache_indirection` is for
    the caller, who reorders the caches of beams. Pages and windows are refused.
    """

    past_key_value: Any = None
    host_past_key_value_lengths: Any = None
    host_max_kv_cache_lengths: Any = None
    kv_cache_block_pointers: Any = None
    cache_indirection: Any = None
    past_key_value_length: Any = None
    _: KW_ONLY
    host_max_attention_window_sizes: Any = None
    host_sink_token_length: Any = None
    kv_cache_block_offsets: Any = None
    host_kv_cache_block_offsets: Any = None
    host_kv_cache_pool_pointers: Any = None
    host_kv_cache_pool_mapping: Any = None
    cross_kv_cache_block_offsets: Any = None
    host_cross_kv_cache_block_offsets: Any = None
    host_cross_kv_cache_pool_pointers: Any = None
    host_cross_kv_cache_pool_mapping: Any = None

    def __post_init__(self) -> None:
        read = "past_key_value", "cache_indirection"
        unread = {k: v for k, v in vars(self).items() if not any(word in k for word in read)}
        refuse("paged or windowed cache", **unread)

    def get_first_past_key_value(self) -> Any:
        if not isinstance(self.past_key_value, list | tuple | None):
            raise ArgumentError("past_key_value is a list of caches; put the layer's own in one")
        return self.past_key_value[0] if self.past_key_value else None

    def fill_none_tensor_list(self, list_size: int) -> None:
        """Give each of that many layers a None, where there is no list."""
        for name in ("past_key_value", "host_max_kv_cache_lengths"):
            if getattr(self, name) is None:
                setattr(self, name, (None,) * list_size)


@dataclass(eq=False)
class AttentionParams:
    """The inputs of TensorRT-LLM's attention plugin. Here `attention_mask` tells the same.

    A `DecoderModelForCausalLM` adds `places`, so its layers must hand this on to their attention.
    """

    sequence_length: Any = None
    context_lengths: Any = None
    host_context_lengths: Any = None
    max_context_length: Any = None
    host_request_types: Any = None
    encoder_input_lengths: Any = None
    encoder_max_input_length: Any = None
    host_runtime_perf_knobs: Any = None
    host_context_progress: Any = None
    _: KW_ONLY
    places: Places | None = None

    def _refuse_lengths(self, cross: bool) -> None:
        """For a call with no mask. Only a mask hides padding, so lengths would be ignored."""
        own = "sequence_length", "context_lengths", "host_context_lengths"
        names = ("encoder_input_lengths",) if cross else own
        given = {name: getattr(self, name) for name in names}
        refuse("attention plugin; pass an attention_mask too", **given)
