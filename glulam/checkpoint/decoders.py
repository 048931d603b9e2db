"""The families of whole decoders: how each differs from Llama. A new one is one row."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from glulam.checkpoint.config import MOST_LAYERS, Config, flag_in, number_in, size_in
from glulam.checkpoint.families import FAMILIES
from glulam.errors import ArgumentError, CheckpointError, unknown, whole_number

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)

_NAMES = {
    "vocab_embedding": "embed_tokens",
    "ln_f": "norm",
    "input_layernorm": "input_layernorm",
    "post_layernorm": "post_attention_layernorm",
    "attention": "self_attn",
    "attention.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attention.dense": "self_attn.o_proj",
    "attention.q_layernorm": "self_attn.q_norm",
    "attention.k_layernorm": "self_attn.k_norm",
}
_NAMES_WITH_NORMS_AFTER = _NAMES | {
    "attention_output_norm": "post_attention_layernorm",
    "post_layernorm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True)
class Decoder:
    """One family. Its MLPs are a row of `FAMILIES`.

    `sizes` and `defaults` are what transformers takes for `SIZES` and for other keys that a config
    leaves out, and `keys` are the family's own words for Llama's. `fixed` keys are refused with
    any other value. `options` gives keywords of `LLaMAConfig`, `attention` a layer's
    `layer_options`, and `slides` whether a layer has the window if there are no `layer_types`.
    `names` are transformers' for our layers, inside the model or inside one of its layers.
    """

    architecture: str
    sizes: tuple[int | None, ...]
    defaults: Config = field(default_factory=dict)
    options: Callable[[Config], Config] = lambda config: {}
    attention: Callable[[Config, int], Config] = lambda config, layer: {}
    slides: Callable[[Config, int], bool] | None = None
    names: dict[str, str] = field(default_factory=lambda: _NAMES)
    keys: dict[str, str] = field(default_factory=dict)
    fixed: Config = field(default_factory=dict)
    scalings: dict[str, str] = field(default_factory=dict)
    """Other names that the family has for rotary scalings."""
    restated: Callable[[Config], Config] = lambda config: config
    """A config that says in Llama's way what the family says in another."""


def _biases(config: Config) -> Config:
    return {"attn_bias": flag_in(config, "attention_bias")}


def _always(config: Config, layer: int) -> bool:
    return "sliding_window" in config


def _is_windowed(config: Config) -> bool:
    return flag_in(config, "use_sliding_window") and "sliding_window" in config


def _qwen_slides(config: Config, layer: int) -> bool:
    first = whole_number("max_window_layers", config["max_window_layers"], least=0)
    return _is_windowed(config) and layer >= first


def _gemma(config: Config) -> Config:
    """Gemma was trained with this factor rounded to its dtype, and transformers rounds it too."""
    factor = torch.tensor(math.sqrt(config["hidden_size"]), dtype=config["dtype"], device="cpu")
    return _biases(config) | {"embedding_multiplier": factor.item(), "norm_offset": 1.0}


def _gemma2(config: Config) -> Config:
    cap = _cap(config, "final_logit_softcapping")
    return _gemma(config) | {"norm_position": "around", "final_logit_softcapping": cap}


def _gemma2_attention(config: Config, layer: int) -> Config:
    scaling = math.sqrt(number_in(config, "query_pre_attn_scalar") / config["head_dim"])
    return {"q_scaling": scaling, "max_attn_value": _cap(config, "attn_logit_softcapping")}


def _cap(config: Config, key: str) -> float | None:
    return number_in(config, key) if key in config else None


def _gemma3_slides(config: Config, layer: int) -> bool:
    return (layer + 1) % (size_in(config, "sliding_window_pattern") or 6) != 0


def _granite(config: Config) -> Config:
    return _biases(config) | {
        "embedding_multiplier": number_in(config, "embedding_multiplier"),
        "residual_multiplier": number_in(config, "residual_multiplier"),
        "output_multiplier_scale": 1 / number_in(config, "logits_scaling"),
    }


def _granite_attention(config: Config, layer: int) -> Config:
    return {"q_scaling": config["head_dim"] ** -0.5 / number_in(config, "attention_multiplier")}


def _olmo2(config: Config) -> Config:
    return _biases(config) | _norms_across_heads(config) | {"norm_position": "after"}


