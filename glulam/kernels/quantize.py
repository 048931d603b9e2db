"""A formula and then a number format, with nothing written in between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from glulam.errors import ArgumentError
from glulam.formula import Formula
from glulam.kernels.codegen import jit_formula
from glulam.kernels.numbers import (
    exponent_scale,
    exponent_value,
    float_scale,
    magnitude_bits,
    to_codes,
)
from glulam.kernels.operands import (
    Operands,
    Tile,
    await_inputs,
    dependence,
    gather,
    locate,
    read,
    shape_tile,
    span,
    write,
)
from glulam.packing import Packing
from glulam.quantization.formats import Format, Quantized

_IDENTITY = Formula(1, (), (0,))
_INFINITY_BITS = tl.constexpr(0x7F800000)
_LARGEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).max)
_WIDEST_HELD_ROW = 32768


class _Job(NamedTuple):
    """What each kernel here reads and writes."""

    codes: torch.Tensor
    scales: torch.Tensor
    matrices: Any
    width: int


@triton.jit
def _values(job, rows, start, height, FORMULA, PACKING, COLUMNS: tl.constexpr):
    """A tile of the formula's results, with zeros past the edges."""
    y = FORMULA(*read(job.matrices, rows, start, height, job.width, PACKING, COLUMNS))
    return tl.where(span(rows, start, height, job.width, COLUMNS)[1], y, 0.0)


@triton.jit
def _divide(x, scale, BOUNDED: tl.constexpr):
    """x / scale, correctly rounded, in three instructions an element instead of ten.

    A bare product with the reciprocal would round ties, which 16-bit data is full of, the wrong
    way. Unless the quotient is known to be BOUNDED, a clamp keeps infinity from becoming NaN.
    """
    reciprocal = tl.div_rn(1.0, scale)
    quotient = x * reciprocal
    if not BOUNDED:
        quotient = tl.clamp(quotient, -1024.0, 1024.0)
    excess = tl.fma(quotient, tl.minimum(scale, _LARGEST_FLOAT), x * -1.0)
    return tl.fma(excess, reciprocal * -1.0, quotient)


