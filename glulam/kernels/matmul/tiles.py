"""Which kernel and tile a problem gets. Nothing is tuned at run time.

The gains in the comments are an H100's or H200's at H=4096, from benchmarks/tune_tiles.py.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from triton import cdiv, next_power_of_2

from glulam.kernels.matmul.costs import cublas_cycles, gating_cycles, tile_cycles
from glulam.kernels.matmul.problem import Problem, Tile
from glulam.kernels.target import Target

_SHARED_MEMORY = 224 * 1024

_SHAPES = ((64, 64), (64, 128), (128, 64), (128, 128), (128, 256))
"""The Hopper kernel's tiles for more than 32 tokens, as (tokens, columns)."""


def _widening_depths(problem: Problem) -> dict[int, int]:
    """The tokens of the tiles that widen 128 columns, with the depth of each one's steps."""
    if problem.group_size:
        return {16: 512, 32: 256, 64: 256, 128: 128, 256: 128}
    return {32: 256, 64: 128, 128: 128, 256: 64}


def size_class(tokens: int) -> int:
    """Token counts of one class share their tile, and so their compiled kernels."""
    if tokens <= 64:
        return max(2, 1 << (tokens - 1).bit_length())
    step = 32 if tokens <= 128 else 64 if tokens <= 512 else 128
    return 8192 if tokens > 4096 else tokens + -tokens % step


@functools.cache
def choose_tile(problem: Problem, tokens: int, target: Target) -> Tile:
    """The tile for a size class of `tokens`. A residual never adds a kernel."""
    if problem.experts or not problem.group_size:
        tokens = max(tokens, 4)  # only a dense 4-bit weight gains by a smaller tile
    if problem.experts:
        return _of_experts(problem, tokens, target)
    if problem.has_residual:
        tile = choose_tile(replace(problem, has_residual=False), tokens, target)
        return _unsplit(problem, tokens, target) if tile.kernel == "cublas" else tile
    if not (target.gluon and _suits_hopper(problem, tokens)):
        if tokens > 64 and problem.suits_cublas and problem.w_bytes > 1:
            return Tile("cublas")
        return _streaming(problem, tokens, target)
    if problem.group_size and tokens <= 16:
        return _few_of_four_bits(problem, tokens, target)
    if problem.widen and not problem.group_size and tokens > 4096:
        return Tile("widened")  # once, in place of once for each tile of tokens
    if problem.widen and tokens > 16:
        return _fastest(problem, tokens, target)[1]
    gates_apart = problem.interleave > 8  # so that only the widest tiles hold both parts
    if tokens <= 32 and not gates_apart:
        return _few_tokens(problem, tokens, target)
    if tokens <= 16:
        return Tile("ungated")
    cycles, best = _fastest(problem, tokens, target)
    gating = gating_cycles(problem, tokens)
    if gates_apart and _fastest(problem.ungated, tokens, target)[0] + gating < cycles:
        return Tile("ungated")
    if problem.suits_cublas and cublas_cycles(problem, tokens, target) + gating < cycles:
        return Tile("cublas")
    return best


def _of_experts(problem: Problem, tokens: int, target: Target) -> Tile:
    """For the `tokens` of a busy expert. There are tiles enough, so no sum is ever split."""
    if not (target.gluon and _suits_hopper(problem, tokens)):
        return _general(problem, tokens, target)
    height = min(next_power_of_2(tokens), 128)
    if problem.group_size or (problem.widen and tokens > 16):
        height = max(height, 16)
        return _hopper_widening(problem, height, _widening_depths(problem)[height], 1)
    if tokens <= 16 and problem.interleave > 8:
        return Tile("ungated")
    if tokens > 128:
        # Over many tiles, programs drift apart and miss each other's weights in L2. New ones start
        # together: 5111 -> 4468 us for GLM-4.5-Air's block at 8192 tokens. FP8 only lost by it.
        rounds = 3 if tokens > 512 and problem.w_bytes == 2 else 1
        return replace(_hopper(problem, height, 256, 128), rounds=rounds)
    if tokens <= (16 if problem.block else 32):
        tile = replace(_hopper(problem, max(height, 16), 64, 256), stages=5)
    elif problem.block:
        tile = _hopper(problem, max(height, 64), 256, 128)
    else:
        tile = _hopper(problem, height, 128, 256 if height == 64 else 128)
    # Reading one weight after another suits the memory, if a busy expert finds its own again in L2.
    return replace(tile, group=1) if problem.columns * problem.row_bytes < 24 << 20 else tile


