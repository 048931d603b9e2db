"""A small seeded transformers model of each family that `load_model` reads, and of each variant."""

import copy
import functools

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
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_NARROW = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_DEEPSEEK = {"n_routed_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_DEEPSEEK |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
_DEEPSEEK |= {"first_k_dense_replace": 1}
_CLAMPED = {"swiglu_alpha": 1.3, "swiglu_limit": 1.5}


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
    "granite": ("granite", _GRANITE),
    "olmo2": ("olmo2", {}),
    "smollm3": ("smollm3", _WINDOWED | {"no_rope_layer_interval": 2}),
    "glm": ("glm", {}),
    "glm4": ("glm4", {}),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80}),
    "mixtral": ("mixtral", _EXPERTS | {"sliding_window": WINDOW}),
    "qwen2-moe": (
        "qwen2_moe",
        _NARROW | _WINDOWED | {"shared_expert_intermediate_size": 80, "decoder_sparse_step": 2},
    ),
    "qwen3-moe": ("qwen3_moe", _NARROW | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "olmoe": ("olmoe", _EXPERTS),
    "granite-moe": ("granitemoe", _EXPERTS | _GRANITE | {"tie_word_embeddings": True}),
    "granite-moe-shared": ("granitemoeshared", _EXPERTS | {"shared_intermediate_size": 80}),
    "glm4-moe": ("glm4_moe", _DEEPSEEK | {"use_qk_norm": True, "attention_bias": True}),
    "minimax-m2": ("minimax_m2", _EXPERTS | {"rotary_dim": 8}),
    "gpt-oss": ("gpt_oss", _EXPERTS | _CLAMPED | {"sliding_window": WINDOW}),
}
"""Each variant's `model_type` and settings."""

_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "num_key_value_heads": 4, "n_shared_experts": 2}
_LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_M3 = {"dense_intermediate_size": 48, "shared_intermediate_size": 80, "rotary_dim": 8}
_M3 |= _EXPERTS | _CLAMPED | {"mlp_layer_types": ["dense", "sparse"]}
ONLY_BLOCKS = {
    "deepseek-v2": ("deepseek_v2", _DEEPSEEK | _LATENT | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", _DEEPSEEK | _LATENT),
    "minimax-m3": ("minimax_m3_vl_text", _M3),
    "minimax-m3-multimodal": ("minimax_m3_vl", _M3),
    "llama4": (
        "llama4_text",
        _EXPERTS | {"intermediate_size_mlp": 48, "interleave_moe_layer_step": 2},
    ),
}
"""The same, for families with experts whose attention we lack."""

SPARSE = [name for name, x in (VARIANTS | ONLY_BLOCKS).items() if "num_experts_per_tok" in x[1]]


def family_model(variant="llama", **changes):
    """In float32 and eval mode, with eager attention, which alone applies soft caps."""
    transformers = pytest.importorskip("transformers")
    model_type, settings = copy.deepcopy((VARIANTS | ONLY_BLOCKS)[variant])
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    settings = (_GPT2_SIZES if model_type == "gpt2" else _SIZES) | _TOKENS | settings | changes
    if model_type == "gpt_oss" and not hasattr(transformers.GptOssConfig, "swiglu_limit"):
        del settings["swiglu_alpha"], settings["swiglu_limit"]  # transformers 5.17 ignores them
    auto = transformers.AutoModelForCausalLM
    if variant.endswith("multimodal"):
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        settings = {"text_config": settings, "vision_config": vision | {"num_hidden_layers": 1}}
        settings |= {"projector_hidden_size": 16} if model_type == "minimax_m3_vl" else {}
        auto = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = auto.from_config(config, attn_implementation="eager").eval()
        corrections = (x for name, x in model.named_buffers() if "correction" in name)
        for parameter in (*model.parameters(), *corrections):
            if parameter.ndim == 1:  # a norm's weight or a bias, which would be all ones or zeros
                parameter.data.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.data.normal_(std=_width(parameter) ** -0.5)
    return model


def _width(weight):
    """Of a router, or of all the experts' weights, the few experts are no width."""
    return min((size for size in weight.shape if size > 9), default=min(weight.shape))


def their_blocks(model):
    """transformers' own MLP or block of experts of each layer, as a function of [1, T, H]."""

    def block(layer, x):
        names = "mlp", "block_sparse_moe", "feed_forward", "shared_mlp"
        results = (getattr(layer, name)(x) for name in names if getattr(layer, name, None))
        return sum((y[0] if isinstance(y, tuple) else y).view(x.shape) for y in results)

    layers = (x for x in model.modules() if hasattr(x, "input_layernorm"))
    return [functools.partial(block, layer) for layer in layers]


def token_ids(batch=2, length=2 * LIMIT, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, vocabulary, (batch, length), generator=generator)


@torch.no_grad()
def their_logits(model, ids):
    """From a copy, since a dynamic rotary scaling remembers the longest sequence that it saw."""
    return copy.deepcopy(model)(input_ids=ids, use_cache=False).logits
