"""(x A^T) B^T for few tokens and a small rank, as in a LoRA adapter.

A matmul would leave A's few rows to one SM. Here many programs share them, and both kernels are
so small that the matmul after them starts to fetch its weights at once.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from glulam.kernels.operands import await_inputs, dependence

HIGHEST_RANK, _MOST_TOKENS = 256, 16
_TILE = 8192
"""The entries of A or B that one program holds."""


@triton.jit
def _tile(matrix, row, column, height, WIDTH, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The addresses of a tile of a contiguous matrix, and which of them exist."""
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    return matrix + rows * WIDTH + columns, (rows < height) & (columns < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _to_rank(
    parts,
    x,
    a,
    tokens,
    RANK: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Each of `parts` [count, TOKENS, RANK] gets the sums over STEP of the depth."""
    part, rank = tl.program_id(0), 16 * tl.program_id(1)
    weight = tl.load(*_tile(a, rank, part * STEP, RANK, DEPTH, 16, STEP), 0.0)
    await_inputs(DEPENDENT)
    rows = tl.load(*_tile(x, 0, part * STEP, tokens, DEPTH, TOKENS, STEP), 0.0)
    weight = weight.reshape(16, 4, STEP // 4).permute(1, 0, 2)  # a quarter for each warp
    rows = rows.reshape(TOKENS, 4, STEP // 4).permute(1, 2, 0)
    at, inside = _tile(parts + part * TOKENS * RANK, 0, rank, tokens, RANK, TOKENS, 16)
    tl.store(at, tl.sum(tl.dot(weight, rows, input_precision="ieee"), 0).T, inside)


@triton.jit(do_not_specialize=["tokens"])
def _from_rank(
    out,
    parts,
    b,
    tokens,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Adds up the parts, in a fixed order, and multiplies them by COLUMNS rows of B."""
    column = tl.program_id(0) * COLUMNS
    weight = tl.load(*_tile(b, column, 0, WIDTH, RANK, COLUMNS, RANKS), 0.0)
    await_inputs(DEPENDENT)
    at, inside = _tile(parts, 0, 0, tokens, RANK, TOKENS, RANKS)
    inner = tl.zeros((TOKENS, RANKS), tl.float32)
    for first in range(0, PARTS, AT_ONCE):
        part = first + tl.arange(0, AT_ONCE)[:, None, None]
        inner += tl.sum(tl.load(at + part * TOKENS * RANK, inside & (part < PARTS), 0.0), 0)
    at, inside = _tile(out, 0, column, tokens, WIDTH, TOKENS, COLUMNS)
    tl.store(at, tl.dot(weight, inner.to(weight.dtype).T, input_precision="ieee").T, inside)


@dataclass(frozen=True)
class LowRank:
    """`of_many` computes the same for more tokens than these kernels take."""

    dtype: torch.dtype
    of_many: Callable[..., torch.Tensor]

    def __call__(self, x: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        (rank, depth), width, tokens = a.shape, len(b), x.shape[:-1].numel()
        if not 0 < tokens <= _MOST_TOKENS:
            return self.of_many(x, a, b)
        height, ranks = max(next_power_of_2(tokens), 2), max(next_power_of_2(rank), 16)
        step, options = _TILE // 16, dependence(x.device, True)
        count = cdiv(depth, step)
        parts = x.new_empty((count, height, rank), dtype=torch.float32)
        _to_rank[count, cdiv(rank, 16)](
            parts, x.contiguous(), a, tokens, rank, depth, height, step, **options
        )
        out = x.new_empty((*x.shape[:-1], width), dtype=self.dtype)
        columns = min(_TILE // ranks, 256)
        at_once = min(next_power_of_2(count), _TILE // 2 // (height * ranks))
        _from_rank[cdiv(width, columns),](
            out, parts, b, tokens, rank, width, count, at_once, height, ranks, columns, **options
        )
        return out
