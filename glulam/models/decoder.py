"""What every decoder has: a list of layers, and a head that gives logits."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.functional.elementwise import cast, maximum
from glulam.functional.indexing import take
from glulam.functional.sequences import gather_last_token_logits
from glulam.functional.shapes import flatten, narrow
from glulam.functional.tensor import Tensor, Value
from glulam.graph.shapes import may_equal, spec_of
from glulam.layers import padding
from glulam.layers.arguments import refuse, refuse_unknown
from glulam.layers.attention_params import AttentionParams, KeyValueCacheParams
from glulam.layers.places import Places
from glulam.mapping import Mapping
from glulam.models.config import PretrainedConfig
from glulam.models.inputs import growing_cache_inputs
from glulam.models.pretrained import PretrainedModel
from glulam.module import ModuleList


class DecoderLayerList(ModuleList):
    """`cls(config, layer_idx)` for each layer, called one after another."""

    def __init__(
        self, cls: Callable[[Any, int], torch.nn.Module], config: PretrainedConfig
    ) -> None:
        self.layer_list = list(range(config.num_hidden_layers))
        super().__init__([cls(config, index) for index in self.layer_list])

    def __getitem__(self, index: Any) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def forward(
        self,
        hidden_states: Value,
        use_cache: bool = False,
        attention_mask: Value | None = None,
        kv_cache_params: KeyValueCacheParams | None = None,
        attention_params: AttentionParams | None = None,
        *,
        position_ids: Value | None = None,
        **unknown: Any,
    ) -> Any:
        """Each layer gets its own cache, and finds `position_ids` in `attention_params`."""
        refuse_unknown(unknown)
        pasts = (kv_cache_params and kv_cache_params.past_key_value) or [None] * len(self)
        if len(pasts) != len(self):
            raise ArgumentError(f"{len(self)} layers need as many caches, not {len(pasts)}")
        shared = {"attention_mask": attention_mask, "attention_params": attention_params}
        presents = []
        for layer, past in zip(self, pasts, strict=True):
            cache = KeyValueCacheParams([past])
            result = layer(hidden_states, use_cache=use_cache, kv_cache_params=cache, **shared)
            hidden_states, present = result if use_cache else (result, None)
            presents.append(present)
        return (hidden_states, presents) if use_cache else hidden_states


class DecoderModelForCausalLM(PretrainedModel):
    """Ids [batch, length] to the next token's logits, [batch, length, vocabulary].

    `transformer` is called with the keywords `input_ids`, `position_ids`, `use_cache`,
    `attention_mask`, `kv_cache_params` and `attention_params`, and gives what `DecoderLayerList`
    does. An `lm_head` may share the weight of its `vocab_embedding`.
    """

    kept_in_floats = ("lm_head",)

    def __init__(
        self, config: PretrainedConfig, transformer: torch.nn.Module, lm_head: torch.nn.Module
    ) -> None:
        super().__init__(config)
        self.transformer, self.lm_head = transformer, lm_head

    def shard_(self, mapping: Mapping) -> None:
        """A head that shares the embedding's weight goes on sharing it."""
        super().shard_(mapping)
        head: Any = self.lm_head
        embedding: Any = getattr(self.transformer, "vocab_embedding", None)
        shared = getattr(embedding, "weight", None) is getattr(head, "weight", head)
        shared = shared and hasattr(embedding, "sharding_dim") and embedding.tp_size == 1
        if shared and not (embedding.mapping or embedding.sharding_dim or head.scheme):
            embedding.shard_(mapping)
            head.shard_(mapping)
            head.weight = embedding.weight

    def forward(
        self,
        input_ids: Value,
        position_ids: Value | None = None,
        use_cache: bool = False,
        last_token_ids: Value | None = None,
        attention_mask: Value | None = None,
        kv_cache_params: KeyValueCacheParams | None = None,
        attention_params: AttentionParams | None = None,
        **unknown: Any,
    ) -> Any:
        """Padding may lie on either side, and takes up no position.

        `last_token_ids` keeps one token of each row, counting from 1. With `use_cache` the result
        is `(logits, presents)`. In a `Builder`'s network, it marks those as the outputs.
        """
        refuse_unknown(unknown)
        params = attention_params or AttentionParams()
        places = params.places or _places(input_ids, position_ids, attention_mask, kv_cache_params)
        result = self.transformer(
            input_ids=input_ids,
            position_ids=places.positions,
            use_cache=use_cache,
            attention_mask=attention_mask,
            kv_cache_params=kv_cache_params,
            attention_params=dataclasses.replace(params, places=places),
        )
        hidden, presents = result if use_cache else (result, ())
        if places.slots:
            hidden = take(flatten(hidden, 0, 1), places.slots.wanted, 0)
        logits = self.logits(gather_last_token_logits(hidden, last_token_ids, False))
        if isinstance(logits, Tensor) and not logits.network._follows_torch:
            logits.mark_output("logits")
            for index, present in enumerate(presents):
                present.mark_output(f"present_key_value_{index}")
        return (logits, presents) if use_cache else logits

    def logits(self, hidden_states: Value) -> Any:
        """`lm_head`, without any rows that only pad the vocabulary."""
        y = self.lm_head(hidden_states)
        y = narrow(y, len(y.shape) - 1, 0, self.config.vocab_size or y.shape[-1])
        return cast(y, self.config.logits_dtype)

    def prepare_inputs(
        self,
        max_batch_size: int,
        max_input_len: int,
        max_seq_len: int,
        max_num_tokens: int | None = None,
        use_cache: bool = True,
        max_beam_width: int = 1,
        **unknown: Any,
    ) -> dict[str, Any]:
        """Inside `net_guard`, the keywords of `forward` as the inputs of a `Builder`'s network.

        `max_num_tokens` bounds only packed inputs, and these are padded.
        """
        refuse("beam search", max_beam_width=max_beam_width != 1)
        refuse_unknown(unknown)
        layers = [x for x in self.modules() if hasattr(x, "num_attention_kv_heads")] * use_cache
        return growing_cache_inputs(
            layers, self.config.dtype, max_batch_size, max_input_len, max_seq_len
        )


def _places(
    ids: Value, positions: Value | None, mask: Value | None, cache: KeyValueCacheParams | None
) -> Places:
    if not isinstance(ids, Tensor | torch.Tensor):
        raise ArgumentError(f"input_ids must be a tensor, not a {type(ids).__name__}")
    if len(ids.shape) != 2 or ids.dtype not in (torch.int32, torch.int64) or 0 in ids.shape:
        raise ArgumentError(f"input_ids must be integers of [batch, length], not {spec_of(ids)}")
    if positions is None:
        past = cache.get_first_past_key_value() if cache else None
        keys = ids.shape[1] + (0 if past is None else past.shape[3])
        seen = padding.seen_keys(mask, ids.shape[0], keys)
        return Places(maximum(padding.positions_of(seen, ids, keys)[0], 0))
    given, wanted = spec_of(positions), spec_of(ids)
    if len(given.shape) != 2 or not all(map(may_equal, given.shape, wanted.shape)):
        raise ArgumentError(f"position_ids must be like input_ids, {wanted}, not {given}")
    return Places(positions)
