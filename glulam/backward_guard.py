"""Makes `backward` fail loudly where a gradient would otherwise be missing or partial."""

from __future__ import annotations

from typing import Any

import torch

from glulam.errors import ArgumentError


@torch.library.custom_op("glulam::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor, what: str) -> torch.Tensor:
    """An operator, since the compiler traces backward at once, wanted or not."""
    raise ArgumentError(f"gradients do not flow through {what}; train the float layer on one rank")


_refuse.register_fake(lambda gradient, what: gradient.new_empty(()))


class _Refusal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(source: torch.Tensor, result: torch.Tensor, what: str) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.shape, ctx.what = inputs[0].shape, inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _refuse(gradient, ctx.what).expand(ctx.shape), None, None


def without_gradient(result: Any, source: object, what: str) -> Any:
    """`result`, tied to `source` so that a backward pass between the two raises."""
    if not (isinstance(source, torch.Tensor) and source.requires_grad and torch.is_grad_enabled()):
        return result
    return _Refusal.apply(source, result.detach(), what)
