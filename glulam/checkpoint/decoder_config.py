"""A transformers config as an `LLaMAConfig`."""

from __future__ import annotations

import torch

from glulam.checkpoint.config import (
    MOST_CHANNELS,
    MOST_LAYERS,
    Config,
    describing,
    flag_in,
    number_in,
    refuse_others,
    section,
    size_in,
    without_nulls,
)
from glulam.checkpoint.decoders import SIZES, Decoder, decoder_of
from glulam.checkpoint.families import FAMILIES, text_config
from glulam.errors import CheckpointError
from glulam.models.llama import LLaMAConfig, LLaMADecoderLayer

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 1e4}
NULL_IS_NONE = (
    "attn_logit_softcapping",
    "eos_token_id",
    "final_logit_softcapping",
    "num_key_value_heads",
    "sliding_window",
)
"""For these, null does not stand for the family's default."""

_OUTER = "model_type", "eos_token_id", "tie_word_embeddings"
"""A multimodal model's own values of these come before those of its `text_config`."""

_FIXED: Config = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "clip_qkv": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "per_layer_config": {},
    "use_bidirectional_attention": False,
}


def settings_of(config: Config) -> Config:
    """The text model's settings with its family's defaults, from a config that has its nulls.

    `SIZES` are there under Llama's keys.
    """
    decoder, plain = decoder_of(config), without_nulls(config)
    given = text_config(plain) | {k: plain[k] for k in _OUTER if k in plain}
    refuse_others(given, _FIXED | decoder.fixed)
    given = decoder.restated(given)
    if decoder_of(text_config(plain)).architecture != decoder.architecture:
        raise CheckpointError(f"text_config is not that of a {config['model_type']} model")
    keys = {key: decoder.keys.get(key, key) for key in (*SIZES, "rms_norm_eps")}
    sizes = {keys[key]: size for key, size in zip(SIZES, decoder.sizes, strict=True) if size}
    nulls = (config.get("text_config") or config).keys() & NULL_IS_NONE
    defaults = {k: v for k, v in (_DEFAULTS | sizes | decoder.defaults).items() if k not in nulls}
    settings = defaults | given | {own: given[key] for key, own in keys.items() if key in given}
    for key in SIZES:
        if keys[key] in settings:
            most = MOST_LAYERS if key == "num_hidden_layers" else MOST_CHANNELS
            settings[key] = size_in(settings, keys[key], most)
    settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    return settings | {"rms_norm_eps": number_in(settings, keys["rms_norm_eps"])}


def llama_config(settings: Config, dtype: torch.dtype) -> LLaMAConfig:
    """The config for what `settings_of` gave.

    One layer of each kind is made on the meta device, so that a bad option is refused here.
    """
    decoder, family = decoder_of(settings), FAMILIES[settings["model_type"]]
    with describing("model"):
        options = decoder.options(settings | {"dtype": dtype})
        if options.get("position_embedding_type") != "learned_absolute":
            options |= _rotary(decoder, settings, _FULL)
        options |= {key: settings.get(key) for key in SIZES if key != "head_dim"}
        if family.experts:
            block = family.block_config(settings, settings["hidden_size"], dtype)
            options |= {"moe": block.moe, "moe_options": block.keywords}
        layers = _layer_options(decoder, settings)
        config = LLaMAConfig(
            architecture=decoder.architecture,
            model_type=settings["model_type"],
            dtype=dtype,
            head_size=settings["head_dim"],
            norm_epsilon=settings["rms_norm_eps"],
            hidden_act=family.hidden_act(settings),
            gated_mlp="gate" in family.linears,
            mlp_bias=family.has_bias(settings),
            mlp_options=family.options(settings) or None,
            layer_options=layers if any(layers) else None,
            tie_word_embeddings=flag_in(settings, "tie_word_embeddings"),
            **options,
        )
        kinds = {
            (*x, x.get("sliding_window"), config.has_experts(index)): index
            for index, x in enumerate(layers)
        }
        with torch.device("meta"):
            for index in kinds.values():
                LLaMADecoderLayer(config, index)
    return config


def _layer_options(decoder: Decoder, settings: Config) -> list[Config]:
    sliding: Config = {"sliding_window": size_in(settings, "sliding_window", 2**31 - 1)}
    if "rope_local_base_freq" in decoder.defaults:
        local = _rotary(decoder, settings, _SLIDING)
        sliding["rotary_embedding_base"] = local["rotary_base"]
        sliding["rotary_embedding_scaling"] = local["rotary_scaling"]
    kinds = _layer_types(decoder, settings)
    if _SLIDING in kinds and not sliding["sliding_window"]:
        raise CheckpointError(f"layer_types has {_SLIDING}, but there is no sliding_window")
    return [
        decoder.attention(settings, index) | (sliding if kind == _SLIDING else {})
        for index, kind in enumerate(kinds)
    ]


def _layer_types(decoder: Decoder, settings: Config) -> list[str]:
    count, slides = settings["num_hidden_layers"], decoder.slides
    if "layer_types" not in settings:
        return [_SLIDING if slides and slides(settings, i) else _FULL for i in range(count)]
    kinds, known = settings["layer_types"], (_FULL, _SLIDING) if slides else (_FULL,)
    if not isinstance(kinds, list) or len(kinds) != count:
        raise CheckpointError(f"layer_types must list {count} layers, not be {kinds!r:.80}")
    for kind in kinds:
        if kind not in known:
            raise CheckpointError(
                f"layer_types has {kind!r:.80}; this family has {', '.join(known)}"
            )
    return kinds


def _rope_parameters(decoder: Decoder, settings: Config, kind: str) -> Config:
    """One kind of layer's rotary settings, from `rope_parameters` or from the older keys."""
    old, new = section(settings, "rope_scaling"), section(settings, "rope_parameters")
    shared = {
        key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings
    }
    if "rope_local_base_freq" not in decoder.defaults:
        original = {k: v for k, v in settings.items() if k == "original_max_position_embeddings"}
        return shared | (old or new) | original
    if odd := new.keys() - {_FULL, _SLIDING}:
        raise CheckpointError(f"rope_parameters has {min(odd)!r}, which is no kind of layer")
    if kind == _SLIDING:
        return shared | {"rope_theta": settings["rope_local_base_freq"]} | section(new, kind)
    return shared | section(new, kind) | old


def _rotary(decoder: Decoder, settings: Config, kind: str) -> Config:
    """`LLaMAConfig`'s keywords for the rotary embedding. The layer refuses an unknown scaling."""
    given = {"partial_rotary_factor": 1} | _rope_parameters(decoder, settings, kind)
    base, share = number_in(given, "rope_theta"), number_in(given, "partial_rotary_factor")
    if "partial_rotary_factor" not in decoder.defaults:
        refuse_others(given, {"partial_rotary_factor": 1})
    name = str(given.pop("rope_type", given.pop("type", "default")))
    name, longest = decoder.scalings.get(name, name), settings["max_position_embeddings"]
    original = size_in(given, key := "original_max_position_embeddings") or longest
    for used in (
        key,
        "rope_theta",
        "partial_rotary_factor",
        "max_position_embeddings",
        "finetuned",
    ):
        given.pop(used, None)
    if name in ("llama3", "yarn", "longrope"):
        given[key] = original
    if name == "yarn":
        given.setdefault("factor", longest / original)
    return {
        "rotary_base": base,
        "rotary_scaling": {"rope_type": name, **given} if given or name != "default" else None,
        "rotary_embedding_dim": int(settings["head_dim"] * share),
    }
