"""The MLP on others' products of symmetric INT4 weights, with the very codes and scales of ours.

Each peer makes a linear from codes [N, K / 2], as we pack them, and scales [K / 128, N].
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch

from glulam.bench.cases import Block, Function
from glulam.bench.peers.mlp import compiled, gated
from glulam.bench.peers.sglang_alone import compile_together, sglang_module

Tensor = torch.Tensor

_GROUP = 128
_UINT4_LESS_8 = SimpleNamespace(id=(4 << 8) + (8 << 17) + (1 << 50))
"""Marlin's name for the codes. Its fields are the bits, the bias, and IEEE's kind of NaN."""


def mlp(linear: Callable[[Tensor, Tensor], Function], block: Block) -> Function:
    """`fc` and `gate` are one product, and the activation is torch.compile's."""

    def joined(*layers: torch.nn.Module) -> Function:
        codes, scales = (
            torch.cat([layer.get_parameter(name).data for layer in layers])
            for name in ("weight", "weights_scaling_factor")
        )
        return linear(codes, scales.T.to(torch.bfloat16).contiguous())

    merged, proj = joined(block.layer.fc, block.layer.gate), joined(block.layer.proj)
    activation = compiled(gated)
    return lambda x: proj(activation(merged(x)))


def _as_gptq(codes: Tensor) -> Tensor:
    return codes.view(torch.int32).T.contiguous()


def marlin(codes: Tensor, scales: Tensor) -> Function:
    """SGLang's copy of it, with the float32 reduction that SGLang asks for."""
    products = sglang_module("sglang.kernels.ops.gemm.gptq_marlin")
    layout = sglang_module("sglang.kernels.ops.quantization.gptq_marlin_repack")
    compile_together(
        partial(products._jit_gptq_marlin_module, scales.dtype),
        layout._jit_gptq_marlin_repack_module,
    )
    outputs, inputs, words = len(codes), 2 * codes.shape[1], _as_gptq(codes)
    weight = layout.gptq_marlin_repack(words, words.new_empty(0), inputs, outputs, 4)
    scales = scales.unflatten(1, (-1, 8, 8)).mT.flatten(1)
    locks = words.new_zeros(torch.cuda.get_device_properties().multi_processor_count)
    operands = None, weight, scales, None, None, None, None, locks, _UINT4_LESS_8
    product = partial(products.gptq_marlin_gemm, use_fp32_reduce=True)
    return lambda x: product(x, *operands, len(x), outputs, inputs)


def humming(codes: Tensor, scales: Tensor) -> Function:
    os.environ.setdefault("HUMMING_COMPILER", "nvcc")
    format = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP}
    layer = importlib.import_module("humming.layer").HummingLayer(
        len(codes), 2 * codes.shape[1], format, torch_dtype=scales.dtype
    )
    layer.to(codes.device).load_from_tensors({"qweight": _as_gptq(codes), "scales": scales})
    layer.transform()
    return layer


def mslk(codes: Tensor, scales: Tensor) -> Function:
    """Its codes are in two's complement."""
    importlib.import_module("mslk")
    weight, scales = torch.ops.mslk.preshuffle_i4((codes ^ 0x88).view(torch.int8), scales)
    offsets = torch.zeros_like(scales)
    return lambda x: torch.ops.mslk.bf16i4bf16_shuffled(x, weight, scales, offsets)


def tinygemm(codes: Tensor, scales: Tensor) -> Function:
    """It has the even column in the high half of a byte, and an offset beside each scale."""
    weight = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)
    with_offsets = torch.stack([scales, torch.zeros_like(scales)], -1)
    return lambda x: torch._weight_int4pack_mm(x, weight, _GROUP, with_offsets)
