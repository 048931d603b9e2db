"""Convolutions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.functional.images import convolve_by_matmul
from glulam.graph.node import Node
from glulam.graph.shapes import names_in

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


@lowering("convolution")
def _convolution(
    t: Translator, node: Node, x: Node, weight: Node, bias: Node | None, **attrs: Any
) -> ITensor:
    """TensorRT's own layer, with three ways around faults of TensorRT-RTX.

    It has no transposed convolution in bfloat16, so that runs in float32. Version 1.6 can crash on
    a convolution that is scaled and has no bias, so zeros stand in for the bias. In an engine with
    several, its sums can be wrong at any shape but the one that it was built for, so a convolution
    with a dynamic axis is composed of other ops.
    """
    if api.is_rtx() and names_in(*x.shape):
        return t.translated(convolve_by_matmul(*map(t.recorded, (x, weight, bias)), **attrs))
    add, channels = t.add, node.shape[1]
    operand = t.float32 if attrs["transposed"] and x.dtype == torch.bfloat16 else t.tensor
    method = "add_deconvolution_nd" if attrs["transposed"] else "add_convolution_nd"
    geometry = {f"{name}_nd": attrs[name] for name in ("stride", "padding", "dilation")}
    operands = operand(x), channels, weight.shape[2:], add.trt.Weights()
    layer = add.add(method, *operands, **geometry, num_groups=attrs["groups"])
    layer.set_input(1, operand(weight))
    offsets = operand(bias or Node.constant(torch.zeros(channels, dtype=x.dtype)))
    y = add.binary("SUM", layer.get_output(0), add.reshape(offsets, (channels, 1, 1)))
    if y.dtype != t.tensor(x).dtype:  # cuDNN has no plan for the cast, were it fused in
        y = add.select(add.unary("ISNAN", y), torch.nan, y)
    return add.cast(y, x.dtype)
