"""A formula, a norm, another formula and a number format, with each row held in registers.

That is a residual add, a layer or RMS norm with its weights, and the next linear's quantization.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from glulam.formula.tracing import Formula
from glulam.kernels.codegen import jit_formula
from glulam.kernels.operands import (
    Tile,
    await_inputs,
    dependence,
    gather,
    locate,
    prefetch_tiles,
    read,
    span,
    write,
)
from glulam.kernels.quantize import Job, store_blocks, store_scaled
from glulam.quantization.formats import Format

WIDEST = 16384
"""The longest row that a program's registers hold."""

_FEW_ROWS = tl.constexpr(64)
"""Up to these, the kernel's time is its wait for the residual and the weights."""


@triton.jit(do_not_specialize=["height"])
def _normalize(
    sums,
    results,
    job,
    inputs,
    weights,
    height,
    width,
    eps,
    BEFORE: tl.constexpr,
    CENTERED: tl.constexpr,
    AFTER: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """BLOCK is the columns that share a scale which is found here; 0 for a static scale."""
    rows, start = locate(ROWS, COLUMNS)
    if DEPENDENT is not None:  # noqa: SIM102 (Triton prunes only a test of a constexpr alone)
        if height <= _FEW_ROWS:
            prefetch_tiles(inputs, rows, start, height, width, COLUMNS)
            if weights is not None:
                prefetch_tiles(weights, rows, start, height, width, COLUMNS)
    await_inputs(DEPENDENT)
    factors = () if weights is None else read(weights, rows, start, height, width, None, COLUMNS)
    inside = span(rows, start, height, width, COLUMNS)[1]
    x = BEFORE(*read(inputs, rows, start, height, width, None, COLUMNS))
    if sums is not None:
        write(sums, x, rows, start, height, width)
    x = tl.where(inside, x, 0.0)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / width, 0.0)
    y = AFTER(x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + eps), *factors)
    if results is not None:
        write(results, y, rows, start, height, width)
    if job is not None:
        if BLOCK:
            store_blocks(job, tl.where(inside, y, 0.0), rows, start, height, BLOCK)
        else:
            store_scaled(job, y, tl.load(job.scales), rows, start, height)


@dataclass(frozen=True)
class Norm:
    """after(normalized(before(*inputs)), *weights). Both formulas round their own results.

    The results of `before` and `after` are stored in the dtypes that are given for them, if any.
    """

    before: Formula
    eps: float
    centered: bool
    after: Formula
    sum_dtype: torch.dtype | None
    dtype: torch.dtype | None
    format: Format | None

    def __call__(self, scale: torch.Tensor | None, *operands: torch.Tensor) -> Any:
        """What is stored: the sum, the result, the codes, and their scale unless one is given."""
        operands = torch.broadcast_tensors(*operands)
        x, count, format = operands[0], self.before.arity, self.format
        inputs, width = gather(operands[:count], None, (), 1), x.shape[-1]
        sums, results = (d and x.new_empty(x.shape, dtype=d) for d in (self.sum_dtype, self.dtype))
        stored: list[Any] = [sums, results]
        job, block = None, 0
        columns = max(triton.next_power_of_2(width), (format and format.columns) or 16)
        if format:
            stored.append(x.new_empty(x.shape, dtype=format.dtype))
            if scale is None:
                scale = x.new_empty(format.scale_shape(x.shape), dtype=format.scale_dtype)
                stored, block = [*stored, scale], format.columns or columns
            job = Job(stored[2], scale, (), width, tl.constexpr(True), tl.constexpr(True))
        if x.numel():
            weights = _matrices(operands[count:])
            tile = Tile(max(1, 512 // columns), columns, min(max(columns // 512, 2), 16))
            formulas = jit_formula(self.before), self.centered, jit_formula(self.after)
            sizes = inputs.height, width, self.eps, *formulas, block, tile.rows, tile.columns
            with torch.cuda.device_of(x):
                _normalize[tile.grid(inputs.height, width)](
                    *(sums, results, job, inputs.matrices, weights, *sizes),
                    num_warps=tile.warps,
                    **dependence(x.device, True),
                )
        found = tuple(y for y in stored if y is not None)
        return found if len(found) > 1 else found[0]


def _matrices(tensors: Sequence[torch.Tensor]) -> Any:
    return gather(tensors, None, (), 1).matrices if tensors else None
