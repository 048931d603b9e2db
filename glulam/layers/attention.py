"""Attention over padded tokens [batch, length, hidden], as TensorRT-LLM has it without plugins."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, whole_number
from glulam.functional.attention import attention, rotary
from glulam.functional.collectives import check_workspace
from glulam.functional.elementwise import cast, mul, op_and, where
from glulam.functional.enums import AttentionMaskType, Choice, LayerNormType, PositionEmbeddingType
from glulam.functional.indexing import take
from glulam.functional.lengths import beside
from glulam.functional.sequences import generate_alibi_slopes
from glulam.functional.shapes import concat, expand_dims, narrow, stack, unbind
from glulam.functional.tensor import Value, apply
from glulam.graph.shapes import Dim, Spec, may_equal, spec_of
from glulam.layers import padding
from glulam.layers.arguments import refuse, refuse_unknown
from glulam.layers.attention_params import AttentionParams, KeyValueCacheParams
from glulam.layers.cache import engine_state
from glulam.layers.heads import Heads
from glulam.layers.lora import refuse_lora
from glulam.layers.norm import LayerNorm, RmsNorm
from glulam.layers.places import Places, Slots
from glulam.layers.rotary import RotaryTable
from glulam.layers.sharded import Group
from glulam.parameter import Parameter
from glulam.quantization.mode import QuantMode
from glulam.quantization.schemes import SchemeLike, as_scheme

__all__ = [
    "Attention",
    "AttentionMaskType",
    "AttentionParams",
    "BertAttention",
    "KeyValueCacheParams",
    "PositionEmbeddingType",
]

C = TypeVar("C", bound=Choice)

_MASKS = "padding", "causal"
_POSITIONS = "learned_absolute", "rope_gpt_neox", "rope_gptj", "alibi", "alibi_with_scale"
_NORMS = {"LayerNorm": LayerNorm, "RmsNorm": RmsNorm}


class Attention(Heads):
    """dense(softmax(q k^T / (q_scaling sqrt(head size)) + mask) v), with q, k and v from `qkv`.

    It is not causal unless `attention_mask_type` says so. With `cross_attention`, keys and values
    are those of `encoder_output`, and no query is too early for any. Positions have no limit, and
    the layer's own number and `instance_id` served only plugins. With a `sliding_window`, a query
    sees that many keys, its own included. `max_attn_value` is c in c tanh(score / c).

    `sinks` adds a parameter of that name: one more score in each head's softmax, whose weight goes
    to no value. Every rank holds all of it and uses its own heads', as a scheme may move those.
    """

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        num_kv_heads: int | None = None,
        max_position_embeddings: int = 1024,
        num_layers: int = 1,
        apply_query_key_layer_scaling: bool = False,
        attention_head_size: int | None = None,
        attention_mask_type: AttentionMaskType = AttentionMaskType.padding,
        bias: bool = True,
        dtype: DTypeLike = None,
        position_embedding_type: PositionEmbeddingType = PositionEmbeddingType.learned_absolute,
        rotary_embedding_base: float = 10000.0,
        rotary_embedding_scaling: Mapping[str, Any] | None = None,
        use_int8_kv_cache: bool = False,
        rotary_embedding_percentage: float = 1.0,
        tp_group: Group = None,
        tp_size: int = 1,
        tp_rank: int = 0,
        quant_mode: SchemeLike = QuantMode.NONE,
        q_scaling: float = 1.0,
        cross_attention: bool = False,
        relative_attention: bool = False,
        max_distance: int = 0,
        num_buckets: int = 0,
        instance_id: int = 0,
        dense_bias: bool | None = None,
        *,
        local_layer_idx: int = 0,
        layer_idx_in_cache_pool: int | None = None,
        qk_layernorm: bool = False,
        layernorm_type: LayerNormType = LayerNormType.LayerNorm,
        layernorm_share: bool = True,
        inner_layernorm: bool = False,
        eps: float = 1e-5,
        clip_qkv: float | None = None,
        alibi_bias_max: float = 8,
        max_attn_value: float | None = 0.0,
        original_max_position_embeddings: int = 1024,
        cp_group: Group = (0,),
        cp_size: int = 1,
        cp_rank: int = 0,
        sliding_window: int | None = None,
        sinks: bool = False,
        **unknown: Any,
    ) -> None:
        narrow_cache = isinstance(quant_mode, int) and QuantMode(quant_mode).has_kv_cache_quant()
        refuse("8-bit cache", use_int8_kv_cache=use_int8_kv_cache, quant_mode=narrow_cache)
        refuse("relative attention", relative_attention=relative_attention)
        refuse("context parallelism", cp_size=cp_size != 1)
        refuse("norm for each head", layernorm_share=qk_layernorm and not layernorm_share)
        refuse("norm across ranks", inner_layernorm=inner_layernorm and tp_size != 1)
        by_layer = apply_query_key_layer_scaling and num_layers != 1
        refuse("scaling by layer; use q_scaling", apply_query_key_layer_scaling=by_layer)
        refuse_unknown(unknown)
        sizes = hidden_size, num_attention_heads, num_kv_heads, attention_head_size
        biases = bias, bias if dense_bias is None else dense_bias
        super().__init__(*sizes, biases, dtype, tp_group, tp_size, tp_rank, as_scheme(quant_mode))
        size, self.local_layer_idx = self.attention_head_size, local_layer_idx
        self.max_position_embeddings = max_position_embeddings
        self.attention_mask_type = _chosen(AttentionMaskType, attention_mask_type, _MASKS)
        self.cross_attention, self.q_scaling, self.clip_qkv = cross_attention, q_scaling, clip_qkv
        if not q_scaling > 0 or not (clip_qkv is None or clip_qkv > 0):
            raise ArgumentError(f"q_scaling={q_scaling} and clip_qkv={clip_qkv} must be positive")
        self.max_attn_value, self.sliding_window = max_attn_value or None, sliding_window
        if (max_attn_value or 0) < 0:
            raise ArgumentError(f"max_attn_value={max_attn_value} must be positive")
        if sliding_window is not None:
            self.sliding_window = whole_number("sliding_window", sliding_window)
            if not self._causal:
                raise ArgumentError("a sliding_window needs a causal attention_mask_type")
        self.sinks: Parameter | None = None
        if sinks:
            self.sinks = Parameter(torch.zeros(num_attention_heads, dtype=as_float_dtype(dtype)))
        if qk_layernorm:
            norm = _NORMS[_chosen(LayerNormType, layernorm_type, _NORMS).name]
            self.q_layernorm, self.k_layernorm = (norm(size, eps=eps, dtype=dtype) for _ in "qk")
        if inner_layernorm:
            self.inner_layernorm = LayerNorm(self.dense.in_features, eps=eps, dtype=dtype)
        kind = _chosen(PositionEmbeddingType, position_embedding_type, _POSITIONS)
        self.position_embedding_type = kind
        if cross_attention and (kind.is_rope() or kind.is_alibi()):
            raise ArgumentError(f"cross_attention has no positions in common for {kind}")
        if kind.is_rope():
            turned = int(size * rotary_embedding_percentage)
            turned = whole_number("the rotary_embedding_percentage of a head", turned, size)
            scaling = rotary_embedding_base, rotary_embedding_scaling, max_position_embeddings
            self.rotary_table = RotaryTable(turned, *scaling)
        if kind.is_alibi():
            scale = size**-0.5 if kind.name == "alibi_with_scale" else 1.0
            self._slopes = generate_alibi_slopes(num_attention_heads, 1, 0, scale, alibi_bias_max)

    @property
    def use_fp8_qdq(self) -> bool:
        return self.qkv.scheme is not None and self.qkv.scheme.name == "fp8"

    def forward(
        self,
        hidden_states: Value,
        attention_mask: Value | None = None,
        use_cache: bool = False,
        kv_cache_params: KeyValueCacheParams | None = None,
        attention_params: AttentionParams | None = None,
        encoder_output: Value | None = None,
        workspace: Any = None,
        position_embedding: None = None,
        norm_before_bmm1: bool = False,
        lora_params: Any = None,
        *,
        lora_layer_params: Any = None,
        all_reduce_params: Any = None,
        **unknown: Any,
    ) -> Any:
        """`attention_mask` is [batch, past + length], with 0 for padding.

        With `use_cache` this also gives the cache for the next call: a new tensor of
        [batch, 2, kv_heads, past + length, head size], keys first and already rotated.
        `norm_before_bmm1` avoided an overflow that sums in float32 do not have.
        """
        check_workspace(workspace)
        refuse_lora(lora_params=lora_params, lora_layer_params=lora_layer_params)
        refuse_unknown(unknown | {"position_embedding": position_embedding})
        if attention_params is not None and attention_mask is None:
            attention_params._refuse_lengths(self.cross_attention)
        places = getattr(attention_params, "places", None)
        q, k, v = self.project(hidden_states)
        past = self._past(kv_cache_params, k)
        if self.cross_attention or encoder_output is not None:
            (k, v), past = self._encoded(encoder_output, past), None
        keys = k.shape[2] + (0 if past is None else past.shape[3])
        seen = padding.seen_keys(attention_mask, q.shape[0], keys)
        if self.position_embedding_type.is_rope():
            places = places or Places(padding.positions_of(seen, hidden_states, keys)[0])
            angles = places.angles(self.rotary_table)
            neighbours = self.position_embedding_type is PositionEmbeddingType.rope_gptj
            q, k = (rotary(x, *angles, interleaved=neighbours) for x in (q, k))
        present = stack([k, v], 1) if use_cache or past is not None else None
        if past is not None:
            present = concat([past, present], 3)
            k, v = unbind(present, 1)
        if places and places.slots:
            if not self._causal or seen is not None or past is not None:
                raise ArgumentError("an engine's cache serves only causal attention with no mask")
            context = self._through_cache(q, k, v, places.slots)
        else:
            mask, sinks = self._mask(seen, hidden_states, keys), self._own_sinks(q)
            context = attention(q, k, v, mask, causal=self._causal, sinks=sinks, **self._scoring)
        later = {} if all_reduce_params is None else {"all_reduce_params": all_reduce_params}
        y = self.merge(context, **later)
        return (y, present) if use_cache else y

    def _through_cache(self, q: Value, k: Value, v: Value, slots: Slots) -> Any:
        (count, positions), rows = slots.capacity, (slots.starts, slots.rows)
        shape = count, 2 * k.shape[1], positions, k.shape[3]
        cache = apply("write", engine_state(Spec(k.dtype, shape)), concat([k, v], 1), *rows)
        alibi = self.position_embedding_type.is_alibi()
        slopes = torch.from_numpy(self._own_slopes.flatten()) if alibi else None
        operands = q, cache, *rows, slopes, self._own_sinks(q)
        return apply("recall", *operands, window=self.sliding_window, **self._scoring)

    @property
    def _scoring(self) -> dict[str, Any]:
        scale = 1 / (self.q_scaling * math.sqrt(self.attention_head_size))
        return {"scale": scale, "cap": self.max_attn_value and float(self.max_attn_value)}

    @property
    def _own_heads(self) -> np.ndarray:
        """Their numbers in the whole layer. Those that are padding lie beyond its last."""
        return np.arange(self.num_attention_heads) + self.tp_rank * self.num_attention_heads

    @property
    def _own_slopes(self) -> np.ndarray:
        return self._slopes.take(self._own_heads, 1, mode="clip")

    def _own_sinks(self, q: Value) -> Any:
        if self.sinks is None:
            return None
        sinks, heads = beside(q, self.sinks), self._own_heads.clip(max=len(self.sinks) - 1)
        if self.tp_size > 1:
            sinks = take(sinks, beside(q, torch.from_numpy(heads)), 0)
        return cast(sinks, torch.float32)

    @property
    def _causal(self) -> bool:
        return self.attention_mask_type is AttentionMaskType.causal and not self.cross_attention

    def _past(self, params: KeyValueCacheParams | None, k: Value) -> Any:
        if not isinstance(params, KeyValueCacheParams | None):
            raise ArgumentError(f"kv_cache_params must be a KeyValueCacheParams, not {params!r}")
        past = None if params is None else params.get_first_past_key_value()
        if past is None:
            return None
        (batch, heads, _, size), given = spec_of(k).shape, spec_of(past).shape
        others = map(may_equal, (*given[:3], *given[4:]), (batch, 2, heads, size))
        if past.dtype != k.dtype or len(given) != 5 or not all(others):
            wanted = Spec(k.dtype, (batch, 2, heads, Dim.of("past"), size))
            raise ArgumentError(f"this layer's cache is {wanted}, not {spec_of(past)}")
        return past

    def _encoded(self, encoder_output: Value | None, past: Value | None) -> list[Any]:
        """The keys and values of cross attention. Its cache holds the same, and does not grow."""
        if not self.cross_attention:
            raise ArgumentError("encoder_output needs a layer with cross_attention=True")
        if encoder_output is not None:
            return self.project(encoder_output)[1:]
        if past is None:
            raise ArgumentError("cross_attention needs encoder_output, or the cache made of it")
        return unbind(past, 1)

    def _mask(self, seen: Value | None, x: Value, keys: Any) -> Any:
        """What `attention` takes: the keys that are seen, or else ALiBi's biases with those."""
        shown = None if seen is None else expand_dims(seen, (1, 2))
        alibi = self.position_embedding_type.is_alibi()
        if not (alibi or self.sliding_window):
            return shown
        own, positions = padding.positions_of(seen, x, keys)
        if window := self.sliding_window:
            near = expand_dims(own, (1, 3)) - expand_dims(positions, (1, 2)) < window
            shown = near if shown is None else op_and(shown, near)
        if not alibi:
            return shown
        # The softmax ignores a shift, and 16 bits are exact only near 0. So distances count from
        # the key with the largest bias: the query's own if causal, and else the last.
        origins = own if self._causal else narrow(own, 1, own.shape[1] - 1, 1)
        distances = expand_dims(positions, (1, 2)) - expand_dims(origins, (1, 3))
        biases = mul(distances, self._own_slopes)
        return biases if shown is None else where(shown, biases, -math.inf)


