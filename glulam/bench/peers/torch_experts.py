"""Experts from `torch._grouped_mm`, which has no product of quantized blocks."""

from __future__ import annotations

from functools import partial

import torch

from glulam.bench.cases import Function
from glulam.bench.experts import Experts, swiglu
from glulam.bench.peers.mlp import compiled

Tensor = torch.Tensor


def _experts(fc: Tensor, proj: Tensor, top_k: int, x: Tensor, logits: Tensor) -> Tensor:
    best, experts = logits.topk(top_k)
    experts, pairs = experts.flatten().int().sort()
    each = torch.arange(len(fc), dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(experts, each, right=True).int()
    inner = swiglu(torch._grouped_mm(x[pairs // top_k], fc.mT, ends))
    rows = torch._grouped_mm(inner, proj.mT, ends)
    places = torch.empty_like(pairs).scatter(0, pairs, torch.arange(len(pairs), device=x.device))
    return (rows[places.view_as(best)] * best.softmax(-1)[..., None]).sum(1).to(x.dtype)


def grouped_mm(block: Experts, compile: bool = False) -> Function:
    weights = block.exact.fc.weight.data, block.exact.proj.weight.data
    return partial(compiled(_experts) if compile else _experts, *weights, block.case.top_k)
