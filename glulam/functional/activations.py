"""The built-in activations. Each is computed in float32 and rounded once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from glulam.errors import unknown
from glulam.formula.gates import GateLayout
from glulam.functional.registry import Activation, add_activation, register_activation


@register_activation("identity")
def identity(x: Any) -> Any:
    return x


@register_activation("relu")
def relu(x: Any) -> Any:
    return x.relu()


@register_activation("tanh")
def tanh(x: Any) -> Any:
    return x.tanh()


@register_activation("sigmoid")
def sigmoid(x: Any) -> Any:
    return x.sigmoid()


@register_activation("silu", aliases=["swish"])
def silu(x: Any) -> Any:
    return x * x.sigmoid()


@register_activation("gelu_erf")
def gelu_erf(x: Any) -> Any:
    """The exact form, which Hugging Face calls `gelu`."""
    return 0.5 * x * (1.0 + (x * math.sqrt(0.5)).erf())


@register_activation("gelu", aliases=["gelu_new", "gelu_fast", "gelu_pytorch_tanh", "openai-gelu"])
def gelu(x: Any, approximate: str = "tanh") -> Any:
    """The tanh form. 1 + tanh(u) is 2 sigmoid(2u), which does not cancel for negative x."""
    if approximate == "none":
        return gelu_erf.function(x)
    if approximate != "tanh":
        raise unknown("approximate", approximate, ("tanh", "none"))
    slope = math.sqrt(8 / math.pi)
    return x * (x * (slope + 0.044715 * slope * (x * x))).sigmoid()


@register_activation("quick_gelu", aliases=["qgelu"])
def quick_gelu(x: Any) -> Any:
    return x * (1.702 * x).sigmoid()


@register_activation("squared-relu", aliases=["relu2", "srelu"])
def squared_relu(x: Any) -> Any:
    return x.relu().square()


@register_activation("softplus")
def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """The clamp keeps an infinity out of the branch that is not taken, and so out of backward."""
    scaled = beta * x
    return torch.where(scaled > threshold, x, scaled.clamp(max=threshold).exp().log1p() / beta)


def _gated(name: str, plain: Activation, aliases: Sequence[str] = ()) -> Activation:
    return add_activation(replace(plain.with_gate(), name=name), aliases)


glu = _gated("glu", sigmoid)
swiglu = _gated("swiglu", silu, aliases=["fast-swiglu"])
geglu = _gated("geglu", gelu)
reglu = _gated("reglu", relu)
sreglu = _gated("sreglu", squared_relu)
qgeglu = _gated("qgeglu", quick_gelu)


@register_activation("clamped_swiglu", gated=True)
def clamped_swiglu(
    gate: Any,
    linear: Any,
    limit: float | None = 7.0,
    alpha: float = 1.702,
    glu_linear_offset: float = 1.0,
) -> Any:
    """Also known as SwiGLU-OAI."""
    if limit is not None:
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
    return gate * (alpha * gate).sigmoid() * (linear + glu_linear_offset)


def _gegelu(gate: Any, linear: Any, limit: float | None = None) -> Any:
    return clamped_swiglu.function(gate, linear, limit)


gegelu = add_activation(Activation("gegelu", _gegelu, gated=True, gate_layout=GateLayout(True, 1)))