def _smollm3_rotates(config: Config, layer: int) -> bool:
    """In `no_rope_layers`, despite its name, a 1 is a layer that has the rotary embedding."""
    if "no_rope_layers" not in config:
        return (layer + 1) % (size_in(config, "no_rope_layer_interval", MOST_LAYERS) or 4) != 0
    flags = config["no_rope_layers"]
    if not isinstance(flags, list) or layer >= len(flags) or flags[layer] not in (0, 1):
        raise CheckpointError(f"no_rope_layers must have 0 or 1 for each layer, not {flags!r:.80}")
    return bool(flags[layer])


def _smollm3_attention(config: Config, layer: int) -> Config:
    rotates = _smollm3_rotates(config, layer)
    return {} if rotates else {"position_embedding_type": "learned_absolute"}


def _smollm3_slides(config: Config, layer: int) -> bool:
    return _is_windowed(config) and not _smollm3_rotates(config, layer)


def _glm(config: Config) -> Config:
    return _biases(config) | {"dense_bias": False, "position_embedding_type": "rope_gptj"}


def _gpt2(config: Config) -> Config:
    positions = {"position_embedding_type": "learned_absolute"}
    return positions | {"attn_bias": True, "norm_type": "LayerNorm"}


def _gpt2_attention(config: Config, layer: int) -> Config:
    scaling = 1 if flag_in(config, "scale_attn_weights") else config["head_dim"] ** -0.5
    by_layer = flag_in(config, "scale_attn_by_inverse_layer_idx")
    return {"q_scaling": scaling * (layer + 1 if by_layer else 1)}


def _qwen_dense_layers(config: Config) -> Config:
    step, listed = size_in(config, "decoder_sparse_step") or 1, config.get("mlp_only_layers", [])
    layers = range(config["num_hidden_layers"])
    return {"mlp_only_layers": [i for i in layers if i in listed or (i + 1) % step]}


def _qwen2_moe(config: Config) -> Config:
    biases = {"attn_bias": flag_in(config, "qkv_bias"), "dense_bias": False}
    return biases | _qwen_dense_layers(config)


def _qwen2_moe_slides(config: Config, layer: int) -> bool:
    return _is_windowed(config) and layer % 2 == 0 and not _qwen_slides(config, layer)


def _without_empty_window(config: Config) -> Config:
    return {key: x for key, x in config.items() if (key, x) != ("sliding_window", 0)}


def _norms_across_heads(config: Config) -> Config:
    return {"qk_layernorm": True, "qk_layernorm_spans_heads": True}


def _glm4_moe(config: Config) -> Config:
    dense = whole_number("first_k_dense_replace", config["first_k_dense_replace"], least=0)
    return _biases(config) | {
        "dense_bias": False,
        "qk_layernorm": flag_in(config, "use_qk_norm"),
        "mlp_only_layers": list(range(min(dense, config["num_hidden_layers"]))),
    }


def _with_rotary_share(config: Config) -> Config:
    if not (turned := size_in(config, "rotary_dim")):
        return config
    return {"partial_rotary_factor": turned / (size_in(config, "head_dim") or 128)} | config


_MISTRAL = Decoder(
    "MistralForCausalLM",
    (32000, 4096, 14336, 32, 32, 8, None, 131072),
    {"sliding_window": 4096, "eos_token_id": 2},
    slides=_always,
)
_QWEN2 = Decoder(
    "Qwen2ForCausalLM",
    (151936, 4096, 22016, 32, 32, 32, None, 32768),
    {"sliding_window": 4096, "max_window_layers": 28},
    lambda config: {"attn_bias": True, "dense_bias": False},
    slides=_qwen_slides,
)
_GEMMA = {"tie_word_embeddings": True, "eos_token_id": 1}
_GEMMA2 = _GEMMA | {"query_pre_attn_scalar": 256, "sliding_window": 4096}
_GEMMA3 = Decoder(
    "Gemma3ForCausalLM",
    (262208, 2304, 9216, 26, 8, 4, 256, 131072),
    _GEMMA2 | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    lambda config: _gemma2(config) | {"qk_layernorm": True},
    _gemma2_attention,
    _gemma3_slides,
    _NAMES_WITH_NORMS_AFTER,
    fixed={"attn_logit_softcapping": None},  # transformers would leave it out
)
_GLM = Decoder(
    "GlmForCausalLM",
    (151552, 4096, 13696, 40, 32, 2, 128, 131072),
    {
        "rms_norm_eps": 1.5625e-7,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
        "eos_token_id": [151329, 151336, 151338],
    },
    _glm,
)
_GRANITE = Decoder(
    "GraniteForCausalLM",
    (32000, 4096, 11008, 32, 32, None, None, 2048),
    {f"{name}_multiplier": 1 for name in ("embedding", "residual", "attention")}
    | {"logits_scaling": 1, "eos_token_id": 2},
    _granite,
    _granite_attention,
)
_GPT_OSS_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0} | {
    "truncate": False,
    "original_max_position_embeddings": 4096,
}

