"""The one decoder. It is Llama, with an option for each way in which another family differs."""

from __future__ import annotations

import math
import numbers
from collections import abc
from typing import Any, Self

import torch

from glulam.errors import ArgumentError, unknown, whole_number
from glulam.functional.activations import tanh
from glulam.functional.elementwise import cast
from glulam.functional.enums import AttentionMaskType
from glulam.functional.registry import is_gated_activation
from glulam.functional.tensor import Value
from glulam.layers import MLP, Attention, ColumnLinear, Embedding, GatedMLP, LayerNorm, RmsNorm
from glulam.layers.arguments import refuse, refuse_unknown
from glulam.layers.moe import MoeConfig, block_of_experts
from glulam.mapping import Mapping
from glulam.models.config import PretrainedConfig, QuantConfig
from glulam.models.decoder import DecoderLayerList, DecoderModelForCausalLM
from glulam.models.pretrained import checkpoints
from glulam.module import Module
from glulam.transforms.quantize import quantize_model
from glulam.transforms.shard import shard

_NORMS = {
    "input_layernorm": ("before", "around"),
    "attention_output_norm": ("after", "around"),
    "post_layernorm": ("before", "around"),
    "mlp_output_norm": ("after", "around"),
}
"""A layer's norms, each with the values of `norm_position` that have it."""

_LAYER_OPTIONS = (
    "max_attn_value",
    "position_embedding_type",
    "q_scaling",
    "rotary_embedding_base",
    "rotary_embedding_scaling",
    "sliding_window",
)
_MLP_OPTIONS = "act_params", "glu_interleave_size", "layout"
_MOE_OPTIONS = (
    *_MLP_OPTIONS,
    *("bias", "ffn_hidden_size", "hidden_act", "router_bias", "use_shared_gate"),
)
_OUR_NAMES = {
    "attention_bias": "attn_bias",
    "head_dim": "head_size",
    "partial_rotary_factor": "rotary_embedding_dim",
    "rms_norm_eps": "norm_epsilon",
    "rope_parameters": "rotary_base and rotary_scaling",
    "rope_scaling": "rotary_scaling",
    "rope_theta": "rotary_base",
    "sliding_window": "layer_options",
}
"""transformers' names for our options. They are refused, or they would be kept and never read."""


class LLaMAConfig(PretrainedConfig):
    """The defaults are Llama's. docs/checkpoints.md says what each option means."""

    def __init__(
        self,
        *,
        architecture: str = "LlamaForCausalLM",
        hidden_act: str = "silu",
        position_embedding_type: Any = "rope_gpt_neox",
        rotary_base: float = 10000.0,
        rotary_scaling: abc.Mapping[str, Any] | None = None,
        attn_bias: bool = False,
        dense_bias: bool | None = None,
        mlp_bias: bool = False,
        gated_mlp: bool = True,
        mlp_options: abc.Mapping[str, Any] | None = None,
        norm_type: str = "RmsNorm",
        norm_offset: float | None = None,
        norm_position: str = "before",
        qk_layernorm_spans_heads: bool = False,
        layer_options: abc.Sequence[abc.Mapping[str, Any]] | None = None,
        embedding_multiplier: float = 1.0,
        residual_multiplier: float = 1.0,
        output_multiplier_scale: float = 1.0,
        final_logit_softcapping: float | None = None,
        tie_word_embeddings: bool = False,
        residual_mlp: bool = False,
        moe: MoeConfig | abc.Mapping[str, Any] | None = None,
        moe_options: abc.Mapping[str, Any] | None = None,
        mlp_only_layers: abc.Sequence[int] | None = None,
        attention_sinks: bool = False,
        **others: Any,
    ) -> None:
        super().__init__(
            architecture=architecture,
            hidden_act=hidden_act,
            position_embedding_type=position_embedding_type,
            **others,
        )
        refuse("dense MLP beside the experts", residual_mlp=residual_mlp)
        for name in _OUR_NAMES:
            if others.get(name) is not None:
                raise ArgumentError(
                    f"{name} is transformers' name; give {_OUR_NAMES[name]} instead"
                )
        experts = _settings("moe", moe.to_dict() if moe and hasattr(moe, "to_dict") else moe)
        self.moe = MoeConfig.from_dict(experts) if experts.get("num_experts") else MoeConfig()
        self.moe_options, self.mlp_only_layers = moe_options, mlp_only_layers
        self.attention_sinks = attention_sinks
        if norm_type not in ("RmsNorm", "LayerNorm"):
            raise unknown("norm_type", norm_type, ("RmsNorm", "LayerNorm"))
        if norm_position not in ("before", "after", "around"):
            raise unknown("norm_position", norm_position, ("before", "after", "around"))
        if layer_options is not None and len(layer_options) != self.num_hidden_layers:
            raise ArgumentError(f"layer_options needs {self.num_hidden_layers} entries")
        self.rotary_base, self.rotary_scaling = rotary_base, rotary_scaling
        self.attn_bias, self.dense_bias, self.mlp_bias = attn_bias, dense_bias, mlp_bias
        self.gated_mlp, self.mlp_options = gated_mlp, mlp_options
        self.norm_type, self.norm_offset, self.norm_position = norm_type, norm_offset, norm_position
        self.qk_layernorm_spans_heads, self.layer_options = qk_layernorm_spans_heads, layer_options
        self.embedding_multiplier = embedding_multiplier
        self.residual_multiplier = residual_multiplier
        self.output_multiplier_scale = output_multiplier_scale
        self.final_logit_softcapping = final_logit_softcapping
        self.tie_word_embeddings = tie_word_embeddings
        self._check()

    def has_experts(self, layer_idx: int) -> bool:
        return bool(self.moe.num_experts) and layer_idx not in (self.mlp_only_layers or ())

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"moe": self.moe.to_dict()}

    def _check(self) -> None:
        """The options may come from a file, and a layer would take some bad ones until it runs."""
        _settings("mlp_options", self.mlp_options, _MLP_OPTIONS)
        _settings("moe_options", self.moe_options, _MOE_OPTIONS)
        for index in self.mlp_only_layers or ():
            whole_number("an entry of mlp_only_layers", index, least=0)
        factors = "embedding_multiplier", "residual_multiplier", "output_multiplier_scale"
        for name in ("norm_epsilon", "rotary_base", *factors):
            _check_number(name, getattr(self, name))
        for name in ("norm_offset", "final_logit_softcapping"):
            _check_number(name, getattr(self, name) or 0)
        _check_scaling(self.rotary_scaling)
        for given in self.layer_options or ():
            options = _settings("an entry of layer_options", given, _LAYER_OPTIONS)
            _check_scaling(options.get("rotary_embedding_scaling"))
            for name in ("max_attn_value", "q_scaling", "rotary_embedding_base"):
                _check_number(name, options.get(name) or 0)


