"""Experts from OpenAI's triton_kernels. Importing this file needs Triton."""

import importlib

import torch
import triton
import triton.language as tl

from glulam.bench.cases import Function
from glulam.bench.experts import Experts

_PAIRS = 256


@triton.jit
def _swiglu(merged):
    """The package's own activation is gpt-oss's, which is another function."""
    gate, linear = tl.split(merged.reshape(merged.shape[0], merged.shape[1] // 2, 2))
    return linear * gate / (1 + tl.exp(-gate))


@triton.jit
def _look_up(pairs, shares, rows, sorted_shares, count, TOP_K: tl.constexpr, SIZE: tl.constexpr):
    """The token and the share of each sorted pair, in one launch where torch would take two."""
    places = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    inside = places < count
    pair = tl.load(pairs + places, inside)
    tl.store(rows + places, pair // TOP_K, inside)
    tl.store(sorted_shares + places, tl.load(shares + pair, inside), inside)


def _add_missing_names() -> None:
    """The package reads three names that Triton 3.6 lacks. None of them bears on an NVIDIA GPU."""
    for owner, name, value in (
        (tl.target_info, "is_hip_gfx1250", tl.target_info.is_hip_cdna4),
        (triton.JITFunction, "def_file_line_number", 1),
        (triton.JITFunction, "def_file_col_number", 1),
    ):
        if not hasattr(owner, name):
            setattr(owner, name, value)


def triton_kernels(block: Experts) -> Function:
    _add_missing_names()
    products, sums, tensors, router = (
        importlib.import_module(f"triton_kernels.{name}")
        for name in ("matmul", "reduce", "tensor", "topk")
    )
    fc, proj = block.gate_first(interleaved=True).mT, block.exact.proj.weight.data.mT
    swiglu = products.FusedActivation(products.FnSpecs("swiglu", _swiglu, (), reduction_n=2))
    top_k = block.case.top_k

    def experts(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        chosen, count = router.topk(logits, top_k), len(x) * top_k
        pairs = chosen.mask_metadata.col_sorted_indx
        groups = tensors.make_ragged_tensor_metadata(chosen.mask_metadata.col_sum, count)
        rows, shares = torch.empty_like(pairs), chosen.vals.new_empty(count)
        _look_up[(-(-count // _PAIRS),)](pairs, chosen.vals, rows, shares, count, top_k, _PAIRS)
        inner = products.matmul(x, fc, None, groups, gather_indx=rows, fused_activation=swiglu)
        parts = products.matmul(inner, proj, None, groups, scatter_indx=pairs, gammas=shares)
        return sums.reduce(parts.view(len(x), top_k, -1), 1)[0]

    return experts
