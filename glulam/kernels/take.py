"""Rows of a table, as an embedding takes them."""

import torch
import triton
import triton.language as tl

from glulam.kernels.operands import (
    as_rows,
    await_inputs,
    dependence,
    locate,
    read,
    shape_tile,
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
