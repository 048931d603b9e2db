"""Convolutions, pooling and resizing of [batch, channels, ...], with torch's results."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import torch

from glulam.dtypes import FLOATS, working_dtype
from glulam.errors import ArgumentError, unknown, whole_number
from glulam.functional.elementwise import (
    as_value,
    cast,
    clip,
    div,
    maximum,
    minimum,
    mul,
    sub,
    where,
)
from glulam.functional.indexing import pad, take
from glulam.functional.lengths import Lengths, arange, lengths
from glulam.functional.products import matmul
from glulam.functional.reductions import sum as total
from glulam.functional.shapes import permute, reshape, squeeze, transpose, unsqueeze
from glulam.functional.size import Size
from glulam.functional.tensor import Value, apply
from glulam.graph.shapes import spec_of

Steps: TypeAlias = int | Sequence[int]
"""One number for each axis of an image, or one for all."""


def per_axis(name: str, given: Steps, axes: int = 2, least: int = 1) -> tuple[int, ...]:
    """`given` as a checked number for each of `axes`."""
    each = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if len(each) not in (1, axes):
        raise ArgumentError(f"{name} must be one number, or one for each of {axes} axes: {given}")
    return tuple(whole_number(name, n, least=least) for n in each) * (axes // len(each))


def conv1d(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Any:
    """Of [batch, in, length]. The weight is [out, in / groups, k], and may end in an axis of 1."""
    kernel = unsqueeze(weight, -1) if len(weight.shape) == 3 else weight
    if len(input.shape) not in (2, 3) or kernel.shape[3:] != (1,):
        raise ArgumentError(
            "conv1d needs [batch, in, length] and a weight of [out, in / groups, k], "
            f"not {spec_of(input)} and {spec_of(weight)}"
        )
    geometry = (
        (*per_axis("stride", stride, 1), 1),
        (*per_axis("padding", padding, 1, least=0), 0),
        (*per_axis("dilation", dilation, 1), 1),
    )
    return squeeze(conv2d(unsqueeze(input, -1), kernel, bias, *geometry, groups), -1)


def conv2d(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Steps = (1, 1),
    padding: Steps = (0, 0),
    dilation: Steps = (1, 1),
    groups: int = 1,
    pre_padding: Steps | None = None,
    post_padding: Steps | None = None,
) -> Any:
    """Of [batch, in, height, width], with a weight of [out, in / groups, rows, columns].

    `pre_padding` takes the place of `padding` above and to the left, and `post_padding` opposite.
    """
    before, after = (
        per_axis("padding", padding if side is None else side, least=0)
        for side in (pre_padding, post_padding)
    )
    if before != after:
        input, before = pad(input, (before[1], after[1], before[0], after[0])), (0, 0)
    return _convolve(input, weight, bias, stride, before, dilation, groups, transposed=False)


def conv_transpose2d(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Steps = (1, 1),
    padding: Steps = (0, 0),
    output_padding: Steps = (0, 0),
    dilation: Steps = (1, 1),
    groups: int = 1,
) -> Any:
    """The transpose of `conv2d`, with a weight of [in, out / groups, rows, columns].

    Zeros in the weight stand for `dilation` and `output_padding`.
    """
    steps, gaps = per_axis("stride", stride), per_axis("dilation", dilation)
    extras = per_axis("output_padding", output_padding, least=0)
    for axis, step, gap, extra in zip((-2, -1), steps, gaps, extras, strict=True):
        if extra >= max(step, gap):
            raise ArgumentError(f"output_padding {extras} must be below the stride or the dilation")
        if len(weight.shape) == 4 and (gap > 1 or extra):
            spots = torch.arange((weight.shape[axis] - 1) * gap + 1 + extra)
            entries = take(weight, (spots // gap).clamp(max=weight.shape[axis] - 1), axis)
            real = (spots % gap == 0) & (spots < len(spots) - extra)
            weight = where(_along(axis, real), entries, 0)
    return _convolve(input, weight, bias, steps, padding, 1, groups, transposed=True)


def _convolve(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Steps,
    padding: Steps,
    dilation: Steps,
    groups: int,
    transposed: bool,
) -> Any:
    """As in torch, a lone image needs no batch axis."""
    lone = len(x.shape) == 3
    y = apply(
        "convolution",
        unsqueeze(x, 0) if lone else x,
        weight,
        bias,
        stride=per_axis("stride", stride),
        padding=per_axis("padding", padding, least=0),
        dilation=per_axis("dilation", dilation),
        groups=whole_number("groups", groups),
        transposed=transposed,
    )
    return squeeze(y, 0) if lone else y


def convolve_by_matmul(
    x: Value,
    weight: Value,
    bias: Value | None,
    *,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    transposed: bool,
) -> Any:
    """The convolution op, made of others. It copies `x` once for each entry of the kernel."""
    (batch, channels), kernel = x.shape[:2], weight.shape[2:]
    for axis, size, step, margin, gap in zip(
        (-2, -1), kernel, stride, padding, dilation, strict=True
    ):
        length, reach = x.shape[axis], gap * (size - 1) + 1 - 2 * margin
        count = (length - 1) * step + reach if transposed else (length - reach) // step + 1
        places = unsqueeze(arange(0, count, torch.int32), 1)
        offsets = torch.arange(size, dtype=torch.int32) * gap - margin
        spots = places * step + offsets
        if transposed:  # an entry of the input reaches every `step`-th place of the result
            spots = where((places - offsets) % step == 0, (places - offsets) // step, -1)
        inside = _along(axis, (spots >= 0) & (spots < length))
        x = where(inside, take(x, clip(spots, 0, length - 1), axis), 0)
    height, width, inputs = x.shape[2], x.shape[4], channels // groups
    depth = inputs * math.prod(kernel)
    windows = reshape(permute(x, [0, 1, 3, 5, 2, 4]), [batch, groups, depth, height * width])
    if transposed:
        weight = transpose(reshape(weight, [groups, inputs, *weight.shape[1:]]), 1, 2)
    y = matmul(reshape(weight, [groups, -1, depth]), windows)
    y = reshape(y, [batch, groups * y.shape[2], height, width])
    return y if bias is None else y + _along(-3, bias)


def _along(axis: int, x: Value) -> Any:
    """`x` with its last axis on another's `axis`, which counts from the end."""
    return reshape(x, [*x.shape, *[1] * (-1 - axis)])


