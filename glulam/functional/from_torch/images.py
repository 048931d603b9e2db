"""Convolutions, pooling and resizing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from glulam import functional as fn
from glulam.dtypes import working_dtype
from glulam.errors import ArgumentError
from glulam.functional import images
from glulam.functional.from_torch.table import define, refuse
from glulam.functional.lengths import lengths
from glulam.functional.shapes import narrow
from glulam.functional.size import length_of
from glulam.functional.tensor import Tensor, axis_of


def _convolution(
    function: Callable[..., Any],
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if padding == "same":
        gaps = images.per_axis("dilation", dilation, weight.rank() - 2)
        totals = [gap * (size - 1) for gap, size in zip(gaps, weight.shape[2:], strict=True)]
        input = fn.pad(input, [(0, total % 2) for total in totals[::-1]])
        padding = [total // 2 for total in totals]
    return function(
        input, weight, bias, stride, 0 if padding == "valid" else padding, dilation, groups
    )


def _conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    geometry = stride, padding, output_padding, dilation, groups
    return images.conv_transpose2d(input, weight, bias, *geometry)


def _avg_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    size, step, margin = lengths([kernel_size, stride or kernel_size, padding], 3)
    x = fn.unsqueeze(input, -1)
    y = images.avg_pool2d(x, (size, 1), (step, 1), (margin, 0), ceil_mode, count_include_pad)
    return fn.squeeze(y, -1)


def _avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Any:
    refuse(divisor_override=divisor_override)
    return images.avg_pool2d(input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def _max_pool(
    axes: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Axis by axis, the largest of one slice for each entry of the kernel."""
    refuse(ceil_mode=ceil_mode, return_indices=return_indices)
    given = kernel_size, stride or kernel_size, padding, dilation
    windows = zip(*(images.per_axis("a window", n, axes, least=0) for n in given), strict=True)
    for axis, (size, step, margin, gap) in enumerate(windows, axis_of(input, -axes)):
        x = fn.pad(input, [[0, 0] * (input.rank() - 1 - axis), margin, margin], value=-math.inf)
        count = (x.shape[axis] - gap * (size - 1) - 1) // step + 1
        input = reduce(fn.maximum, [narrow(x, axis, at * gap, count, step) for at in range(size)])
    return input


def _adaptive_avg_pool(axes: int, input: Tensor, output_size: Any) -> Any:
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * axes
    x = input.cast(working_dtype(input.dtype))
    for axis, size in enumerate(sizes, axis_of(input, -axes)):
        length = x.shape[axis]
        if size is not None and length_of(length % size) != 0:
            raise ArgumentError(f"adaptive pooling needs equal windows, not {size} in {length}")
        x = x if size is None else x.unflatten(axis, [size, length // size]).mean(axis + 1)
    return x.cast(input.dtype)


define(
    {
        "conv1d": partial(_convolution, images.conv1d),
        "conv2d": partial(_convolution, images.conv2d),
        "conv_transpose2d": _conv_transpose2d,
        "avg_pool1d": _avg_pool1d,
        "avg_pool2d": _avg_pool2d,
        **{f"max_pool{n}d": partial(_max_pool, n) for n in (1, 2)},
        **{f"adaptive_avg_pool{n}d": partial(_adaptive_avg_pool, n) for n in (1, 2)},
        "interpolate": images.interpolate,
    }
)
