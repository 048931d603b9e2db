"""Convolutions."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.graph.node import Node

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

    Its version 1.6 can crash on one that is scaled and has no bias, so zeros stand in for that.
    """
    add, channels = t.add, node.shape[1]
    operand = t.float32 if transposed and x.dtype == torch.bfloat16 else t.tensor
    method = "add_deconvolution_nd" if transposed else "add_convolution_nd"
    geometry = {"stride_nd": stride, "padding_nd": padding, "dilation_nd": dilation}
    operands = operand(x), channels, weight.shape[2:], add.trt.Weights()
    layer = add.add(method, *operands, **geometry, num_groups=groups)
    layer.set_input(1, operand(weight))
    offsets = operand(bias or Node.constant(torch.zeros(channels, dtype=x.dtype)))
    y = add.binary("SUM", layer.get_output(0), add.reshape(offsets, (channels, 1, 1)))
    if y.dtype != t.tensor(x).dtype:  # cuDNN has no plan for the cast, were it fused in
        y = add.select(add.unary("ISNAN", y), torch.nan, y)
    return add.cast(y, x.dtype)
