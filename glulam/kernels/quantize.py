"""A formula and then a number format, with nothing written in between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from glulam.errors import ArgumentError
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import IDENTITY, Formula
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
from glulam.kernels.target import target_of
from glulam.quantization.formats import Format, Quantized

_APPROXIMATED = {"erf", "exp", "log", "log1p", "sigmoid", "tanh"}
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with this has a whole number in its low byte
_INFINITY_BITS = tl.constexpr(0x7F800000)
_LARGEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).max)


class Job(NamedTuple):
    """What each kernel here reads and writes.

    `exact` is whether the formula can hit a tie between two codes, which 16-bit data is full of.
    `ragged` is whether the last block of a row is partial.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    matrices: Any
    width: int
    exact: tl.constexpr
    ragged: tl.constexpr


@triton.jit
def _values(
    job, rows, start, height, FORMULA, LAYOUT, COLUMNS: tl.constexpr, PADDED: tl.constexpr = True
):
    """A tile of the formula's results. Past the edges it holds zeros only if PADDED."""
    y = FORMULA(*read(job.matrices, rows, start, height, job.width, LAYOUT, COLUMNS))
    if PADDED:
        y = tl.where(span(rows, start, height, job.width, COLUMNS)[1], y, 0.0)
    return y


@triton.jit
def _divide(x, scale, BOUNDED: tl.constexpr):
    """x / scale, correctly rounded, in three instructions an element instead of ten.

    Unless the quotient is known to be BOUNDED, a clamp keeps infinity from becoming NaN.
    """
    reciprocal = 1.0 / scale
    quotient = x * reciprocal
    if not BOUNDED:
        quotient = tl.clamp(quotient, -1024.0, 1024.0)
    excess = tl.fma(quotient, tl.minimum(scale, _LARGEST_FLOAT), x * -1.0)
    return tl.fma(excess, reciprocal * -1.0, quotient)


@triton.jit
def _fitted_codes(job, y, scale):
    """`to_codes` under a scale from the values' own maximum, which leaves nothing to saturate."""
    CODES: tl.constexpr = job.codes.dtype.element_ty
    scaled = _divide(y, scale, True) if job.exact else y * (1.0 / scale)
    if CODES == tl.int8:
        whole = (scaled + _ROUNDER).to(tl.int32, bitcast=True)
        if job.exact:  # the layers' code for a NaN, which the scale carries in any case
            whole = tl.where(scale <= _LARGEST_FLOAT, whole, 0)
        return whole.to(tl.int8)
    else:
        return to_codes(scaled, CODES)


@triton.jit
def _larger(maxima, y):
    return tl.maximum(maxima, tl.abs(y), propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["height"])
