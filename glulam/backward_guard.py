"""Makes `backward` fail loudly where a gradient would otherwise be missing or partial."""

from __future__ import annotations

from typing import Any

import torch

from glulam.errors import ArgumentError


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, result: torch.Tensor, what: str) -> torch.Tensor:
        ctx.what = what
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise ArgumentError(
            f"gradients do not flow through {ctx.what}; train the float layer on one rank"
        )


def without_gradient(result: Any, source: object, what: str) -> Any:
    """`result`, tied to `source` so that a backward pass between the two raises."""
    if not (isinstance(source, torch.Tensor) and source.requires_grad and torch.is_grad_enabled()):
        return result
    if torch.compiler.is_compiling():  # the compiler traces backward at once, wanted or not
        raise ArgumentError(f"gradients do not flow through {what}; use torch.no_grad()")
    return _Refusal.apply(source, result.detach(), what)
