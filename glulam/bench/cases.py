"""What is timed. The tests check the same cases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from glulam.layers import GatedMLP
from glulam.quantization.schemes import SCHEMES
from glulam.transforms.quantize import quantize_model

Function: TypeAlias = Callable[..., torch.Tensor]

FLOAT = "bfloat16"
TOKENS = (1, 16, 128, 1024, 8192)


def bits_of(scheme: str) -> int:
    """Those of one weight's code."""
    return 16 if scheme == FLOAT else SCHEMES[scheme].weight.parts["codes"].bits


@dataclass(frozen=True)
class Case:
    """A gated SiLU MLP without bias, in a scheme or in bfloat16, at several token counts.

    With `experts`, each token goes to `top_k` such MLPs. If `skewed`, a tenth of those have half
    of the odds of being drawn.
    """

    scheme: str
    ffn: int = 14336
    hidden: int = 4096
    tokens: tuple[int, ...] = TOKENS
    experts: int = 0
    top_k: int = 1
    skewed: bool = False

    def __str__(self) -> str:
        routing = f", {self.top_k} of {self.experts} experts" + ", skewed" * self.skewed
        return f"{self.scheme} H={self.hidden} F={self.ffn}" + routing * bool(self.experts)

    @property
    def weight_count(self) -> int:
        return 3 * self.hidden * self.ffn

    @property
    def weight_bytes(self) -> int:
        return self.weight_count * bits_of(self.scheme) // 8


_COMPARED = (FLOAT, "fp8", "fp8_rowwise", "int8", "fp8_block")

SUITES = {
    "main": (*map(Case, _COMPARED), Case(FLOAT, 1792), Case("fp8", 1792)),
    "widened": (Case("mxfp8"), Case("int8_weight_only")),
    "four-bit": tuple(Case(name) for name, scheme in SCHEMES.items() if scheme.is_packed),
    "untuned": tuple(
        case
        for scheme in _COMPARED
        for case in (
            Case(scheme, 18944, 3584, (3, 48, 300, 3000)),
            Case(scheme, 3584, 8192, (3, 48, 300, 3000)),
            Case(scheme, 13824, 5120, (6, 40, 200, 1500)),
        )
    ),
}
"""F=1792 is one rank of eight. The model that ranks tiles was fitted on no "untuned" shape."""

EXPERTS = tuple(
    Case(scheme, ffn, hidden, TOKENS, experts, top_k, skewed)
    for scheme, skewed in ((FLOAT, False), ("fp8_block", False), (FLOAT, True))
    for hidden, ffn, experts, top_k in (
        (2048, 768, 128, 8),
        (4096, 14336, 8, 2),
        (4096, 1408, 128, 8),
    )
)
"""The blocks of Qwen3-30B-A3B, Mixtral-8x7B and GLM-4.5-Air."""


class Block(NamedTuple):
    """A case's seeded layer in bfloat16 and in its scheme, and an input for its most tokens."""

    case: Case
    exact: GatedMLP
    layer: GatedMLP
    x: torch.Tensor

    def reference(self, x: torch.Tensor) -> torch.Tensor:
        """The unquantized result in float32."""
        fc, gate, proj = (m.weight.float() for m in self.exact.named_linears().values())
        return (torch.nn.functional.silu(x.float() @ fc.T) * (x.float() @ gate.T)) @ proj.T


def seeded_normal(device: torch.device) -> Function:
    """It gives bfloat16 values of a shape, made on `device`, and the same ones in every process."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, deviation: float = 1.0) -> torch.Tensor:
        values = torch.empty(shape, device=device, dtype=torch.bfloat16)
        return values.normal_(std=deviation, generator=generator)

    return normal


def make_block(case: Case, device: torch.device) -> Block:
    normal = seeded_normal(device)
    with torch.device("meta"):
        exact = GatedMLP(case.hidden, case.ffn, "silu", bias=False, dtype=FLOAT)
    for linear in exact.requires_grad_(False).named_linears().values():
        linear.weight.value = normal(*linear.weight.shape, deviation=linear.in_features**-0.5)
    x = normal(max(case.tokens), case.hidden)
    layer = exact if case.scheme == FLOAT else quantize_model(exact, case.scheme, [x])
    if bits_of(case.scheme) == 4:  # whose rounding would hide any fault of the kernel's
        for name, linear in layer.named_linears().items():
            exact.named_linears()[name].weight.value = linear.dequantized()
    return Block(case, exact, layer, x)
