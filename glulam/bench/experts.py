"""A block of experts from its router's logits on, as we and as `torch._grouped_mm` compute it."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch

from glulam.bench.cases import FLOAT, Case
from glulam.builder import build
from glulam.functional.experts import route
from glulam.layers import MOE, MoeConfig
from glulam.transforms.quantize import quantize_model

Tensor = torch.Tensor

_TURNS = 4
"""Routings that a graph walks. Each moves a token on to other experts, which are not in L2."""


class FromLogits(torch.nn.Module):
    def __init__(self, moe: MOE) -> None:
        super().__init__()
        self.moe = moe

    def forward(self, x: Any, logits: Any) -> Any:
        return self.moe.mix(x, *route(logits, self.moe.top_k, self.moe.routing))


class Experts(NamedTuple):
    """A case's seeded block in bfloat16 and in its scheme, with inputs for its most tokens."""

    exact: MOE
    layer: FromLogits
    x: Tensor
    routings: list[Tensor]

    def reference(self, x: Tensor) -> Tensor:
        """The unquantized result of the last routing, in float32."""
        best, experts = self.routings[-1][: len(x)].topk(self.exact.top_k)
        shares, y = best.softmax(-1), torch.zeros_like(x, dtype=torch.float32)
        for expert in experts.unique():
            rows, slots = (experts == expert).nonzero().T
            fc, proj = (part.weight[expert].float() for part in (self.exact.fc, self.exact.proj))
            y[rows] += shares[rows, slots, None] * (_gated(x[rows].float() @ fc.T) @ proj.T)
        return y

    def experts_used(self, tokens: int) -> float:
        """By one call, on average."""
        chosen = (logits[:tokens].topk(self.exact.top_k).indices for logits in self.routings)
        return statistics.mean(len(experts.unique()) for experts in chosen)

    def contenders(self, skip: Collection[str]) -> dict[str, list[Callable[[Tensor], Tensor]]]:
        """The peers are in bfloat16 whatever the scheme, as torch has no such product of blocks."""
        torch.compiler.reset()
        example = self.x.to("meta"), self.routings[0].to("meta")
        shapes = ({0: torch.export.Dim("tokens", max=max(len(self.x), 2))},) * 2
        weights = self.exact.fc.weight.data, self.exact.proj.weight.data, self.exact.top_k
        compiled = torch.compile(grouped_mm, dynamic=False, fullgraph=True)
        found: dict[str, Callable[..., Tensor]] = {
            "triton": build(self.layer, backend="triton", example=example, dynamic_shapes=shapes),
            "eager": partial(grouped_mm, *weights),
            "torch.compile": partial(compiled, *weights),
        }
        return {
            name: [partial(_routed, function, logits) for logits in self.routings]
            for name, function in found.items()
            if name not in skip
        }


def _routed(function: Callable[..., Tensor], logits: Tensor, x: Tensor) -> Tensor:
    return function(x, logits[: len(x)])


def _gated(merged: Tensor) -> Tensor:
    linear, gate = merged.chunk(2, -1)
    return torch.nn.functional.silu(gate) * linear


def grouped_mm(fc: Tensor, proj: Tensor, top_k: int, x: Tensor, logits: Tensor) -> Tensor:
    best, experts = logits.topk(top_k)
    experts, pairs = experts.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(fc), device=x.device), right=True).int()
    inner = _gated(torch._grouped_mm(x[pairs // top_k], fc.mT, ends))
    rows = torch._grouped_mm(inner, proj.mT, ends)
    rows = torch.empty_like(rows).index_copy(0, pairs, rows).unflatten(0, best.shape)
    return (rows * best.softmax(-1)[..., None]).sum(1).to(x.dtype)


def make_experts(case: Case, device: torch.device) -> Experts:
    generator, tokens = torch.Generator(device).manual_seed(0), max(case.tokens)

    def normal(*shape: int, deviation: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=device, dtype=torch.bfloat16)
        return values.normal_(std=deviation, generator=generator)

    config = MoeConfig(case.experts, top_k=case.top_k)
    with torch.device("meta"):
        exact = MOE(config, case.hidden, case.ffn, "swiglu", bias=False, dtype=FLOAT)
    exact.requires_grad_(False)
    for weight in (exact.router.weight, exact.fc.weight, exact.proj.weight):
        weight.value = normal(*weight.shape, deviation=weight.shape[-1] ** -0.5).to(weight.dtype)
    odds, popular = torch.ones(case.experts, device=device), -(-case.experts // 10)
    if case.skewed:
        odds[:popular] = case.experts / popular - 1
    waits = odds.new_empty(tokens, case.experts).exponential_(generator=generator)
    routings = [(odds / waits).log().roll(turn * case.top_k, -1) for turn in range(_TURNS)]
    x = normal(tokens, case.hidden)
    layer = exact if case.scheme == FLOAT else quantize_model(exact, case.scheme, [x])
    return Experts(exact, FromLogits(layer), x, routings)