def _unsplit(problem: Problem, tokens: int, target: Target) -> Tile:
    """The best way to take a residual in one kernel, where cuBLAS would win without it."""
    if not (target.gluon and _suits_hopper(problem, tokens)):
        if problem.only_adds:
            return Tile("cublas")
        tiles = [_multiplying(problem, height) for height in (tokens, 64, 32, 16)]
        busy = (tile for tile in tiles if 4 * tile.count(problem, tokens) >= 3 * target.processors)
        return next(busy, tiles[-1])
    whole = (tile for tile in _candidates(problem) if tile.splits == 1)
    return min(whole, key=lambda tile: tile_cycles(problem, tokens, tile, target))


def _fastest(problem: Problem, tokens: int, target: Target) -> tuple[float, Tile]:
    timed = ((tile_cycles(problem, tokens, tile, target), tile) for tile in _candidates(problem))
    return min(timed, key=lambda pair: pair[0])


def _suits_hopper(problem: Problem, tokens: int) -> bool:
    """Whether rows are aligned as TMA needs, and the operands are fit for the tensor cores."""
    if problem.x_bytes > 2 or problem.row_bytes % 16 or problem.channels % 16:
        return False
    if problem.group_size:
        return problem.depth % 8 == 0 and problem.interleave in (0, 8)
    if problem.widen:  # for few tokens, MXFP8 scales each block's sums instead
        by_blocks = problem.exponent_scales and problem.depth % 128 == 0
        return (tokens > 16 or by_blocks) and problem.interleave in (0, 8)
    if problem.block:
        whole = problem.scale_rows == 128 and problem.channels % 128 == 0
        return whole and problem.interleave in (0, 128)
    return problem.interleave in (0, 8)