def _find_maximum(
    job,
    height,
    maximum,
    FORMULA: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Raise `maximum` to the bits of the largest finite magnitude."""
    rows, start = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    bits = magnitude_bits(_values(job, rows, start, height, FORMULA, LAYOUT, COLUMNS))
    tl.atomic_max(maximum, tl.max(tl.where(bits < _INFINITY_BITS, bits, 0)), sem="relaxed")


@triton.jit(do_not_specialize=["height"])
def _quantize_tensor(
    job,
    height,
    maximum,
    FORMULA: tl.constexpr,
    LAYOUT: tl.constexpr,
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
    y = _values(job, rows, start, height, FORMULA, LAYOUT, COLUMNS, False)
    store_scaled(job, y, scale, rows, start, height)


@triton.jit
def store_scaled(job, y, scale, rows, start, height):
    """Store a tile's codes under one given scale."""
    scaled = _divide(y, scale, False) if job.exact else y * (1.0 / scale)
    write(job.codes, to_codes(scaled, job.codes.dtype.element_ty), rows, start, height, job.width)


@triton.jit(do_not_specialize=["height"])
def _quantize_blocks(
    job,
    height,
    BLOCK: tl.constexpr,
    FORMULA: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    rows, start = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    y = _values(job, rows, start, height, FORMULA, LAYOUT, COLUMNS, job.ragged)
    store_blocks(job, y, rows, start, height, BLOCK)


@triton.jit
def store_blocks(job, y, rows, start, height, BLOCK: tl.constexpr):
    """Store the codes of a tile that is zero past the edges, and a scale for each BLOCK of it."""
    CODES: tl.constexpr = job.codes.dtype.element_ty
    ROWS: tl.constexpr = y.shape[0]
    COLUMNS: tl.constexpr = y.shape[1]
    y = y.reshape(ROWS, COLUMNS // BLOCK, BLOCK)
    maximum = tl.max(magnitude_bits(y), 2)
    if job.scales.dtype.element_ty == tl.uint8:
        scale = exponent_scale(maximum)
        inverse = exponent_value((254 - scale) & 255)  # 255, a NaN, stays 255
        codes = to_codes(y * inverse[:, :, None], CODES)
    else:
        scale = float_scale(maximum, CODES)
        codes = _fitted_codes(job, y, scale[:, :, None])
    write(job.codes, codes.reshape(ROWS, COLUMNS), rows, start, height, job.width)
    write(job.scales, scale, rows, start // BLOCK, height, tl.cdiv(job.width, BLOCK))


@triton.jit(do_not_specialize=["height"])
def _quantize_held_rows(
    job,
    height,
    PIECES: tl.constexpr,
    FORMULA: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A row waits in registers for its scale, in pieces so that its width need be no power of 2."""
    CODES: tl.constexpr = job.codes.dtype.element_ty
    rows, _ = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    pieces = ()
    maxima = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.static_range(PIECES):
        y = _values(
            job, rows, index * COLUMNS, height, FORMULA, LAYOUT, COLUMNS, index == PIECES - 1
        )
        pieces += (y,)  # type: ignore[assignment]
        maxima = _larger(maxima, y)
    scale = float_scale(tl.max(magnitude_bits(maxima), 1, keep_dims=True), CODES)
    for index in tl.static_range(PIECES):
        codes = _fitted_codes(job, pieces[index], scale)
        write(job.codes, codes, rows, index * COLUMNS, height, job.width)
    tl.store(job.scales + rows, scale, rows < height)


@triton.jit(do_not_specialize=["height"])
def _quantize_rows_twice(
    job,
    height,
    PIECES: tl.constexpr,
    FORMULA: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Each of a row's programs finds its scale, and then computes its own pieces again.

    One program serves a row that is too wide for its registers. Several put idle processors to use.
    """
    CODES: tl.constexpr = job.codes.dtype.element_ty
    rows, first = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    maxima = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in tl.range(PIECES, loop_unroll_factor=PIECES if PIECES <= 8 else 4):
        y = _values(job, rows, index * COLUMNS, height, FORMULA, LAYOUT, COLUMNS)
        maxima = _larger(maxima, y)
    scale = float_scale(tl.max(magnitude_bits(maxima), 1, keep_dims=True), CODES)
    for index in range(tl.program_id(0), PIECES, tl.num_programs(0)):
        y = _values(job, rows, index * COLUMNS, height, FORMULA, LAYOUT, COLUMNS, False)
        write(job.codes, _fitted_codes(job, y, scale), rows, index * COLUMNS, height, job.width)
    tl.store(job.scales + rows, scale, (rows < height) & (first == 0))


def _tile(operands: Operands, block: int) -> Tile:
    width = operands.shape[-1]
    size, warps = (2048, 4) if operands.height * width > 1 << 20 else (512, 4)
    return shape_tile(size, warps, width, operands.matrices[0].column_stride > 1, block)


def _plan_rows(operands: Operands, formula: Formula) -> tuple[Any, Tile, int, int | None]:
    """The kernel, its tile, the columns that the grid covers, and a thread's registers.

    A thread takes 8 elements from each piece of a row.
    """
    first, width = operands.matrices[0], operands.shape[-1]
    idle = operands.height * -(-width // 2048) <= target_of(first.data.device).processors
    if idle and width > 4096 and not (formula.steps or first.factors):
        return _quantize_rows_twice, Tile(1, 2048, 8), width, 128  # all loads in flight at once
    # A thread holds up to 64 results, or 256 bytes of input. On an H100 at 8192 x 12288, half as
    # many warps lose 22% on int32 input, and twice as many up to 32% on bfloat16.
    size = max(4, first.data.itemsize * formula.arity)
    warps = max(4, triton.next_power_of_2(-(-width * size // 8192)))
    if warps > 16:
        return _quantize_rows_twice, Tile(1, 4096, 16), 1, None
    registers = 64 if warps == 16 and size >= 8 else None  # two programs to a processor
    return _quantize_held_rows, shape_tile(256 * warps, warps, width, False), 1, registers


def quantize(
    formula: Formula | None,
    *operands: torch.Tensor,
    format: Format,
    scale: torch.Tensor | None = None,
    layout: GateLayout | None = None,
    input_scales: Sequence[torch.Tensor] = (),
    input_block: int = 1,
    dependent: bool = False,
) -> Quantized[torch.Tensor]:
    """What `activate` computes, taken from float32 straight to `format`.

    `scale` is a static one for the whole tensor. This is one launch, except that finding a whole
    tensor's scale takes a pass of its own. A last block may be partial.
    """
    x, source = operands[0], gather(operands, layout, input_scales, input_block)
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
    formula = formula or IDENTITY
    exact = _APPROXIMATED.isdisjoint(op for op, _ in formula.steps)
    ragged = width % (format.columns or 1) != 0
    job = Job(codes, scale, source.matrices, width, tl.constexpr(exact), tl.constexpr(ragged))

    def launch(kernel: Any, tile: Tile, columns: int, detail: Any, **options: Any) -> None:
        arguments = job, height, detail, jit_formula(formula), layout, tile.rows, tile.columns
        options |= dependence(x.device, dependent)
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
        kernel, tile, columns, registers = _plan_rows(source, formula)
        launch(kernel, tile, columns, -(-width // tile.columns), maxnreg=registers)
    return Quantized(codes, scale, format)
