"""The two computations behind all of `ops`: by a Triton kernel on a GPU, and else by torch.

Both first multiply `x` by each of `scales`, which broadcast against its blocks of `block` columns.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType

import torch
from torch.autograd import forward_ad

from glulam.dtypes import FLOATS, FP8, dtype_name
from glulam.errors import ArgumentError, require, unknown
from glulam.formula.tracing import PRIMITIVES
from glulam.ops.recipe import Recipe, find_recipe
from glulam.quantization.formats import MXFP8, Format
from glulam.quantization.schemes import SCHEMES

FORMATS = {name: scheme.activation for name, scheme in SCHEMES.items() if scheme.activation}
"""The formats of activations, each named for the scheme that uses it."""


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise unknown("activation format", name, FORMATS)
    return FORMATS[name]


def activated_shape(
    x: torch.Tensor,
    dy: torch.Tensor | None,
    scales: Sequence[torch.Tensor],
    name: str,
    options: str,
) -> tuple[int, ...]:
    """The shape of `activate`'s result, if it can have these operands."""
    if not scales and x.dtype not in FLOATS:
        raise ArgumentError(
            f"{name} needs floats, not {dtype_name(x.dtype)} {list(x.shape)}; "
            "cast the input, or give codes with their scale"
        )
    shape = find_recipe(name, options).result_shape(x)
    if dy is None:
        return shape
    if dy.shape != shape or dy.dtype not in FLOATS or dy.device != x.device:
        raise ArgumentError(
            f"the gradient of {name} of {list(x.shape)} must be floats {list(shape)} on "
            f"{x.device}, not {dtype_name(dy.dtype)} {list(dy.shape)} on {dy.device}"
        )
    return x.shape


def quantized_shape(
    x: torch.Tensor, scales: Sequence[torch.Tensor], name: str, options: str, format: str
) -> tuple[int, ...]:
    """The shape of `quantize`'s codes, if it can have these operands."""
    shape, block = activated_shape(x, None, scales, name, options), find_format(format).columns
    if not shape:
        raise ArgumentError(f"{format} needs [..., F], not a tensor of no axes")
    if block and shape[-1] % block:
        raise ArgumentError(
            f"{format} needs a width that is a multiple of {block}, but {name} of "
            f"{list(x.shape)} is {shape[-1]} wide"
        )
    return shape


def in_torch(
    recipe: Recipe,
    x: torch.Tensor,
    dy: torch.Tensor | None,
    scales: Sequence[torch.Tensor],
    block: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    """What `activate` computes, in steps that autograd can follow."""
    working = torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32
    x, layout = x.to(working), recipe.gate_layout
    for scale in scales:
        scale = MXFP8.multipliers(scale) if scale.dtype == torch.uint8 else scale.to(working)
        x = x * (scale if block == 1 else scale.repeat_interleave(block, -1)[..., : x.shape[-1]])
    operands = [layout.part(x, True), layout.part(x, False)] if layout else [x]
    if dy is None:
        y = recipe.forward(*operands)
    else:
        operands.append(dy.to(working))
        y, *others = recipe.backward.evaluate(PRIMITIVES, operands)
        y = layout.pack(y, *others) if layout else y
    return y.to(dtype, copy=any(y is operand for operand in operands)).contiguous()


@functools.cache
def _kernels(module: str) -> ModuleType:
    require("triton", "glulam.ops on a GPU")
    return require(f"glulam.kernels.{module}", "glulam.ops on a GPU", "triton")


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode autograd is at work. Both follow only torch's steps."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _has_kernel(device: torch.device, *dtypes: torch.dtype) -> bool:
    """Kernels compute in float32 on NVIDIA GPUs, and convert FP8 only on Ada and later."""
    if device.type != "cuda" or torch.version.hip or torch.float64 in dtypes:
        return False
    return FP8 not in dtypes or _kernels("target").target_of(device).capability >= (8, 9)


def activate(
    x: torch.Tensor,
    dy: torch.Tensor | None,
    scales: Sequence[torch.Tensor],
    block: int,
    name: str,
    options: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The activation of `x`; or, given the gradient `dy` of that, the gradient of `x`."""
    activated_shape(x, dy, scales, name, options)
    recipe = find_recipe(name, options)
    if is_transformed() or not _has_kernel(x.device, x.dtype, dtype):
        return in_torch(recipe, x, dy, scales, block, dtype)
    arguments = (recipe.forward, x) if dy is None else (recipe.backward, x, dy)
    return _kernels("activation").activate(
        *arguments, layout=recipe.gate_layout, dtype=dtype, input_scales=scales, input_block=block
    )


def quantize(
    x: torch.Tensor,
    static: torch.Tensor | None,
    scales: Sequence[torch.Tensor],
    block: int,
    name: str,
    options: str,
    format: str,
) -> list[torch.Tensor]:
    """The codes of the activation of `x`, and then their scale unless a `static` one is given."""
    quantized_shape(x, scales, name, options, format)
    recipe, target = find_recipe(name, options), FORMATS[format]
    if not is_transformed() and _has_kernel(x.device, x.dtype, target.dtype):
        result = _kernels("quantize").quantize(
            recipe.forward,
            x,
            format=target,
            scale=static,
            layout=recipe.gate_layout,
            input_scales=scales,
            input_block=block,
        )
        codes, scale = result.codes, result.scale
    else:
        y = in_torch(recipe, x, None, scales, block, torch.float32)
        scale = target.scale_for(y) if static is None else static
        codes = target.encode(y, scale)
    return [codes, scale] if static is None else [codes]