def avg_pool2d(
    input: Value,
    kernel_size: Steps,
    stride: Steps | None = None,
    padding: Steps | None = (0, 0),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    """The mean of each window, summed in float32. With `ceil_mode` the last may hang over."""
    sizes = per_axis("kernel_size", kernel_size)
    margins = per_axis("padding", padding or 0, least=0)
    steps = per_axis("stride", stride or sizes)
    if len(input.shape) not in (3, 4) or input.dtype not in FLOATS:
        raise ArgumentError(f"pooling needs float images, not {spec_of(input)}")
    if any(2 * margin > size for margin, size in zip(margins, sizes, strict=True)):
        raise ArgumentError(f"the padding {margins} must be at most half of the kernel {sizes}")
    x = cast(input, working_dtype(input.dtype))
    for axis, size, step, margin in zip((-2, -1), sizes, steps, margins, strict=True):
        length = x.shape[axis]
        after = min(margin + step, size) - 1 if ceil_mode else margin
        windows = (length + margin + after - size) // step + 1
        if not isinstance(windows, Size) and windows < 1:
            raise ArgumentError(f"the kernel {sizes} is larger than the image {spec_of(input)}")
        starts = arange(0, windows, torch.int32) * step - margin
        spots = unsqueeze(starts, 1) + torch.arange(size, dtype=torch.int32)
        inside = (spots >= 0) & (spots < length)
        counted = cast(spots < length + margin if count_include_pad else inside, x.dtype)
        entries = where(_along(axis, inside), take(x, clip(spots, 0, length - 1), axis), 0)
        x = total(entries, axis) / _along(axis, total(counted, 1))
    return cast(x, input.dtype)


_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}
"""The point of an entry of the result, from 0 to 1, whose place in the input it takes."""

_SMOOTH = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
"""The number of axes that each of the other modes resizes."""