@triton.jit(do_not_specialize=["height"])
def _find_maximum(
    job,
    height,
    maximum,
    FORMULA: tl.constexpr,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Raise `maximum` to the bits of the largest finite magnitude."""
    rows, start = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    bits = magnitude_bits(_values(job, rows, start, height, FORMULA, PACKING, COLUMNS))
    tl.atomic_max(maximum, tl.max(tl.where(bits < _INFINITY_BITS, bits, 0)), sem="relaxed")


@triton.jit(do_not_specialize=["height"])
def _quantize_tensor(
    job,
    height,
    maximum,
    FORMULA: tl.constexpr,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """One scale for all: that of `maximum`, or if this is None the one in `job`."""
    CODES: tl.constexpr = job.codes.dtype.element_ty
    rows, start = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    if maximum is None:
        scale = tl.load(job.scales).to(tl.float32)
    else:
        scale = float_scale(tl.load(maximum), CODES)
        tl.store(job.scales, scale, (start == 0) & (tl.program_id(1) == 0))
    y = FORMULA(*read(job.matrices, rows, start, height, job.width, PACKING, COLUMNS))
    write(job.codes, to_codes(_divide(y, scale, False), CODES), rows, start, height, job.width)


@triton.jit(do_not_specialize=["height"])
def _quantize_blocks(
    job,
    height,
    BLOCK: tl.constexpr,
    FORMULA: tl.constexpr,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    CODES: tl.constexpr = job.codes.dtype.element_ty
    rows, start = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    y = _values(job, rows, start, height, FORMULA, PACKING, COLUMNS)
    y = y.reshape(ROWS, COLUMNS // BLOCK, BLOCK)
    maximum = tl.max(magnitude_bits(y), 2)
    if job.scales.dtype.element_ty == tl.uint8:
        scale = exponent_scale(maximum)
        scaled = y * exponent_value((254 - scale) & 255)[:, :, None]  # 255, a NaN, stays 255
    else:
        scale = float_scale(maximum, CODES)
        scaled = _divide(y, scale[:, :, None], True)
    codes = to_codes(scaled, CODES).reshape(ROWS, COLUMNS)
    write(job.codes, codes, rows, start, height, job.width)
    write(job.scales, scale, rows, start // BLOCK, height, tl.cdiv(job.width, BLOCK))


@triton.jit(do_not_specialize=["height"])
def _quantize_held_rows(
    job,
    height,
    PIECES: tl.constexpr,
    FORMULA: tl.constexpr,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A row waits in registers for its scale, in pieces so that its width need be no power of 2."""
    CODES: tl.constexpr = job.codes.dtype.element_ty
    rows, _ = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    inputs = ()
    for index in tl.static_range(PIECES):
        inputs += (read(job.matrices, rows, index * COLUMNS, height, job.width, PACKING, COLUMNS),)
    tl.debug_barrier()  # or the assembler would put off each load until its piece's turn
    pieces = ()
    bits = tl.zeros((ROWS, COLUMNS), tl.int32)
    for index in tl.static_range(PIECES):
        y = FORMULA(*inputs[index])
        if index == PIECES - 1:
            y = tl.where(span(rows, index * COLUMNS, height, job.width, COLUMNS)[1], y, 0.0)
        pieces += (y,)
        bits = tl.maximum(bits, magnitude_bits(y))
    scale = float_scale(tl.max(bits, 1, keep_dims=True), CODES)
    for index in tl.static_range(PIECES):
        codes = to_codes(_divide(pieces[index], scale, True), CODES)
        write(job.codes, codes, rows, index * COLUMNS, height, job.width)
    tl.store(job.scales + rows, scale, rows < height)


@triton.jit(do_not_specialize=["height"])
def _quantize_streamed_rows(
    job,
    height,
    PIECES: tl.constexpr,
    FORMULA: tl.constexpr,
    PACKING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A row too wide for the registers is computed twice, the second time out of the cache."""
    CODES: tl.constexpr = job.codes.dtype.element_ty
    rows, _ = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    bits = tl.zeros((ROWS, COLUMNS), tl.int32)
    for index in range(PIECES):
        y = _values(job, rows, index * COLUMNS, height, FORMULA, PACKING, COLUMNS)
        bits = tl.maximum(bits, magnitude_bits(y))
    scale = float_scale(tl.max(bits, 1, keep_dims=True), CODES)
    for index in range(PIECES):
        y = _values(job, rows, index * COLUMNS, height, FORMULA, PACKING, COLUMNS)
        codes = to_codes(_divide(y, scale, True), CODES)
        write(job.codes, codes, rows, index * COLUMNS, height, job.width)
    tl.store(job.scales + rows, scale, rows < height)


def _tile(operands: Operands, block: int) -> Tile:
    width = operands.shape[-1]
    size, warps = (2048, 4) if operands.height * width > 1 << 20 else (512, 4)
    return shape_tile(size, warps, width, operands.matrices[0].column_stride > 1, block)


def _row_tile(operands: Operands) -> Tile:
    """Each thread takes eight elements, which is 16 bytes of input, from each piece of a row."""
    width = operands.shape[-1]
    per_thread = 8 if operands.height <= 256 else 32
    warps = min(32, max(4, triton.next_power_of_2(width // (32 * per_thread) + 1) // 2))
    return shape_tile(256 * warps, warps, width, False)


def quantize(
    formula: Formula | None,
    *operands: torch.Tensor,
    format: Format,
    scale: torch.Tensor | None = None,
    packing: Packing | None = None,
    input_scales: Sequence[torch.Tensor] = (),
    input_block: int = 1,
    dependent: bool = False,
) -> Quantized[torch.Tensor]:
    """What `activate` computes, taken from float32 straight to `format`.

    `scale` is a static one for the whole tensor. This is one launch, except that finding a whole
    tensor's scale takes a pass of its own. A last block may be partial.
    """
    x, source = operands[0], gather(operands, packing, input_scales, input_block)
    per_tensor = format.rows is None and format.columns is None
    if not per_tensor and (format.rows != 1 or scale is not None):
        kind = "dynamic" if scale is None else "static"
        raise ArgumentError(f"no kernel quantizes to {format} with {kind} scales")
    height, width, static = source.height, source.shape[-1], scale is not None
    codes = x.new_empty(source.shape, dtype=format.dtype)
    if codes.numel() == 0:
        scale = format.scale_for(codes.float()) if scale is None else scale
        return Quantized(codes, scale, format)
    if scale is None:
        scale = x.new_empty(format.scale_shape(source.shape), dtype=format.scale_dtype)
    job, function = _Job(codes, scale, source.matrices, width), jit_formula(formula or _IDENTITY)

    def launch(kernel: Any, tile: Tile, columns: int, detail: Any) -> None:
        arguments = job, height, detail, function, packing, tile.rows, tile.columns
        options = dependence(x.device, dependent)
        with torch.cuda.device_of(x):
            kernel[tile.grid(height, columns)](*arguments, num_warps=tile.warps, **options)

    if per_tensor:
        tile, maximum = _tile(source, 4), None if static else x.new_zeros(1, dtype=torch.int32)
        if not static:
            launch(_find_maximum, tile, width, maximum)
        launch(_quantize_tensor, tile, width, maximum)
    elif format.columns is not None:
        launch(_quantize_blocks, _tile(source, format.columns), width, format.columns)
    else:
        tile = _row_tile(source)
        kernel = _quantize_held_rows if width <= _WIDEST_HELD_ROW else _quantize_streamed_rows
        launch(kernel, tile, 1, -(-width // tile.columns))
    return Quantized(codes, scale, format)
