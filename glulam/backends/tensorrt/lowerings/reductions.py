"""Reductions, running sums, softmax and norms. 16-bit floats are summed in float32."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.dtypes import working_dtype
from glulam.graph.node import Node
from glulam.graph.shapes import Dim

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


def _working(t: Translator, x: Node) -> ITensor:
    return t.add.cast(t.tensor(x), working_dtype(x.dtype))


@lowering("reduce")
def _reduce(t: Translator, node: Node, x: Node, *, kind: str, axes: tuple[int, ...]) -> ITensor:
    add, values = t.add, _working(t, x)
    y = add.reduce("AVG" if kind == "mean" else kind.upper(), values, axes)
    if kind in ("max", "min") and x.dtype.is_floating_point:  # which would pass over a NaN
        spoiled = add.reduce("MAX", add.cast(add.unary("ISNAN", values), torch.float32), axes)
        y = add.select(add.binary("GREATER", spoiled, 0.0), torch.nan, y)
    return add.cast(y, x.dtype)


@lowering("cumsum")
def _cumsum(t: Translator, node: Node, x: Node, *, axis: int) -> ITensor:
    return t.add.cast(t.add.cumsum(_working(t, x), axis), x.dtype)


@lowering("softmax")
def _softmax(t: Translator, node: Node, x: Node, *, axis: int) -> ITensor:
    """TensorRT's needs two axes."""
    add, lone = t.add, len(x.shape) == 1
    y = add.output(
        "add_softmax", add.with_rank(_working(t, x), len(x.shape) + lone), axes=1 << (axis + lone)
    )
    return add.cast(add.reshape(y, (-1,)) if lone else y, x.dtype)


@lowering("normalize")
def _normalize(t: Translator, node: Node, x: Node, *, eps: float, centered: bool) -> ITensor:
    """TensorRT's own layer always centres, and needs a fixed width for its weights."""
    add, values, last = t.add, t.float32(x), len(x.shape) - 1
    if centered and not isinstance(x.shape[-1], Dim):
        ones = torch.ones([1] * last + [x.shape[-1]])
        weights = add.constant(ones), add.constant(torch.zeros_like(ones))
        return add.output(api.normalization(t.network), values, *weights, 1 << last, epsilon=eps)
    if centered:
        values = add.binary("SUB", values, add.reduce("AVG", values, [last]))
    square = add.reduce("AVG", add.binary("PROD", values, values), [last])
    return add.binary("DIV", values, add.unary("SQRT", add.binary("SUM", square, eps)))
