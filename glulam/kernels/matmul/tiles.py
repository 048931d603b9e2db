"""Which kernel and tile a problem gets. Nothing is tuned at run time."""

from __future__ import annotations

import functools

from glulam.kernels.matmul.problem import Problem, Tile
from glulam.kernels.target import HOPPER, Target


def size_class(tokens: int) -> int:
    """Token counts of one class share their compiled kernels."""
    return min(max(16, 1 << (tokens - 1).bit_length()), 2048)


def takes_tma(problem: Problem) -> bool:
    """Whether rows are aligned as TMA needs, and the operands are fit for the tensor cores."""
    aligned = problem.depth * problem.w_bytes % 16 == 0 and problem.channels % 16 == 0
    if problem.block:
        whole = problem.scale_rows == 128 and problem.channels % 128 == 0
        return aligned and whole and problem.interleave in (0, 128)
    return aligned and not problem.widen and problem.x_bytes <= 2 and problem.interleave in (0, 8)


def general_tile(problem: Problem, tokens: int) -> Tile:
    """Fits the 48 kB of shared memory that every GPU has."""
    depth = problem.block if problem.block == 128 else 128 // problem.x_bytes
    return Tile("streaming", min(tokens, 64), 64, depth)


@functools.cache
def choose_tile(problem: Problem, tokens: int, target: Target) -> Tile:
    """The tile for a size class of `tokens`."""
    if target.capability != HOPPER or problem.x_bytes > 2 or problem.depth * problem.w_bytes % 16:
        return general_tile(problem, tokens)
    depth = 128 // problem.w_bytes
    if tokens > 128 and takes_tma(problem):
        return Tile("persistent", 128, 256, depth, 3 if problem.block else 4, 8)
    if tokens > 128:
        return Tile("streaming", 128, 128, 128 if problem.block == 128 else 64, 3, 8)
    columns = 64 if tokens <= 32 else 128
    tiles = -(-problem.columns // columns)
    splits = max(1, min(target.processors // tiles, problem.depth // 512))
    splits = 1 << splits.bit_length() - 1
    if problem.block != 128 and tokens <= 32:
        depth *= 2
    return Tile("streaming", tokens, columns, depth, 4, columns // 16, splits, 1024)
