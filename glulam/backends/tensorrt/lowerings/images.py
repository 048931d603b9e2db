"""Convolutions."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.graph.node import Node
from glulam.graph.shapes import resized

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


@lowering("convolution")
def _convolution(
    t: Translator,
    node: Node,
    x: Node,
    weight: Node,
    bias: Node | None,
    *,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    transposed: bool,
) -> ITensor:
    """TensorRT-RTX has no transposed one in bfloat16.

    Its version 1.6 can crash on one that is scaled and has no bias, so zeros stand in for that. It
    also gives wrong sums for some depthwise ones in float32, which are therefore composed.
    """
    add, channels = t.add, node.shape[1]
    operand = t.float32 if transposed and x.dtype == torch.bfloat16 else t.tensor
    if x.dtype == torch.float32 and groups == x.shape[1] and not transposed:
        y = _depthwise(t, node, x, weight, stride, padding, dilation)
    else:
        method = "add_deconvolution_nd" if transposed else "add_convolution_nd"
        geometry = {"stride_nd": stride, "padding_nd": padding, "dilation_nd": dilation}
        operands = operand(x), channels, weight.shape[2:], add.trt.Weights()
        layer = add.add(method, *operands, **geometry, num_groups=groups)
        layer.set_input(1, operand(weight))
        y = layer.get_output(0)
    offsets = operand(bias or Node.constant(torch.zeros(channels, dtype=x.dtype)))
    y = add.binary("SUM", y, add.reshape(offsets, (channels, 1, 1)))
    if y.dtype != t.tensor(x).dtype:  # cuDNN has no plan for the cast, were it fused in
        y = add.select(add.unary("ISNAN", y), torch.nan, y)
    return add.cast(y, x.dtype)


def _depthwise(
    t: Translator,
    node: Node,
    x: Node,
    weight: Node,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
) -> ITensor:
    """The sum, over the kernel's entries, of each one times the image shifted to it."""
    add, image, shape = t.add, t.tensor(x), x.shape
    for axis, margin in enumerate(padding, 2):
        if margin:
            zeros = t.expanded(add.number(0.0, 4), (1,) * 4, resized(shape, axis, margin))
            image = add.concat([zeros, image, zeros], axis)
            shape = resized(shape, axis, shape[axis] + 2 * margin)
    sources = torch.arange(weight.shape[0]) * x.shape[1] // weight.shape[0]
    image = add.output("add_gather", image, add.constant(sources), 1)
    kernel, terms = add.permute(t.tensor(weight), (1, 0, 2, 3)), []
    for row, column in itertools.product(*map(range, weight.shape[2:])):
        starts = 0, 0, row * dilation[0], column * dilation[1]
        entry = add.narrow(add.narrow(kernel, 2, row, 1), 3, column, 1)
        terms.append(
            add.binary("PROD", t.sliced(image, starts, node.shape, (1, 1, *stride)), entry)
        )
    return functools.reduce(functools.partial(add.binary, "SUM"), terms)
