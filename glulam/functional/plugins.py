"""The functions of TensorRT-LLM's plugins. Model files import them even where they call none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from glulam.errors import ArgumentError


def _refused(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **keywords: Any) -> NoReturn:
        raise ArgumentError(f"{name} is a plugin of TensorRT-LLM, and glulam has none; {advice}")

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


send = _refused("send", "use tensor parallelism, with pp_size=1")
recv = _refused("recv", "use tensor parallelism, with pp_size=1")
cp_split_plugin = _refused("cp_split_plugin", "use tensor parallelism, with cp_size=1")
gpt_attention = _refused("gpt_attention", "use layers.Attention")
bert_attention = _refused("bert_attention", "use layers.BertAttention")
lora_plugin = _refused("lora_plugin", "use glulam.apply_lora")
dora_plugin = _refused("dora_plugin", "use glulam.apply_lora")
gemm_swiglu = _refused("gemm_swiglu", "use layers.GatedMLP, which the backends fuse")
low_latency_gemm_swiglu = _refused("low_latency_gemm_swiglu", "use layers.GatedMLP")
low_latency_gemm = _refused("low_latency_gemm", "use matmul")
gemm_allreduce = _refused("gemm_allreduce", "use layers.RowLinear")
mamba_conv1d = _refused("mamba_conv1d", "use conv1d")
selective_scan = _refused("selective_scan", "state-space layers cannot be built")
rg_lru = _refused("rg_lru", "recurrent layers cannot be built")
cuda_stream_sync = _refused("cuda_stream_sync", "an engine runs on one stream, so leave it out")