def _settings(name: str, given: Any, known: abc.Collection[str] = ()) -> abc.Mapping[str, Any]:
    if not isinstance(given, abc.Mapping | None):
        raise ArgumentError(f"{name} must map names to values, not be {given!r:.80}")
    for key in given or ():
        if known and key not in known:
            raise ArgumentError(f"{name} has {key!r}; it takes {', '.join(known)}")
    return given or {}


def _check_number(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{name} must be a finite number from 0 up, not {value!r:.80}")


def _check_scaling(scaling: Any) -> None:
    for key, given in _settings("a rotary scaling", scaling).items():
        if key not in ("type", "rope_type") and given is not None:
            for value in given if isinstance(given, list | tuple) else [given]:
                _check_number(f"the rotary scaling's {key}", value)


def _norm(config: LLaMAConfig, size: int) -> Module:
    if config.norm_type == "LayerNorm":
        return LayerNorm(size, config.norm_epsilon, dtype=config.dtype)
    return RmsNorm(size, eps=config.norm_epsilon, dtype=config.dtype, offset=config.norm_offset)


def _attention(config: LLaMAConfig, layer_idx: int) -> Attention:
    sizes = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
    # The layer rounds percentage x head_size down; the quarter keeps that from losing a channel.
    turned = (config.rotary_embedding_dim or config.head_size) + 0.25
    options: dict[str, Any] = {
        "max_position_embeddings": config.max_position_embeddings,
        "attention_head_size": config.head_size,
        "attention_mask_type": AttentionMaskType.causal,
        "bias": config.attn_bias,
        "dense_bias": config.dense_bias,
        "position_embedding_type": config.position_embedding_type,
        "rotary_embedding_base": config.rotary_base,
        "rotary_embedding_scaling": config.rotary_scaling,
        "rotary_embedding_percentage": turned / config.head_size,
        "sinks": config.attention_sinks,
    }
    options |= config.layer_options[layer_idx] if config.layer_options else {}
    attention = Attention(*sizes, dtype=config.dtype, local_layer_idx=layer_idx, **options)
    if config.qk_layernorm:
        attention.norms_span_heads = config.qk_layernorm_spans_heads
        heads = sizes[1:] if config.qk_layernorm_spans_heads else (1, 1)
        attention.q_layernorm, attention.k_layernorm = (
            _norm(config, count * config.head_size) for count in heads
        )
    return attention


def _mlp(config: LLaMAConfig, layer_idx: int) -> Module:
    keywords: dict[str, Any] = {
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "hidden_act": config.hidden_act,
        "bias": config.mlp_bias,
        "dtype": config.dtype,
        **(config.mlp_options or {}),
    }
    if config.has_experts(layer_idx):
        return block_of_experts(config.moe, **{**keywords, **(config.moe_options or {})})
    gated = config.gated_mlp and not is_gated_activation(config.hidden_act)
    return (GatedMLP if gated else MLP)(**keywords)


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


class LLaMADecoderLayer(Module):
    input_layernorm: Module
    attention_output_norm: Module
    post_layernorm: Module
    mlp_output_norm: Module

    def __init__(self, config: LLaMAConfig, layer_idx: int) -> None:
        super().__init__()
        self.residual_multiplier = config.residual_multiplier
        for name, positions in _NORMS.items():
            has_it = config.norm_position in positions
            setattr(
                self, name, _norm(config, config.hidden_size) if has_it else torch.nn.Identity()
            )
        self.attention = _attention(config, layer_idx)
        self.mlp = _mlp(config, layer_idx)

    def shard_(self, mapping: Mapping) -> None:
        """Norms that span the heads need them all, so each rank keeps that attention whole."""
        if self.attention.norms_span_heads:
            self.attention.qkv.mapping = self.attention.dense.mapping = mapping

    def forward(self, x: Value, use_cache: bool = False, **keywords: Any) -> Any:
        result = self.attention(self.input_layernorm(x), use_cache=use_cache, **keywords)
        y, present = result if use_cache else (result, None)
        x = x + _scaled(self.attention_output_norm(y), self.residual_multiplier)
        y = self.mlp(self.post_layernorm(x))
        x = x + _scaled(self.mlp_output_norm(y), self.residual_multiplier)
        return (x, present) if use_cache else x


class LLaMAModel(Module):
    def __init__(self, config: LLaMAConfig) -> None:
        super().__init__()
        hidden, dtype = config.hidden_size, config.dtype
        self.embedding_multiplier = config.embedding_multiplier
        self.vocab_embedding = Embedding(config.vocab_size, hidden, dtype)
        self.position_embedding = None
        if config.position_embedding_type.name == "learned_absolute":
            self.position_embedding = Embedding(config.max_position_embeddings, hidden, dtype)
        self.layers = DecoderLayerList(LLaMADecoderLayer, config)
        self.ln_f = _norm(config, hidden)

    def forward(
        self, input_ids: Value, position_ids: Value, use_cache: bool = False, **keywords: Any
    ) -> Any:
        x = _scaled(self.vocab_embedding(input_ids), self.embedding_multiplier)
        if self.position_embedding is not None:
            x = x + self.position_embedding(position_ids)
        result = self.layers(x, use_cache, **keywords)
        return (self.ln_f(result[0]), result[1]) if use_cache else self.ln_f(result)


class LLaMAForCausalLM(DecoderModelForCausalLM):
    config_class = LLaMAConfig
    config: LLaMAConfig

    def __init__(self, config: PretrainedConfig) -> None:
        if isinstance(config, PretrainedConfig) and not isinstance(config, LLaMAConfig):
            config = LLaMAConfig(**vars(config))
        if not isinstance(config, LLaMAConfig):
            raise ArgumentError(f"expected an LLaMAConfig, not a {type(config).__name__}")
        transformer = LLaMAModel(config)
        shared = transformer.vocab_embedding.weight if config.tie_word_embeddings else None
        sizes = config.hidden_size, config.vocab_size
        head = ColumnLinear(*sizes, False, config.dtype, share_weight=shared)
        super().__init__(config, transformer, head)

    def logits(self, hidden_states: Value) -> Any:
        y = _scaled(super().logits(hidden_states), self.config.output_multiplier_scale)
        cap = self.config.final_logit_softcapping
        return cast(cap * tanh(y / cap), y.dtype) if cap else y

    @classmethod
    def from_hugging_face(
        cls,
        hf_model_or_dir: Any,
        dtype: Any = "auto",
        mapping: Mapping | None = None,
        quant_config: QuantConfig | None = None,
        **unknown: Any,
    ) -> Self:
        """`load_model`, and then `quantize_model` if `quant_config` names a scheme."""
        refuse_unknown(unknown)
        dtype, quantization = None if dtype == "auto" else dtype, quant_config or QuantConfig()
        if quantization.row_scale_modules or quantization.module_options:
            raise ArgumentError(
                "row_scale_modules and module_options describe a saved checkpoint; to give linears "
                "schemes of their own, call glulam.quantize_model on each"
            )
        if quantization.scheme:
            model = checkpoints().load_model(hf_model_or_dir, dtype)
            left = [x for x in quantization.exclude_modules or () if "lm_head" not in x]
            model = quantize_model(model, quantization.scheme, exclude=left)
            model = shard(model, mapping) if mapping else model
        else:
            model = checkpoints().load_model(hf_model_or_dir, dtype, mapping)
        if type(model) is cls:
            return model
        own = cls(model.config).to(model.lm_head.weight.device)  # `cls` is a user's subclass
        own.load(model.state_dict())
        own.tokenizer_files = model.tokenizer_files
        return own.eval()