def interpolate(
    input: Value,
    size: Lengths = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = False,
    recompute_scale_factor: bool | None = False,
    antialias: bool = False,
) -> Any:
    """`input` with each axis after the channels resized, to `size` or by `scale_factor`."""
    old = input.shape[2:]
    if mode not in (*_NEAREST, *_SMOOTH):
        raise unknown("interpolation mode", mode, (*_NEAREST, *_SMOOTH))
    if antialias:
        raise ArgumentError("interpolate has no antialias; shrink with avg_pool2d first")
    if not old or len(old) != _SMOOTH.get(mode, len(old)):
        raise ArgumentError(f"the mode {mode} cannot resize the shape {list(input.shape)}")
    if mode in _NEAREST and align_corners:
        raise ArgumentError(f"the mode {mode} has no corners to align")
    if mode in _SMOOTH and input.dtype not in FLOATS:
        raise ArgumentError(f"the mode {mode} needs floats, not {spec_of(input)}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError("interpolate needs either size or scale_factor")
    factors = _each(scale_factor if isinstance(scale_factor, Sequence) else [scale_factor], old)
    new = list(map(_scaled, old, factors)) if size is None else _each(lengths(size), old)
    if any(not isinstance(n, Size) and n < 1 for n in (*old, *new)):
        raise ArgumentError(f"interpolate cannot resize {list(old)} to {new}")
    x = input if mode in _NEAREST else cast(input, working_dtype(input.dtype))
    for axis, length, factor in zip(range(-len(old), 0), new, factors, strict=True):
        step = None if factor is None or recompute_scale_factor else 1 / factor
        if mode in _NEAREST:
            x = _nearest(x, axis, length, step, _NEAREST[mode])
        else:
            x = _blended(x, axis, length, step, mode == "bicubic", bool(align_corners))
    return cast(x, input.dtype)


def _each(given: Sequence[Any], axes: Sequence[Any]) -> list[Any]:
    if len(given) not in (1, len(axes)):
        raise ArgumentError(f"resizing {len(axes)} axes needs one number or as many, not {given}")
    return list(given) * (len(axes) // len(given))


def _scaled(length: Any, factor: Any) -> Any:
    """floor(length * factor). For a dynamic length a fraction must give what the float would."""
    if not (isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf):
        raise ArgumentError(f"scale_factor must be a positive number, not {factor!r}")
    if not isinstance(length, Size):
        return math.floor(length * float(factor))
    ratio = Fraction(float(factor)).limit_denominator(4096)
    if not -(2**-54) * ratio <= Fraction(float(factor)) - ratio <= 2**-52 * ratio:
        raise ArgumentError(
            f"what scale_factor={factor} makes of a dynamic length depends on how floats round; "
            "give size instead"
        )
    return length * ratio.numerator // ratio.denominator


def _nearest(x: Value, axis: int, length: Any, step: Any, point: float) -> Any:
    """Resize one axis by taking the nearest entries. `step` is the old length over the new one.

    Its last bit can decide between two entries, and a GPU's float division may get that bit wrong.
    So integers are divided: the mean of the floor and the ceiling rounds as the quotient would.
    """
    if step is None:
        old = mul(x.shape[axis], 2**32)
        step = cast(old // length + (old + length - 1) // length, torch.float32) * 2**-33
    places = cast((arange(0, length, torch.float32) + point) * step, torch.int32)
    return take(x, minimum(places, x.shape[axis] - 1), axis)


def _blended(x: Value, axis: int, length: Any, step: Any, cubic: bool, corners: bool) -> Any:
    """Each entry is a weighted sum of the two or four that are around its place in `x`."""
    old, new, places = x.shape[axis], as_value(length, x.dtype), arange(0, length, x.dtype)
    if corners:
        places = places * div(as_value(old - 1, x.dtype), maximum(sub(new, 1), 1))
    else:
        if step is None:
            step = div(as_value(old, x.dtype), new)
        elif not cubic:  # torch leaves alone an axis whose length a factor does not change
            step = where(new == old, as_value(1, x.dtype), step)
        places = (places + 0.5) * step - 0.5
    below = cast(places + 1, torch.int32) - 1  # a place is above -1, and a cast rounds to zero
    t = _along(axis, places - cast(below, x.dtype))
    weights = {0: 1 - t, 1: t}
    if cubic:  # Keys' kernel, with torch's a = -0.75
        weights = {at: (1.25 * d - 2.25) * d * d + 1 for at, d in ((0, t), (1, 1 - t))}
        weights |= {at: -0.75 * d * (1 - d) * (1 - d) for at, d in ((-1, t), (2, 1 - t))}
    terms = [take(x, clip(below + at, 0, old - 1), axis) * w for at, w in weights.items()]
    return sum(terms[1:], terms[0])
