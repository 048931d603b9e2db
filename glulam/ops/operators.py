"""The computations as custom operators, which is how compilers and tracers get to see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from glulam.errors import ArgumentError
from glulam.ops import compute
from glulam.ops.recipe import find_recipe
from glulam.quantization.formats import Quantized

_activate = torch.library.custom_op("glulam::activate", compute.activate, mutates_args=())
_quantize = torch.library.custom_op("glulam::quantize", compute.quantize, mutates_args=())


@_activate.register_fake
def _(x: Any, dy: Any, scales: Any, block: int, name: str, options: str, dtype: Any) -> Any:
    return x.new_empty(compute.activated_shape(x, dy, scales, name, options), dtype=dtype)


@_quantize.register_fake
def _(x: Any, static: Any, scales: Any, block: int, name: str, options: str, format: str) -> Any:
    shape = compute.quantized_shape(x, scales, name, options, format)
    target = compute.FORMATS[format]
    codes = x.new_empty(shape, dtype=target.dtype)
    scale = x.new_empty(target.scale_shape(shape), dtype=target.scale_dtype)
    return [codes, scale] if static is None else [codes]


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, dy, scales, *ctx.constants = inputs
    ctx.save_for_backward(x, dy, *scales)


def _differentiate(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    """The gradients that no kernel computes: second derivatives, and those of scales."""
    block, name, options, dtype = ctx.constants
    again = torch.is_grad_enabled()
    with torch.enable_grad():  # views keep the operands apart where one was made from another
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
        x, dy, *scales = inputs
        y = compute.in_torch(find_recipe(name, options), x, dy, scales, block, dtype)
    wanted = [t for t in inputs if t is not None and t.requires_grad]
    found = torch.autograd.grad(y, wanted, gradient, create_graph=again, allow_unused=True)
    gradients = dict(zip(wanted, found, strict=True))
    dx, ddy, *dscales = (None if t is None else gradients.get(t) for t in inputs)
    return dx, ddy, dscales, None, None, None, None


_activate.register_autograd(_differentiate, setup_context=_save)


def _is_watched(*tensors: torch.Tensor | None) -> bool:
    """Whether a call must pass through the dispatcher, which takes longer than a small kernel."""
    if torch.compiler.is_compiling():
        return True
    if compute.is_transformed():  # an operator would raise, or give a tangent of zero
        return False
    if is_in_torch_dispatch_mode() or is_tracing():
        return True
    for x in tensors:
        if x is not None and (
            type(x) is not torch.Tensor or (x.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return False


def activate(
    x: torch.Tensor,
    dy: torch.Tensor | None,
    scales: Sequence[torch.Tensor],
    block: int,
    name: str,
    options: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`compute.activate`, for any caller."""
    if torch.compiler.is_compiling() and compute.is_transformed():
        raise ArgumentError(f"{name} cannot be compiled under torch.func; leave out fullgraph")
    run = _activate if _is_watched(x, dy, *scales) else compute.activate
    return run(x, dy, list(scales), block, name, options, dtype)


def quantize(
    x: torch.Tensor,
    static: torch.Tensor | None,
    scales: Sequence[torch.Tensor],
    block: int,
    name: str,
    options: str,
    format: str,
) -> Quantized[torch.Tensor]:
    """`compute.quantize`, for any caller. The result has no gradient."""
    with torch.no_grad():
        run = _quantize if _is_watched(x, static, *scales) else compute.quantize
        codes, *found = run(x, static, list(scales), block, name, options, format)
    return Quantized(codes, found[0] if static is None else static, compute.FORMATS[format])
