"""Rows of a table, as an embedding takes them, and columns, as a weight's order does."""

import torch
import triton
import triton.language as tl

from glulam.kernels.operands import (
    as_rows,
    await_inputs,
    dependence,
    locate,
    prefetch,
    read,
    shape_tile,
    span,
    write,
)


@triton.jit(do_not_specialize=["length", "height"], do_not_specialize_on_alignment=["indices"])
def _take(
    out,
    table,
    indices,
    length,
    height,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    rows, start = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    found = tl.load(indices + rows, rows < height, 0).to(tl.int64)
    found = tl.minimum(tl.maximum(found, 0), length - 1)
    y = read((table,), found, start, length, width, None, COLUMNS)[0]
    write(out, y, rows, start, height, width)


def take(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """The op of that name on the first axis of a matrix. Indices are moved into range."""
    (length, width), height = table.shape, indices.numel()
    out, tile = table.new_empty(*indices.shape, width), shape_tile(1024, 4, width, False)
    _take[tile.grid(height, width)](
        *(out, as_rows(table), indices.contiguous(), length, height, width),
        *(tile.rows, tile.columns),
        **dependence(table.device, True),
    )
    return out


@triton.jit(do_not_specialize=["height"], do_not_specialize_on_alignment=["indices"])
def _take_columns(
    out,
    x,
    indices,
    length,
    height,
    width,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    rows, start = locate(ROWS, COLUMNS)
    columns, inside = span(rows, start, height, width, COLUMNS)
    if DEPENDENT is not None:
        prefetch(indices + tl.minimum(columns, width - 1))
    await_inputs(DEPENDENT)
    found = tl.minimum(tl.maximum(tl.load(indices + columns, columns < width, 0), 0), length - 1)
    y = tl.load(x.data + rows * x.row_stride + found.to(tl.int64) * x.column_stride, inside)
    tl.store(out + rows * width + columns, y, inside)


def take_columns(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """The same on the last axis, for a vector of indices."""
    height, width = table.shape[:-1].numel(), len(indices)
    tile = shape_tile(1024 if height > 16 else 256, 4, width, False)
    out = table.new_empty(*table.shape[:-1], width)
    _take_columns[tile.grid(height, width)](
        *(out, as_rows(table), indices.contiguous(), table.shape[-1], height, width),
        *(tile.rows, tile.columns),
        **dependence(table.device, True),
    )
    return out
