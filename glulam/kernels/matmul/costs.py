"""A model of a Hopper GPU's time for a matmul, in cycles. It serves only to rank the choices.

The constants are fitted to timings on an H100 and an H200. docs/performance.md names the shapes.
"""

from __future__ import annotations

import math

from glulam.kernels.matmul.problem import Problem, Tile
from glulam.kernels.target import Target

_L2_BYTES, _ZERO_BYTES, _MEMORY_BYTES, _PRODUCT_BYTES = 86, 18, 2000, 4096
"""In one cycle: from L2 into one SM, zeros that TMA fills in for missing tokens, from memory into
all SMs, and multiplied in one SM."""


def tile_cycles(problem: Problem, tokens: int, tile: Tile, target: Target) -> float:
    """The busiest SM's time, or the memory's."""
    width = 4 if problem.group_size else 2 if tile.widens else 1
    missing = max(0, tile.tokens - (tokens - 16))  # a size class also holds fewer tokens
    loads = (width * (tile.tokens - missing) + tile.columns) / _L2_BYTES
    loads += width * missing / _ZERO_BYTES
    products = width * tile.tokens * tile.columns / _PRODUCT_BYTES
    if tile.widens:
        products += 1200 / 128
    elif problem.block:  # each block's sum is waited for, and then scaled
        products += (140 + 0.45 * tile.columns) / 128
    share = tile.count(problem, tokens) / target.processors
    waves = 0.7 * math.ceil(share) + 0.3 * share  # idle SMs leave power and L2 to the others
    busy = waves * _overlapped(loads, products, 0.62) * problem.row_bytes / tile.splits
    epilogue = tile.tokens * tile.columns / 15
    if problem.scale_rows and not problem.block:  # each tile ends by waiting for its scales
        epilogue += 1500 * waves
    second_kernel = 830 + tokens * problem.columns * tile.splits / 260 if tile.splits > 1 else 0
    return _overlapped(busy, _weight_cycles(problem), 0.26) + epilogue + second_kernel


def cublas_cycles(problem: Problem, tokens: int, target: Target) -> float:
    """It has shapes enough to keep every SM busy, but fetches nothing while another kernel ends."""
    rows = tokens + -tokens % 128 / 2  # a ragged tile costs it about half of what is missing
    products = rows * problem.columns * problem.row_bytes / _PRODUCT_BYTES / target.processors
    fixed = 7350 if problem.interleave else 3450  # the gate's kernel cannot start early either
    return _overlapped(1.37 * products, 1.13 * _weight_cycles(problem), 0.23) + fixed


def gating_cycles(problem: Problem, tokens: int) -> float:
    """The kernel that follows a product which has left its gates and linear parts apart."""
    return 1600 + 2.55 * tokens * problem.columns / _MEMORY_BYTES if problem.interleave else 0


def _weight_cycles(problem: Problem) -> float:
    return problem.columns * problem.row_bytes / _MEMORY_BYTES


def _overlapped(a: float, b: float, exposed: float) -> float:
    """The time of two things at once, where this share of the shorter one still shows."""
    return max(a, b) + exposed * min(a, b)
