"""How the elementwise kernels see tensors: as rows, read and written in tiles of float32.

A tile is `rows` [R, 1] by COLUMNS columns from `start`. `width` counts the columns of a result, so
a packed tensor has twice as many. All offsets are 64-bit.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glulam.errors import ArgumentError
from glulam.formula.gates import GateLayout
from glulam.kernels.numbers import exponent_value
from glulam.kernels.target import launches_early

_LONGEST_GRID_AXIS = 65535


class Factor(NamedTuple):
    """A matrix of scales, each for `block` columns, or for a whole row if `block` is 0."""

    data: torch.Tensor
    row_stride: int
    column_stride: int
    block: tl.constexpr


class Rows(NamedTuple):
    """A matrix whose values are its data times its factors."""

    data: torch.Tensor
    row_stride: int
    column_stride: int
    factors: tuple[Factor, ...] = ()


class Operands(NamedTuple):
    """What a launch reads. `shape` is that of a result, which has `height` rows."""

    matrices: tuple[Rows, ...]
    shape: tuple[int, ...]
    height: int


def as_rows(x: torch.Tensor, scales: Sequence[torch.Tensor] = (), block: int = 1) -> Rows:
    """`x` in place, unless its leading axes have no common stride."""
    matrix = x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), *x.shape[-1:] or (1,))
    factors = []
    for scale in scales:
        blocks = -(-matrix.shape[1] // block)
        data, row_stride, column_stride, _ = as_rows(scale.expand(*x.shape[:-1], blocks))
        shared = blocks == 1 or column_stride == 0
        factors.append(
            Factor(data, row_stride, column_stride, tl.constexpr(0 if shared else block))
        )
    return Rows(matrix, matrix.stride(0), matrix.stride(1), tuple(factors))


def gather(
    tensors: Sequence[torch.Tensor],
    layout: GateLayout | None,
    scales: Sequence[torch.Tensor],
    block: int,
) -> Operands:
    """`layout` and `scales` belong to the first tensor."""
    first, *others = tensors
    shape = tuple(first.shape)
    if layout:
        shape = (*shape[:-1], layout.channels(shape[-1]))
    for other in others:
        if other.shape != shape or other.device != first.device:
            raise ArgumentError(
                f"expected an operand of shape {list(shape)} on {first.device}, "
                f"not {list(other.shape)} on {other.device}"
            )
    matrices = (as_rows(first, scales, block), *map(as_rows, others))
    return Operands(matrices, shape, matrices[0].data.shape[0])


class Tile(NamedTuple):
    """The work of one program."""

    rows: int
    columns: int
    warps: int

    def grid(self, height: int, width: int) -> tuple[int, int, int]:
        """Columns run fastest, as in memory. Rows take two axes, since those are short."""
        down = -(-height // self.rows)
        layers = -(-down // _LONGEST_GRID_AXIS)
        return -(-width // self.columns), -(-down // layers), layers


@functools.cache
def shape_tile(size: int, warps: int, width: int, transposed: bool, least: int = 4) -> Tile:
    """`size` elements that lie close together in memory, at least `least` of them in a row."""
    columns = max(least, min(32 if transposed else size, triton.next_power_of_2(width)))
    return Tile(max(1, size // columns), columns, warps)


def dependence(device: torch.device, dependent: bool) -> dict[str, Any]:
    """A launch's options for being set up while the kernel ahead of it ends.

    That is safe after any kernel. Only a `dependent` launch lets the next one start early as well.
    """
    if not launches_early(device):
        return {"DEPENDENT": None}
    return {"DEPENDENT": dependent, "launch_pdl": True}


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr):
    if DEPENDENT is not None:
        if DEPENDENT:
            gdc_launch_dependents()
        gdc_wait()


@triton.jit
def locate(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's `rows` and `start` in `Tile.grid`."""
    down = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    rows = down.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, tl.program_id(0).to(tl.int64) * COLUMNS


@triton.jit
def span(rows, start, height, width, COLUMNS: tl.constexpr):
    """A tile's columns, and which of its elements exist."""
    columns = start + tl.arange(0, COLUMNS)[None, :]
    return columns, (rows < height) & (columns < width)


@triton.jit
def _address(matrix, rows, columns):
    return matrix.data + rows * matrix.row_stride + columns * matrix.column_stride


