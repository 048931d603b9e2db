"""TensorRT-LLM's plugin options. They are recorded and saved, and change nothing in an engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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


class PluginConfig:
    """Options are set as attributes, or with the methods in `SETTERS`, which return the config."""

    def __init__(self) -> None:
        vars(self).update({option: False for option, _ in SETTERS.values()})
        self.nccl_plugin = self.use_custom_all_reduce = self.paged_kv_cache = False
        self.tokens_per_block = 0

    def __getattr__(self, method: str) -> Callable[..., PluginConfig]:
        if method not in SETTERS:
            raise AttributeError(f"plugin_config has no {method!r}; it has {', '.join(SETTERS)}")
        option, default = SETTERS[method]

        def setter(dtype: Any = default, **options: Any) -> PluginConfig:
            vars(self).update({option: dtype, **options})
            return self

        return setter

    def set_nccl_plugin(
        self, dtype: str = "float16", use_custom_all_reduce: bool = False
    ) -> PluginConfig:
        vars(self).update(nccl_plugin=dtype, use_custom_all_reduce=use_custom_all_reduce)
        return self

    def enable_paged_kv_cache(self, tokens_per_block: int = 64) -> PluginConfig:
        vars(self).update(paged_kv_cache=True, tokens_per_block=tokens_per_block)
        return self
