"""SGLang's fused kernel for experts, in bfloat16 and in FP8 blocks."""

from __future__ import annotations

import functools
import json
from functools import partial
from pathlib import Path
from typing import Any

import torch

from glulam.bench.cases import FLOAT, Function
from glulam.bench.experts import Experts
from glulam.bench.peers.sglang_alone import EXPERTS, compile_together, sglang_module
from glulam.quantization.formats import FP8_128X128
from glulam.quantization.rounding import rounded

Tensor = torch.Tensor

_FLOAT_TABLES = {
    768: "E=128,N=768,device_name=NVIDIA_H200.json",
    1280: "E=128,N=1280,device_name=NVIDIA_H100_80GB_HBM3.json",
    14336: "E=8,N=14336,device_name=NVIDIA_H200.json",
}
_FP8_TABLE = "E=128,N=768,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128, 128].json"
"""SGLang takes a table of tiles only for its very shape and card. These are the nearest ones."""


@functools.cache
def _kernels(device: torch.device) -> Any:
    """Two kernels come from the large sgl_kernel package. SGLang has its own version of each."""
    package, align = sglang_module(EXPERTS), sglang_module("sglang.kernels.ops.moe.moe_align")
    sorting, main = sglang_module(f"{EXPERTS}.moe_align_block_size"), package.fused_moe
    sorting.sgl_moe_align_block_size = lambda *given: align.moe_align_block_size(*given[:-1])
    main.moe_sum_reduce = main.moe_sum_reduce_triton
    x = torch.zeros(1, 2048, dtype=torch.bfloat16, device=device)
    chosen = torch.zeros(1024, 8, dtype=torch.int32, device=device)
    compile_together(
        *(partial(sorting.moe_align_block_size, ids, 16, 128) for ids in (chosen[:16], chosen)),
        partial(main.silu_and_mul, x),
        partial(main.per_token_group_quant, x),
    )
    return package


def _table(package: Any, scheme: str, ffn: int) -> dict[int, Any]:
    """The tiles for each token count, as tuned for the newest Triton."""
    nearest = min(_FLOAT_TABLES, key=lambda size: abs(size - ffn))
    name = _FLOAT_TABLES[nearest] if scheme == FLOAT else _FP8_TABLE
    paths = (folder / name for folder in Path(package.__file__).with_name("configs").iterdir())
    table = json.loads(max(filter(Path.exists, paths)).read_text())
    return {int(tokens): tiles for tokens, tiles in table.items()}


def _in_fp8(weights: Tensor) -> list[Tensor]:
    """The codes and the scales."""
    experts = (rounded(weight, FP8_128X128).values() for weight in weights)
    return [torch.stack(parts) for parts in zip(*experts, strict=True)]


def sglang(block: Experts, tuned: bool = False, fused: bool = False) -> Function:
    """As shipped, or `tuned` by the nearest table. `fused` turns on its activation's epilogue."""
    case, package = block.case, _kernels(block.x.device)
    choose = sglang_module("sglang.kernels.ops.moe.moe_fused_gate").moe_fused_gate
    fc, proj = block.gate_first(interleaved=fused), block.exact.proj.weight.data
    options: dict[str, Any] = {"filter_expert": False, "fuse_swiglu_interleaved": fused}
    if case.scheme != FLOAT:
        (fc, options["w1_scale"]), (proj, options["w2_scale"]) = _in_fp8(fc), _in_fp8(proj)
        options |= {"use_fp8_w8a8": True, "block_shape": [128, 128]}
    table = _table(package, case.scheme, case.ffn) if tuned else {0: None}

    def experts(x: Tensor, logits: Tensor) -> Tensor:
        shares, chosen = choose(logits, None, case.top_k, "softmax")
        with package.override_config(table[min(table, key=lambda tokens: abs(tokens - len(x)))]):
            return package.fused_moe.fused_experts_impl(x, fc, proj, shares, chosen, **options)

    return experts
