"""A small seeded transformers model of each family that `load_model` reads, and of each variant."""

import copy

import pytest
import torch

VOCABULARY, WINDOW, LIMIT = 101, 5, 16
"""A sequence of more than `LIMIT` tokens is past every window and every rotary scaling's limit."""

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
_GPT2_SIZES = {
    "vocab_size": VOCABULARY,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 256,
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ORIGINAL = {"original_max_position_embeddings": LIMIT}
_WINDOWED = {"sliding_window": WINDOW, "use_sliding_window": True}
_GEMMA2 = {"sliding_window": WINDOW, "head_dim": 32, "query_pre_attn_scalar": 24}
_GEMMA3 = _GEMMA2 | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    },
}


def _rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


def _longrope(pairs, **parameters):
    short, long = ([1 + step * pair for pair in range(pairs)] for step in (0.1, 1.5))
    return _rope("longrope", short_factor=short, long_factor=long, **_ORIGINAL, **parameters)


VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama-linear": ("llama", _rope("linear", factor=4.0)),
    "llama-dynamic": ("llama", _rope("dynamic", factor=4.0) | {"max_position_embeddings": LIMIT}),
    "llama-llama3": (
        "llama",
        _rope("llama3", factor=16.0, low_freq_factor=1.0, high_freq_factor=4.0, **_ORIGINAL),
    ),
    "llama-yarn": ("llama", _rope("yarn", factor=16.0, **_ORIGINAL)),
    "llama-longrope": ("llama", _longrope(8, factor=16.0)),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "ministral": (
        "ministral",
        {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2": ("qwen2", _WINDOWED | {"max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "gemma": ("gemma", {"head_dim": 32, "num_key_value_heads": 1}),
    "gemma2": ("gemma2", _GEMMA2 | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-multimodal": ("gemma3", _GEMMA3),
    "phi3": ("phi3", {"sliding_window": WINDOW, "original_max_position_embeddings": 256}),
    "phi3-longrope": ("phi3", _longrope(6, partial_rotary_factor=0.75) | _ORIGINAL),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "attention_multiplier": 0.1,
            "logits_scaling": 2.0,
        },
    ),
    "olmo2": ("olmo2", {}),
    "smollm3": ("smollm3", _WINDOWED | {"no_rope_layer_interval": 2}),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80}),
}
"""Each variant's `model_type` and settings."""


def family_model(variant="llama", **changes):
    """In float32 and eval mode, with eager attention, which alone applies soft caps."""
    transformers = pytest.importorskip("transformers")
    model_type, settings = copy.deepcopy(VARIANTS[variant])
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    settings = (_GPT2_SIZES if model_type == "gpt2" else _SIZES) | _TOKENS | settings | changes
    auto = transformers.AutoModelForCausalLM
    if model_type == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        settings = {"text_config": settings, "vision_config": vision | {"num_hidden_layers": 1}}
        auto = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = auto.from_config(config, attn_implementation="eager").eval()
        for parameter in model.parameters():
            if parameter.ndim == 1:  # a norm's weight or a bias, which would be all ones or zeros
                parameter.data.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.data.normal_(std=min(parameter.shape) ** -0.5)
    return model


def token_ids(batch=2, length=2 * LIMIT, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, vocabulary, (batch, length), generator=generator)


@torch.no_grad()
def their_logits(model, ids):
    """From a copy, since a dynamic rotary scaling remembers the longest sequence that it saw."""
    return copy.deepcopy(model)(input_ids=ids, use_cache=False).logits