DECODERS = {
    "llama": Decoder(
        "LlamaForCausalLM",
        (32000, 4096, 11008, 32, 32, None, None, 2048),
        {"eos_token_id": 2},
        _biases,
    ),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": replace(
        _QWEN2,
        architecture="Qwen3ForCausalLM",
        sizes=(151936, 4096, 22016, 32, 32, 32, 128, 32768),
        options=lambda config: _biases(config) | {"qk_layernorm": True},
    ),
    "gemma": Decoder(
        "GemmaForCausalLM", (256000, 3072, 24576, 28, 16, 16, 256, 8192), _GEMMA, _gemma
    ),
    "gemma2": Decoder(
        "Gemma2ForCausalLM",
        (256000, 2304, 9216, 26, 8, 4, 256, 8192),
        _GEMMA2 | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        _gemma2,
        _gemma2_attention,
        lambda config, layer: layer % 2 == 0,
        _NAMES_WITH_NORMS_AFTER,
    ),
    "gemma3_text": _GEMMA3,
    "gemma3": replace(_GEMMA3, fixed=_GEMMA3.fixed | {"final_logit_softcapping": None}),
    "phi3": Decoder(
        "Phi3ForCausalLM",
        (32064, 3072, 8192, 32, 32, None, None, 4096),
        {
            "rms_norm_eps": 1e-5,
            "original_max_position_embeddings": 4096,
            "partial_rotary_factor": 1.0,
            "eos_token_id": 32000,
        },
        slides=_always,
        names=_NAMES | {"attention.qkv": "self_attn.qkv_proj"},
        fixed={"layer_types": None},
        scalings={"su": "longrope", "yarn": "longrope"},
    ),
    "granite": _GRANITE,
    "olmo2": Decoder(
        "Olmo2ForCausalLM",
        (50304, 4096, 11008, 32, 32, None, None, 2048),
        {"rms_norm_eps": 1e-5, "eos_token_id": 50279},
        _olmo2,
        names=_NAMES_WITH_NORMS_AFTER,
    ),
    "smollm3": Decoder(
        "SmolLM3ForCausalLM",
        (128256, 2048, 11008, 36, 16, 4, None, 32768),
        {"rope_theta": 2e6, "tie_word_embeddings": True, "eos_token_id": 128001},
        _biases,
        _smollm3_attention,
        _smollm3_slides,
    ),
    "glm": _GLM,
    "glm4": replace(
        _GLM,
        architecture="Glm4ForCausalLM",
        options=lambda config: _glm(config) | {"norm_position": "around"},
        names=_NAMES
        | {
            "attention_output_norm": "post_self_attn_layernorm",
            "mlp_output_norm": "post_mlp_layernorm",
        },
    ),
    "gpt2": Decoder(
        "GPT2LMHeadModel",
        (50257, 768, None, 12, 12, None, None, 1024),
        {
            "layer_norm_epsilon": 1e-5,
            "scale_attn_weights": True,
            "tie_word_embeddings": True,
            "eos_token_id": 50256,
        },
        _gpt2,
        _gpt2_attention,
        names={
            "vocab_embedding": "wte",
            "position_embedding": "wpe",
            "ln_f": "ln_f",
            "input_layernorm": "ln_1",
            "post_layernorm": "ln_2",
            "attention.qkv": "attn.c_attn",
            "attention.dense": "attn.c_proj",
        },
        keys={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "rms_norm_eps": "layer_norm_epsilon",
        },
    ),
    "mixtral": Decoder(
        "MixtralForCausalLM",
        _MISTRAL.sizes,
        {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "eos_token_id": 2},
        slides=_always,
        fixed={"layer_types": None},
    ),
    "qwen2_moe": Decoder(
        "Qwen2MoeForCausalLM",
        (151936, 2048, 5632, 24, 16, 16, None, 32768),
        _QWEN2.defaults | {"qkv_bias": True},
        _qwen2_moe,
        slides=_qwen2_moe_slides,
        restated=_without_empty_window,
    ),
    "qwen3_moe": Decoder(
        "Qwen3MoeForCausalLM",
        (151936, 2048, 6144, 24, 32, 4, None, 32768),
        {"sliding_window": 4096},
        lambda config: _biases(config) | _qwen_dense_layers(config) | {"qk_layernorm": True},
        slides=lambda config, layer: _is_windowed(config),
        fixed={"layer_types": None},
    ),
    "olmoe": Decoder(
        "OlmoeForCausalLM",
        (50304, 2048, 2048, 16, 16, None, None, 4096),
        {"rms_norm_eps": 1e-5, "eos_token_id": 50279},
        lambda config: _biases(config) | _norms_across_heads(config),
    ),
    "granitemoe": replace(_GRANITE, architecture="GraniteMoeForCausalLM"),
    "granitemoeshared": replace(_GRANITE, architecture="GraniteMoeSharedForCausalLM"),
    "glm4_moe": Decoder(
        "Glm4MoeForCausalLM",
        (151552, 4096, 10944, 46, 96, 8, None, 131072),
        {
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "first_k_dense_replace": 1,
            "num_nextn_predict_layers": 1,
        },
        _glm4_moe,
    ),
    "minimax_m2": Decoder(
        "MiniMaxM2ForCausalLM",
        (200064, 3072, 1536, 62, 48, 8, 128, 196608),
        {"rope_theta": 5e6, "partial_rotary_factor": 1.0, "eos_token_id": 200020},
        _norms_across_heads,
        restated=_with_rotary_share,
    ),
    "gpt_oss": Decoder(
        "GptOssForCausalLM",
        (201088, 2880, 2880, 36, 64, 8, 64, 131072),
        {
            "rms_norm_eps": 1e-5,
            "rope_theta": 1.5e5,
            "rope_parameters": _GPT_OSS_YARN,
            "attention_bias": True,
            "sliding_window": 128,
        },
        lambda config: _biases(config) | {"attention_sinks": True},
        slides=lambda config, layer: layer % 2 == 0,
    ),
}