def _general(problem: Problem, tokens: int, target: Target) -> Tile:
    """Takes any problem, within the 99 kB of shared memory that every GPU since Ampere has."""
    if problem.group_size:
        height = min(max(next_power_of_2(tokens), 16), 128 // problem.x_bytes)
        return Tile("streaming", height, 64, 256 // problem.x_bytes, stages=2)
    # Given a larger tile, Triton widens weights into Blackwell's tensor memory and takes TF32.
    rounds = problem.x_bytes == 4 and target.capability[0] in (10, 11)
    widened = min(tokens, 16) if rounds else tokens
    return _widening(problem, widened) if problem.widen else _multiplying(problem, tokens)


def _streaming(problem: Problem, tokens: int, target: Target) -> Tile:
    tile = _general(problem, tokens, target)
    if problem.x_bytes == 4 and 8 * tile.count(problem, tokens) < target.processors:
        height = min(tokens, 16)  # as for a router, whose few sums would leave more warps idle
        tile = replace(tile, tokens=height, columns=16, warps=2 if height < 16 else tile.warps)
    programs = 4 if problem.widen and tokens <= 32 else 2  # for each SM
    splits = programs * target.processors // tile.count(problem, tokens)
    return replace(tile, splits=max(1, min(splits, problem.depth // (4 * tile.depth), 8)))


def _multiplying(problem: Problem, tokens: int) -> Tile:
    if tokens > 64:
        depth = problem.block or max(64 // problem.x_bytes, 32)
        return Tile("streaming", 128, 128, depth, stages=2 if problem.block else 3, warps=8)
    depth = 256 // problem.w_bytes if tokens <= 16 else 128 // problem.x_bytes
    return Tile("streaming", max(tokens, 16), 64, problem.block or depth)


def _widening(problem: Problem, tokens: int) -> Tile:
    if tokens <= 16:  # many small programs hide the widening
        stages = 4 if tokens == 16 and problem.x_bytes < 4 else 3
        return Tile("streaming", max(tokens, 8), 32, 256, stages, warps=4 if problem.block else 2)
    depth = (256 if tokens <= 64 else 128) // max(problem.x_bytes, 2)
    if tokens == 32:
        return Tile("streaming", 32, 64, depth)
    return Tile("streaming", 64 if tokens == 64 else 128, 128, depth, warps=8)


def _few_tokens(problem: Problem, tokens: int, target: Target) -> Tile:
    """Folding keeps most SMs busy without a second kernel: 15 -> 12 us in FP8 at F=1792."""

    def in_use(fold: int) -> float:
        count = cdiv(problem.columns * fold, 64)
        return count / (cdiv(count, target.processors) * target.processors)

    unit, widest = 128 if problem.block else 16, 32 if problem.exponent_scales else 64
    folds = [
        1,
        *(n for n in (2, 4) if tokens * n <= widest and problem.row_bytes % (unit * n) == 0),
    ]
    # Each fold multiplies every piece by every other, and reads the tokens and their scales again.
    cost = 0.005 * max(2 * tokens if problem.block else tokens, 16)
    fold = max(folds, key=lambda n: in_use(n) - n * cost)
    tokens = max(tokens, 8 // fold)  # no more: TMA is slow to fill missing tokens with zeros
    # Long reads suit the memory: 512 bytes of a row against 128 gave 63 against 67 us in FP8.
    piece = problem.row_bytes // fold
    step = 512 if piece >= 2048 and (tokens + 64 // fold) * fold <= 96 else 256
    return _hopper(problem, tokens, 64 // fold, step, fold=fold)


def _few_of_four_bits(problem: Problem, tokens: int, target: Target) -> Tile:
    """A fold reads the tokens again for every 32 columns, so for more of them a split is better."""
    count, unit = cdiv(problem.columns, 128), max(problem.span, 64)
    folds = [n for n in (2, 4) if tokens * n <= 32 and problem.depth % (unit * n) == 0]
    fold = max([1, *(n for n in folds if count * n <= target.processors)])
    splits = max(1, min(target.processors // (count * fold), 4, problem.depth // (1024 * fold)))
    tokens = max(tokens, 8 // fold)
    tile = _hopper_widening(problem, tokens, 512 if tokens * fold <= 16 else 256, splits, fold)
    by_warp = tokens * fold <= 8 and problem.group_size >= 128  # more scales would spill registers
    # A short ring leaves room for the next kernel to start: 44 -> 41 us in NVFP4 at one token.
    return replace(tile, by_warp=by_warp, stages=min(tile.stages, 3))


def _hopper(
    problem: Problem, tokens: int, columns: int, step: int, splits: int = 1, fold: int = 1
) -> Tile:
    """The tile that takes `step` bytes of each row at a time, with as many stages as fit."""
    depth = step // problem.w_bytes
    staging = 16 * 1024 if tokens < 64 else tokens * min(256, 4 * columns // problem.parts)
    stages = (_SHARED_MEMORY - staging) // ((tokens + columns) * fold * step)
    if not problem.experts:  # whose programs walk many tiles, and fetch one during the last
        stages = min(stages, cdiv(problem.depth, depth * splits * fold))
    stages = max(2, min(stages, 12))
    return Tile("hopper", tokens, columns, depth, stages, splits=splits, fold=fold)


def _hopper_widening(problem: Problem, tokens: int, depth: int, splits: int, fold: int = 1) -> Tile:
    step = 2 * tokens * fold * depth + 128 * depth * problem.w_bytes // problem.packing
    epilogue = 8192 if tokens >= 64 else 256 * tokens * fold if problem.group_size else 0
    stages = min((_SHARED_MEMORY - epilogue) // step, 12)
    if not (problem.group_size and problem.experts):
        stages = min(stages, cdiv(problem.depth, depth * splits * fold))
    shape = tokens, 128 // fold, depth, max(2, stages)
    return Tile("hopper", *shape, splits=splits, fold=fold, widens=True)


def _candidates(problem: Problem) -> Iterator[Tile]:
    if problem.widen:
        for tokens, depth in _widening_depths(problem).items():
            yield from (_hopper_widening(problem, tokens, depth, n) for n in range(1, 5))
        return
    if problem.block and problem.interleave:  # a tile must hold a block of each part
        yield from (_hopper(problem, tokens, 256, 128) for tokens in (64, 128))
        return
    for tokens, columns in _SHAPES:
        step = 256 if tokens + columns == 128 and not problem.block else 128
        most = 1 if problem.block and columns == 256 else 4  # there, splits would spill registers
        yield from (_hopper(problem, tokens, columns, step, n) for n in range(1, most + 1))
