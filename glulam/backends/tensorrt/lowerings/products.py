"""Matrix products, and linears in every scheme."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.packed import PackedWeight
from glulam.backends.tensorrt.lowerings.quantized import dequantize, in_blocks, scalar
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.backends.tensorrt.quantized import UNIT
from glulam.dtypes import as_dtype
from glulam.errors import EngineError
from glulam.graph.node import Node
from glulam.graph.passes.fold import fold
from glulam.graph.shapes import unnamed
from glulam.quantization.formats import Format
from glulam.quantization.packed import Packed

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


@lowering("matmul")
def _matmul(t: Translator, node: Node, a: Node, b: Node) -> ITensor:
    left, right = (t.add.with_rank(t.tensor(x), len(node.shape)) for x in (a, b))
    plain = t.add.trt.MatrixOperation.NONE
    return t.add.output("add_matrix_multiply", left, plain, right, plain)


@lowering("linear")
def _linear(
    t: Translator,
    node: Node,
    x: Node,
    weight: Node,
    bias: Node | None,
    x_scale: Node,
    weight_scale: Node,
    *others: Node,
    x_format: Format | None,
    weight_format: Format | None,
    dtype: torch.dtype,
    wide: bool = False,
) -> ITensor:
    """A `wide` one is multiplied in units in which float16 sums cannot overflow.

    Casting its operands to float32 would make TensorRT store the weight in 32 bits.
    """
    add, units = t.add, None
    source = t.tensor(x.operands[0] if in_blocks(x_format) else x)
    if x_format and not in_blocks(x_format):
        if wide or x_format.rows:  # the input's scale comes out of the sum
            a = add.dq(source, add.number(UNIT), dtype)
            units = add.binary("PROD", t.tensor(x_scale), 1 / UNIT)
        else:
            a = dequantize(t, node, x, x_scale, format=x_format, dtype=dtype)
    elif wide:
        units = add.power_of_two_above(source)
        a = add.cast(add.binary("DIV", add.cast(source, torch.float32), units), dtype)
    else:
        a = source
    a = _rows(t, a)
    if isinstance(weight_format, Packed):
        y = PackedWeight(t, [weight, weight_scale, *others], weight_format, dtype).times(a)
    else:
        y = _product(t, node, a, weight, weight_scale)
    if len(x.shape) != 2:
        y = add.reshape_to(y, t.lengths(node.shape))
    if units is not None:
        y = add.binary("PROD", add.cast(y, torch.float32), units)
    if bias is not None:
        y = add.binary("SUM", y, add.cast(t.tensor(bias), as_dtype(y.dtype)))
    return add.cast(y, node.dtype)


def _product(t: Translator, node: Node, a: ITensor, weight: Node, scale: Node) -> ITensor:
    """The matrix `a` times the weight of the linear `node`, in floats or in 8 bits."""
    x_format, format, dtype = (node.attrs[key] for key in ("x_format", "weight_format", "dtype"))
    if format and dtype == torch.float16 and weight in t.fixed:
        _check_range(node, weight, scale, format)
    if format and in_blocks(x_format):
        a, b = _blockwise(t, a, weight, scale, x_format, format, dtype)
    elif format:
        if in_blocks(format) or (format.rows or 1) > 1:
            raise EngineError(
                f"{node.path}: on TensorRT a weight in blocks ({format}) needs an input in "
                'blocks too; use backend="triton"'
            )
        b = _weight(t, weight, scale, format, dtype)
    else:
        b = t.tensor(weight)
    how, outputs = t.add.trt.MatrixOperation, unnamed(node.shape)[-1]
    y = t.add.output("add_matrix_multiply", a, how.NONE, b, how.TRANSPOSE)
    return t.add.narrow(y, 1, 0, outputs) if y.shape[-1] > outputs else y


def _check_range(node: Node, codes: Node, scale: Node, format: Format) -> None:
    """TensorRT widens codes to the layer's dtype, where the other backends scale the sums."""
    most, scales = torch.finfo(torch.float16).max, fold(scale)
    may_pass = format.multipliers(scales).max() * format.largest > most
    if may_pass and format.decode(fold(codes), scales).abs().max() > most:
        raise EngineError(
            f"{node.path}: the quantized weight has values that float16 cannot hold, to which "
            'TensorRT would widen it; give the layer bfloat16, or use backend="triton"'
        )


def _rows(t: Translator, x: ITensor) -> ITensor:
    if len(x.shape) == 2:
        return x
    if x.shape[-1] >= 0:
        return t.add.reshape(x, (-1, x.shape[-1]))
    return t.add.reshape_to(x, t.add.lengths(x, [(-1,), len(x.shape) - 1]))


def _weight(t: Translator, codes: Node, scale: Node, format: Format, dtype: torch.dtype) -> ITensor:
    """The dequantized weight. Its codes stay 8 bits wide in the engine."""
    flat = scalar(t, scale) if format.rows is None else t.constant(scale, "flat", torch.flatten)
    return t.add.dq(t.tensor(codes), flat, dtype)


def _blockwise(
    t: Translator,
    x: ITensor,
    codes: Node,
    scale: Node,
    x_format: Format,
    format: Format,
    dtype: torch.dtype,
) -> tuple[ITensor, ITensor]:
    """The float matrix `x` and a weight, each through its blocks, padded to whole ones.

    TensorRT-RTX 1.6 computes wrong values, with no warning, where a partial block is cut off
    again, for an MXFP8 weight of under 64 rows or columns, and at some shapes in its own layer
    that quantizes to MXFP8.
    """
    add, block, least = t.add, format.columns or 1, 64 if format.exponent_scale else 1
    rows, width = (max(length, least) for length in unnamed(codes.shape))
    width += -width % block
    x, weight = add.padded(x, width), t.constant(codes, "blocks", _padding(rows, width, 0))
    x_scale, size = add.scale_for(x, x_format), format.rows or 1
    a = add.decode(add.encode(x, x_scale, x_format), x_scale, x_format, add.number(UNIT))
    if format.exponent_scale:
        padding = _padding(rows, width // block, 127)
        b = add.dq(weight, t.constant(scale, "blocks", padding, add.trt.DataType.E8M0), dtype, 1)
    else:
        by_row = t.constant(scale, "rows", lambda s: s.repeat_interleave(size, 0)[:rows])
        b = add.decode(weight, by_row, format, add.late_unit(x_scale))
    return add.cast(a, dtype), add.cast(b, dtype)


def _padding(rows: int, columns: int, byte: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that fills a matrix of 8-bit values up to this shape."""

    def pad(matrix: torch.Tensor) -> torch.Tensor:
        margins = 0, columns - matrix.shape[1], 0, rows - matrix.shape[0]
        padded = torch.nn.functional.pad(matrix.view(torch.uint8), margins, value=byte)
        return padded.view(matrix.dtype) if any(margins) else matrix

    return pad
