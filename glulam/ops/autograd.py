"""An activation as one step of autograd, with whatever is quantized on the way in, out and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from glulam.errors import ArgumentError
from glulam.ops import operators
from glulam.ops.compute import is_transformed
from glulam.ops.inputs import Input, Source, as_source
from glulam.ops.quantized_tensor import QuantizedTensor


class Call(NamedTuple):
    """All of a call that is not a tensor. `dtype` is the result's."""

    name: str
    options: str
    dtype: torch.dtype
    cache_quantized_input: bool = False
    output_format: str | None = None
    gradient_format: str | None = None


def _forward(source: Source, static: torch.Tensor | None, call: Call) -> torch.Tensor:
    x, scales, block = source
    if call.output_format is None:
        return operators.activate(x, None, scales, block, call.name, call.options, call.dtype)
    y = operators.quantize(x, static, scales, block, call.name, call.options, call.output_format)
    return QuantizedTensor(y.codes, y.scale, call.output_format, call.dtype)


class _Activate(torch.autograd.Function):
    """Rounding to a format counts as the identity, so gradients pass straight through it."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, static: torch.Tensor | None, call: Call) -> torch.Tensor:
        source = as_source(x)
        y = _forward(source, static, call)
        if call.cache_quantized_input and not source.scales:
            source = as_source(operators.quantize(x, None, (), 1, "identity", "", "fp8"))
        ctx.save_for_backward(source.data, *source.scales)
        ctx.call, ctx.block, ctx.dtype = call, source.block, x.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (x, *scales), call = ctx.saved_tensors, ctx.call
        if torch.is_grad_enabled() and (scales or call.gradient_format):
            raise ArgumentError(
                f"{call.name} has no second derivative where its saved input or its gradient is "
                "quantized; leave out create_graph, or the quantization"
            )
        dx = operators.activate(x, dy, scales, ctx.block, call.name, call.options, ctx.dtype)
        if call.gradient_format:
            q = operators.quantize(dx, None, (), 1, "identity", "", call.gradient_format)
            dx = QuantizedTensor(q.codes, q.scale, call.gradient_format, ctx.dtype)
            if torch.compiler.is_compiling():  # it gives a gradient the type of its tensor
                dx = dx.dequantize()
        return dx, None, None


def apply(x: Input, static: torch.Tensor | None, call: Call) -> torch.Tensor:
    """The call's result. Nothing is saved unless a gradient can be asked for."""
    wanted = isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled()
    if is_transformed():
        if call.output_format or (wanted and (call.cache_quantized_input or call.gradient_format)):
            raise ArgumentError(
                f"torch.func cannot follow {call.name} where its output, its saved input or its "
                "gradient is quantized; use backward(), or leave out the quantization"
            )
    elif wanted:
        return _Activate.apply(x, static, call)
    return _forward(as_source(x), static, call)