def decoder_of(config: Config) -> Decoder:
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type in FAMILIES.keys() - DECODERS.keys():
        raise CheckpointError(
            f"model_type is {model_type!r}, whose whole model glulam does not implement; "
            "glulam.accelerate swaps the MLPs and experts inside transformers' own model, and "
            "load_mlp reads those of one layer"
        )
    if not isinstance(model_type, str) or model_type not in DECODERS:
        raise CheckpointError(
            f"model_type is {model_type!r}, whose whole model glulam does not implement; it has "
            f"{', '.join(sorted(DECODERS))}, and register_family adds one that is like these"
        )
    return DECODERS[model_type]


def register_family(model_type: str, *, like: str) -> None:
    """Read checkpoints of `model_type` as those of the family `like`.

    The caller vouches that the two have the same config keys, tensors and mathematics. A
    family that glulam knows only as a block keeps its MLP, and gets the rest of the model.
    """
    if not isinstance(model_type, str) or not model_type:
        raise ArgumentError(f"model_type must be the name in a config, not {model_type!r}")
    if not isinstance(like, str) or like not in FAMILIES:
        raise unknown("family", like, FAMILIES)
    family, decoder = replace(FAMILIES[like], is_registered=True), DECODERS.get(like)
    known = FAMILIES.get(model_type), DECODERS.get(model_type)
    completes = decoder and known[1] in (None, decoder)
    if known[0] and known != (family, decoder) and not completes:
        raise ArgumentError(f"{model_type} is a family already")
    FAMILIES.setdefault(model_type, family)
    if decoder:
        DECODERS[model_type] = decoder
