"""A router's choice of experts, and the linears of those that it chose."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import torch

from glulam.errors import ArgumentError, unknown, whole_number
from glulam.functional.products import other_parts, parts_of
from glulam.functional.tensor import Value, apply
from glulam.graph.ops.experts import SCORES
from glulam.quantization.formats import Quantized


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a token's logits become its experts, and the share that each has in its result.

    The `score` of all logits is taken first; a softmax after the choice is the same as one before
    it with `renormalize`. If `corrected`, a bias is added to the scores for the choice alone.
    Experts lie in `groups` equal runs, of which the `kept_groups` whose `best_in_group` scores have
    the largest sum may be chosen from. The shares are multiplied by `factor` last. With
    `scales_input` they multiply an expert's input, and not its result.
    """

    score: str = "softmax"
    corrected: bool = False
    groups: int = 1
    kept_groups: int = 1
    best_in_group: int = 1
    renormalize: bool = False
    factor: float = 1.0
    scales_input: bool = False

    def __post_init__(self) -> None:
        if self.score not in SCORES:
            raise unknown("score function", self.score, SCORES)
        for name in ("groups", "kept_groups", "best_in_group"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        for name in ("corrected", "renormalize", "scales_input"):
            if getattr(self, name) not in (True, False):
                raise ArgumentError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if not isinstance(self.factor, numbers.Real) or not 0 < self.factor < math.inf:
            raise ArgumentError(f"a routing's factor must be positive, not {self.factor!r}")


def route(
    logits: Value, top_k: int, routing: Routing, correction: Value | None = None
) -> tuple[Any, Any]:
    """The float32 shares and the int32 numbers of each token's `top_k` experts, best first."""
    shares, experts = apply(
        "route",
        logits,
        correction,
        top_k=top_k,
        score=routing.score,
        groups=routing.groups,
        kept_groups=routing.kept_groups,
        best_in_group=routing.best_in_group,
        renormalize=bool(routing.renormalize),
        factor=float(routing.factor),
    )
    return shares, experts


def grouped_linear(
    input: Value | Quantized[Any],
    experts: Value,
    shares: Value | None,
    weight: Value | Quantized[Any],
    bias: Value | None,
    dtype: torch.dtype,
    wide: bool = False,
) -> Any:
    """`input` [..., 1 or k, in] times the weight [experts, out, in] of each of `experts` [..., k].

    With `shares`, the k results are weighted and summed, and stay in float32 if `wide`.
    """
    (x, x_scale, x_format), (codes, scale, format) = parts_of(input), parts_of(weight)
    attrs = {"x_format": x_format, "weight_format": format, "dtype": dtype, "wide": wide}
    operands = x, experts, shares, codes, bias, x_scale, scale, *other_parts(weight)
    return apply("grouped_linear", *operands, **attrs)
