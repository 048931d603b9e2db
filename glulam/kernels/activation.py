"""A formula over whole tensors, in one launch: an activation, or its backward."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula
from glulam.kernels.codegen import jit_formula
from glulam.kernels.operands import (
    Operands,
    Tile,
    await_inputs,
    dependence,
    gather,
    locate,
    read,
    shape_tile,
    write,
    write_packed,
)


@triton.jit(do_not_specialize=["height"])
def _activate(
    out,
    matrices,
    height,
    width,
    FORMULA: tl.constexpr,
    LAYOUT: tl.constexpr,
    PACKS_RESULTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    rows, start = locate(ROWS, COLUMNS)
    await_inputs(DEPENDENT)
    y = FORMULA(*read(matrices, rows, start, height, width, LAYOUT, COLUMNS))
    if PACKS_RESULTS:
        write_packed(out, y[0], y[1], rows, start, height, width, LAYOUT)
    else:
        write(out, y, rows, start, height, width)


def _tile(operands: Operands, width: int) -> Tile:
    """On an H100, any tile of 1024 to 4096 fills the memory bus; a small launch likes 512 best."""
    size = 1024 if operands.height * width > 1 << 20 else 512
    return shape_tile(size, 4, width, operands.matrices[0].column_stride > 1)


def activate(
    formula: Formula,
    *operands: torch.Tensor,
    layout: GateLayout | None = None,
    dtype: torch.dtype | None = None,
    input_scales: Sequence[torch.Tensor] = (),
    input_block: int = 1,
    dependent: bool = False,
) -> torch.Tensor:
    """`formula` of tensors of one shape, computed in float32 and rounded once to `dtype`.

    With `layout` the first tensor holds a gate and a linear part, and a formula's two results
    are packed likewise. That tensor is first multiplied by each of `input_scales`, which broadcast
    against its blocks of `input_block` columns; uint8 ones are E8M0. A `dependent` launch lets the
    next kernel start before this one has its inputs.
    """
    x, source = operands[0], gather(operands, layout, input_scales, input_block)
    packs = len(formula.results) == 2
    dtype = dtype or torch.promote_types(x.dtype, operands[-1].dtype)
    out = x.new_empty(x.shape if packs else source.shape, dtype=dtype)
    if out.numel() == 0:
        return out
    width = source.shape[-1] if source.shape else 1
    tile = _tile(source, width)
    with torch.cuda.device_of(x):
        _activate[tile.grid(source.height, width)](
            out,
            source.matrices,
            source.height,
            width,
            jit_formula(formula),
            layout,
            packs,
            tile.rows,
            tile.columns,
            num_warps=tile.warps,
            **dependence(x.device, dependent),
        )
    return out