@triton.jit
def _multipliers(factor, rows, columns, inside, height):
    if factor.block == 0:
        scale = tl.load(factor.data + rows * factor.row_stride, rows < height)
    else:
        address = _address(factor, rows, columns // factor.block)
        scale = tl.load(address, inside, eviction_policy="evict_last")  # other rows may share it
    return exponent_value(scale) if scale.dtype == tl.uint8 else scale.to(tl.float32)


@triton.jit
def _load(matrix, rows, columns, inside, height):
    x = tl.load(_address(matrix, rows, columns), inside).to(tl.float32)
    for index in tl.static_range(len(matrix.factors)):
        x *= _multipliers(matrix.factors[index], rows, columns, inside, height)
    return x


@triton.constexpr_function
def _is_fine(layout):
    """Whether blocks are narrower than a 16-byte access, which then has to take in both parts."""
    return layout.interleave in (1, 2, 4)


@triton.jit
def _packed_columns(columns, width, LAYOUT: tl.constexpr):
    """Where the first and the second part keep these columns."""
    if LAYOUT.interleave is None:
        return columns, columns + width
    else:
        first = columns // LAYOUT.interleave * (2 * LAYOUT.interleave)
        first += columns % LAYOUT.interleave
        return first, first + LAYOUT.interleave


@triton.jit
def _load_packed(matrix, rows, start, height, width, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr):
    if _is_fine(LAYOUT):
        columns, inside = span(rows, 2 * start, height, 2 * width, 2 * COLUMNS)
        x = _load(matrix, rows, columns, inside, height)
        x = x.reshape(rows.shape[0], COLUMNS // LAYOUT.interleave, 2, LAYOUT.interleave)
        first, second = x.permute(0, 1, 3, 2).reshape(rows.shape[0], COLUMNS, 2).split()
    else:
        columns, inside = span(rows, start, height, width, COLUMNS)
        left, right = _packed_columns(columns, width, LAYOUT)
        first = _load(matrix, rows, left, inside, height)
        second = _load(matrix, rows, right, inside, height)
    return (first, second) if LAYOUT.gate_first else (second, first)


@triton.jit
def read(matrices, rows, start, height, width, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr):
    """A tuple with a tile of each matrix; the first gives a gate and a linear part if packed."""
    columns, inside = span(rows, start, height, width, COLUMNS)
    if LAYOUT is None:
        tiles = (_load(matrices[0], rows, columns, inside, height),)
    else:
        tiles = _load_packed(matrices[0], rows, start, height, width, LAYOUT, COLUMNS)
    for index in tl.static_range(1, len(matrices)):
        tiles += (_load(matrices[index], rows, columns, inside, height),)  # type: ignore[assignment]
    return tiles


@triton.jit
def prefetch(addresses):
    """Start these on their way to L2. That is safe even while the kernel ahead is writing them.

    Weights pass through L2 and leave nothing else there, and a later miss would queue behind more.
    """
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def prefetch_tiles(matrices, rows, start, height, width, COLUMNS: tl.constexpr):
    """The same for what `read` will take."""
    columns = tl.minimum(start + 16 * tl.arange(0, COLUMNS // 16)[None, :], width - 1)
    for index in tl.static_range(len(matrices)):
        prefetch(_address(matrices[index], tl.minimum(rows, height - 1), columns))


@triton.jit
def write(out, x, rows, start, height, width):
    """Store a tile in a contiguous matrix."""
    columns, inside = span(rows, start, height, width, x.shape[1])
    tl.store(out + rows * width + columns, x, inside)


@triton.jit
def write_packed(out, gate, linear, rows, start, height, width, LAYOUT: tl.constexpr):
    """The inverse of `read`, into a contiguous matrix."""
    ROWS: tl.constexpr = gate.shape[0]
    COLUMNS: tl.constexpr = gate.shape[1]
    first, second = (gate, linear) if LAYOUT.gate_first else (linear, gate)
    if _is_fine(LAYOUT):
        x = tl.join(first, second).to(out.dtype.element_ty)
        x = x.reshape(ROWS, COLUMNS // LAYOUT.interleave, LAYOUT.interleave, 2)
        x = x.permute(0, 1, 3, 2).reshape(ROWS, 2 * COLUMNS)
        write(out, x, rows, 2 * start, height, 2 * width)
    else:
        columns, inside = span(rows, start, height, width, COLUMNS)
        left, right = _packed_columns(columns, width, LAYOUT)
        tl.store(out + rows * 2 * width + left, first, inside)
        tl.store(out + rows * 2 * width + right, second, inside)
