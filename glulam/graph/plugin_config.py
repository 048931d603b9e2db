"""TensorRT-LLM's plugin options. They are recorded and saved, and change nothing in an engine.

Those by which a model's code chooses its path read as off while a network is being recorded, so
that it takes the path without plugins.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, Self

_PLUGINS = (
    "bert_attention",
    "gemm",
    "gpt_attention",
    "identity",
    "layernorm",
    "layernorm_quantization",
    "lookup",
    "lora",
    "rmsnorm",
    "rmsnorm_quantization",
    "smooth_quant_gemm",
    "weight_only_groupwise_quant_matmul",
    "weight_only_quant_matmul",
)

SETTERS: dict[str, tuple[str, Any]] = {
    **{f"set_{name}_plugin": (f"{name}_plugin", "float16") for name in _PLUGINS},
    "set_quantize_per_token_plugin": ("quantize_per_token_plugin", True),
    "set_quantize_tensor_plugin": ("quantize_tensor_plugin", True),
    "set_context_fmha": ("context_fmha_type", 1),
    "enable_mmha_multi_block_mode": ("multi_block_mode", True),
    "enable_qk_half_accum": ("attention_qk_half_accumulation", True),
    "enable_remove_input_padding": ("remove_input_padding", True),
}
"""Each method, with the option that it sets and the value that it sets by default."""

_LATER_PLUGINS = """dora fp8_rowwise_gemm gemm_allreduce gemm_swiglu low_latency_gemm
low_latency_gemm_swiglu mamba_conv1d moe qserve_gemm"""
_SWITCHES = """bert_attention_plugin gemm_plugin gpt_attention_plugin lora_plugin paged_kv_cache
remove_input_padding use_custom_all_reduce bert_context_fmha_fp32_acc context_fmha enable_xqa
fuse_fp4_quant manage_weights multiple_profiles norm_quant_fusion paged_state pp_reduce_scatter
reduce_fusion smooth_quant_plugins streamingllm use_fp8_context_fmha use_fused_mlp
use_paged_context_fmha user_buffer"""

_PATHS: dict[str, Any] = {
    **dict.fromkeys(f"{name}_plugin" for name in _LATER_PLUGINS.split()),
    **dict.fromkeys(_SWITCHES.split(), False),
    "tokens_per_block": 0,
}
"""The options that choose a path, each with its value when it is off."""

_OFF = {option: False for option, _ in SETTERS.values()} | {"nccl_plugin": False} | _PATHS


class ContextFMHAType(IntEnum):
    disabled = 0
    enabled = 1
    enabled_with_fp32_acc = 2


class PluginConfig:
    """Options are set as attributes, or with the methods in `SETTERS`, which return the config."""

    def __init__(self, **options: Any) -> None:
        vars(self).update(_OFF, dtype="float16")
        vars(self).update(options)

    def __getattribute__(self, name: str) -> Any:
        from glulam.graph.network import current  # that module imports this one

        if name in _PATHS and current.network is not None:
            return _PATHS[name]
        return super().__getattribute__(name)

    def __getattr__(self, method: str) -> Callable[..., PluginConfig]:
        if method not in SETTERS:
            raise AttributeError(f"plugin_config has no {method!r}; it has {', '.join(SETTERS)}")
        option, default = SETTERS[method]

        def setter(dtype: Any = default, **options: Any) -> PluginConfig:
            vars(self).update({option: dtype, **options})
            return self

        return setter

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        """As on TensorRT-LLM's command line, a value may be "enable" or "disable"."""
        options = {name: True if x == "enable" else x for name, x in config.items()}
        return cls(**{name: x for name, x in options.items() if x != "disable"})

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_legacy_setting(self) -> None:
        """Turn everything off."""
        vars(self).update(_OFF)

    def set_nccl_plugin(
        self, dtype: str = "float16", use_custom_all_reduce: bool = False
    ) -> PluginConfig:
        vars(self).update(nccl_plugin=dtype, use_custom_all_reduce=use_custom_all_reduce)
        return self

    def enable_paged_kv_cache(self, tokens_per_block: int = 64) -> PluginConfig:
        vars(self).update(paged_kv_cache=True, tokens_per_block=tokens_per_block)
        return self
