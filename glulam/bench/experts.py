"""A seeded block of experts, which is timed from its router's logits on."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from glulam.bench.cases import FLOAT, Case, seeded_normal
from glulam.builder import build
from glulam.functional.experts import route
from glulam.layers import MOE, MoeConfig
from glulam.runtime.engine import Engine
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


@dataclass
class Experts:
    """A case's block in bfloat16, with inputs and logits for its most tokens."""

    case: Case
    exact: MOE
    x: Tensor
    routings: list[Tensor]

    @cached_property
    def layer(self) -> FromLogits:
        """The block in the case's scheme, which must not be a static one."""
        scheme = self.case.scheme
        return FromLogits(self.exact if scheme == FLOAT else quantize_model(self.exact, scheme))

    def engine(self) -> Engine:
        example = self.x.to("meta"), self.routings[0].to("meta")
        shapes = ({0: torch.export.Dim("tokens", max=max(len(self.x), 2))},) * 2
        return build(self.layer, backend="triton", example=example, dynamic_shapes=shapes)

    def gate_first(self, interleaved: bool) -> Tensor:
        """A copy of `fc`'s weight with the gate's rows first: in each pair of rows, or of all."""
        halves = self.exact.fc.weight.data.chunk(2, 1)[::-1]
        return torch.stack(halves, 2 if interleaved else 1).flatten(1, 2)

    def reference(self, x: Tensor) -> Tensor:
        """The unquantized result of the last routing, in float32."""
        best, experts = self.routings[-1][: len(x)].topk(self.exact.top_k)
        shares, y = best.softmax(-1), torch.zeros_like(x, dtype=torch.float32)
        for expert in experts.unique():
            rows, slots = (experts == expert).nonzero().T
            fc, proj = (part.weight[expert].float() for part in (self.exact.fc, self.exact.proj))
            y[rows] += shares[rows, slots, None] * (swiglu(x[rows].float() @ fc.T) @ proj.T)
        return y

    def experts_used(self, tokens: int) -> float:
        """By one call, on average."""
        chosen = (logits[:tokens].topk(self.exact.top_k).indices for logits in self.routings)
        return statistics.mean(len(experts.unique()) for experts in chosen)


def swiglu(merged: Tensor) -> Tensor:
    linear, gate = merged.chunk(2, -1)
    return torch.nn.functional.silu(gate) * linear


def make_experts(case: Case, device: torch.device) -> Experts:
    normal, tokens = seeded_normal(device), max(case.tokens)
    config = MoeConfig(case.experts, top_k=case.top_k)
    with torch.device("meta"):
        exact = MOE(config, case.hidden, case.ffn, "swiglu", bias=False, dtype=FLOAT)
    exact.requires_grad_(False)
    for weight in (exact.router.weight, exact.fc.weight, exact.proj.weight):
        weight.value = normal(*weight.shape, deviation=weight.shape[-1] ** -0.5).to(weight.dtype)
    odds, popular = torch.ones(case.experts, device=device), -(-case.experts // 10)
    if case.skewed:
        odds[:popular] = case.experts / popular - 1
    generator = torch.Generator(device).manual_seed(1)
    waits = odds.new_empty(tokens, case.experts).exponential_(generator=generator)
    routings = [(odds / waits).log().roll(turn * case.top_k, -1) for turn in range(_TURNS)]
    return Experts(case, exact, normal(tokens, case.hidden), routings)