class BertAttention(Attention):
    """`Attention` that sees all keys, knows no positions and has no cache."""

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        max_position_embeddings: int = 1024,
        num_layers: int = 1,
        attention_head_size: int | None = None,
        num_kv_heads: int | None = None,
        q_scaling: float = 1.0,
        apply_query_key_layer_scaling: bool = False,
        bias: bool = True,
        dtype: DTypeLike = None,
        tp_group: Group = None,
        tp_size: int = 1,
        tp_rank: int = 0,
        relative_attention: bool = False,
        max_distance: int = 0,
        num_buckets: int = 0,
        *,
        cp_group: Group = None,
        cp_size: int = 1,
        quant_mode: SchemeLike = QuantMode.NONE,
    ) -> None:
        super().__init__(
            hidden_size,
            num_attention_heads,
            num_kv_heads,
            max_position_embeddings,
            num_layers,
            apply_query_key_layer_scaling,
            attention_head_size,
            bias=bias,
            dtype=dtype,
            tp_group=tp_group,
            tp_size=tp_size,
            tp_rank=tp_rank,
            quant_mode=as_scheme(quant_mode),
            q_scaling=q_scaling,
            relative_attention=relative_attention,
            cp_size=cp_size,
        )

    def forward(  # type: ignore[override]
        self,
        hidden_states: Value,
        attention_mask: Value | None = None,
        input_lengths: Value | None = None,
        max_input_length: Any = None,
        lora_layer_params: Any = None,
        *,
        workspace: Any = None,
    ) -> Any:
        """Without an `attention_mask`, `input_lengths` [batch] say where padding starts."""
        if attention_mask is None and input_lengths is not None:
            attention_mask = padding.mask_of(input_lengths, hidden_states.shape[1])
        return super().forward(
            hidden_states, attention_mask, workspace=workspace, lora_layer_params=lora_layer_params
        )


def _chosen(kinds: type[C], given: C | str, implemented: Collection[str]) -> C:
    kind = kinds.from_string(given)
    if kind.name not in implemented:
        raise ArgumentError(
            f"{kinds.__name__}.{kind} is not implemented; choose from {', '.join(implemented)}"
        )
    return kind
