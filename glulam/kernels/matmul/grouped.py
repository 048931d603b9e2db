"""The general kernel's sums and epilogue, over tiles whose rows all go to one expert.

A pair is a token and one of its experts. Each pair's result is a row of its own, and a token's rows
are added in the order of its experts, so the bits do not depend on the order in which tiles run.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton import cdiv

from glulam.formula.tracing import IDENTITY, Formula
from glulam.kernels.activation import activate
from glulam.kernels.codegen import jit_formula
from glulam.kernels.matmul import tiles
from glulam.kernels.matmul.epilogue import activated, column_row, store_rows, tile_at
from glulam.kernels.matmul.problem import Constants, Extras, Problem
from glulam.kernels.matmul.streaming import sum_over_depth
from glulam.kernels.operands import await_inputs, dependence
from glulam.kernels.target import launches_early, target_of

Tensor = torch.Tensor

_SORTED_AT_ONCE, _ADDED_AT_ONCE = 4096, 1024


@triton.jit
def _experts_of(experts, pair, pairs, COUNT: tl.constexpr):
    """All experts of other ranks count as number COUNT, and what is no pair as one more."""
    expert = tl.load(experts + pair, pair < pairs)
    return tl.where(
        pair < pairs, tl.where((expert >= 0) & (expert < COUNT), expert, COUNT), COUNT + 1
    )


@triton.jit(do_not_specialize=["pairs"])
def _sort_pairs(
    experts, order, counts, pairs, COUNT: tl.constexpr, STEP: tl.constexpr, DEPENDENT: tl.constexpr
):
    """Each expert's program counts the pairs of those before it, and lists its own after them."""
    own, first, start = tl.program_id(0), 0, 0
    await_inputs(DEPENDENT)
    while start < pairs:
        found = _experts_of(experts, start + tl.arange(0, STEP), pairs, COUNT)
        first, start = first + tl.sum((found < own).to(tl.int32)), start + STEP
    count, start = 0, 0
    while start < pairs:
        pair = start + tl.arange(0, STEP)
        mine = _experts_of(experts, pair, pairs, COUNT) == own
        tl.store(order + first + count + tl.cumsum(mine.to(tl.int32)) - 1, pair, mine)
        count, start = count + tl.sum(mine.to(tl.int32)), start + STEP
    tl.store(counts + own, count)


@triton.jit
def _pairs_of(tile, order, counts, COUNT: tl.constexpr, HEIGHT: tl.constexpr):
    """A tile's expert, its pairs, and which of those are present. A spare tile has none."""
    numbers = tl.arange(0, triton.next_power_of_2(COUNT + 1))
    count = tl.load(counts + numbers, numbers <= COUNT, 0)
    heights = (count + HEIGHT - 1) // HEIGHT
    before = tl.cumsum(heights) <= tile
    expert = tl.sum(before.to(tl.int32))
    place = (tile - tl.sum(tl.where(before, heights, 0))) * HEIGHT + tl.arange(0, HEIGHT)
    present = place < tl.sum(tl.where(numbers == expert, count, 0))
    return expert, tl.load(order + tl.sum(tl.where(before, count, 0)) + place, present, 0), present


@triton.jit(do_not_specialize=["pairs", "tile_count"])
def grouped_matmul(
    x,
    w,
    out,
    extras,
    experts,
    order,
    counts,
    pairs,
    tile_count,
    COUNT: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    P: tl.constexpr,
    T: tl.constexpr,
    FORMULA: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Without an `order`, each pair is a tile. No weight is read before the experts are known."""
    first, column, _ = tile_at(tl.program_id(0), tile_count * T.tokens, P, T)
    await_inputs(DEPENDENT)
    if order is None:
        expert = _experts_of(experts, first // T.tokens, pairs, COUNT)
        pair = tl.zeros((T.tokens,), tl.int32) + first // T.tokens
        present = tl.arange(0, T.tokens) == 0
    else:
        expert, pair, present = _pairs_of(first // T.tokens, order, counts, COUNT, T.tokens)
    if expert > COUNT:
        return
    token, rows = (pair // PAIRS_PER_ROW).to(tl.int64), P.parts * P.channels
    if expert == COUNT:
        zeros = tl.zeros((T.tokens, T.columns), tl.float32)
        y = activated(zeros, token, column, Extras(None, None, None, None, None), P, FORMULA)
    else:
        index, row = expert.to(tl.int64), column_row(column + tl.arange(0, T.columns), P)
        bias, w_scale, scales = extras.bias, extras.w_scale, None
        if bias is not None:
            bias += index * rows
        if w_scale is not None:
            w_scale += index * (tl.cdiv(rows, P.scale_rows) * P.blocks)
        if P.block:
            scales = w_scale + row // P.scale_rows * P.blocks, extras.x_scale + token * P.blocks
        span: tl.constexpr = (P.depth + T.depth - 1) // T.depth * T.depth
        w_rows = w + (index * rows + row) * P.depth
        total = sum_over_depth(w_rows, x + token * P.depth, present, scales, 0, span, P, T)
        own = Extras(bias, extras.x_scale, w_scale, None, None)
        y = activated(total.T, token, column, own, P, FORMULA)
    store_rows(out, y, tl.where(present, pair, pairs), column // P.parts, pairs, P.channels)


@triton.jit
def _add_shares(
    rows,
    shares,
    out,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    total = tl.zeros((STEP,), tl.float32)
    await_inputs(DEPENDENT)
    for slot in tl.static_range(TOP_K):
        row = tl.load(rows + (token * TOP_K + slot) * WIDTH + column, column < WIDTH)
        total += row.to(tl.float32) * tl.load(shares + token * TOP_K + slot)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def sort_pairs(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The pairs in the order of their experts, and how many each expert has."""
    order, counts = experts.new_empty(experts.numel()), experts.new_empty(count + 1)
    step = 256 if len(order) <= 256 else _SORTED_AT_ONCE
    options = dependence(experts.device, True) | {"num_warps": 4 if step == 256 else 8}
    _sort_pairs[count + 1,](experts, order, counts, len(order), count, step, **options)
    return order, counts


def _weighted_sum(y: Tensor, shares: Tensor) -> Tensor:
    *leading, top_k, width = y.shape
    total = y.new_empty((*leading, width))
    if y.numel():
        grid = total.numel() // width, cdiv(width, _ADDED_AT_ONCE)
        options = dependence(y.device, True)
        _add_shares[grid](y, shares, total, top_k, width, _ADDED_AT_ONCE, **options)
    return total


@dataclass(frozen=True)
class GroupedMatmul:
    """The op `grouped_linear`, and a `formula` of each pair's result, as `dtype`."""

    problem: Problem
    dtype: torch.dtype
    formula: Formula | None = None

    def __call__(self, *operands: Any) -> Tensor:
        packed: list[Any] = [x if x is None else x.contiguous() for x in operands]
        x, experts, shares, w, bias, x_scale, w_scale = packed
        (*leading, top_k), width = experts.shape, self.problem.channels
        y: Tensor = x.new_empty((*leading, top_k, width), dtype=self.dtype)
        if y.numel():
            self._launch(x, experts, w, y, Extras(bias, x_scale, w_scale, None, None))
        return y if shares is None else _weighted_sum(y, shares)

    def _launch(self, x: Tensor, experts: Tensor, w: Tensor, y: Tensor, extras: Extras) -> None:
        problem, count, pairs, top_k = self.problem, len(w), experts.numel(), experts.shape[-1]
        busier = min(pairs // top_k, cdiv(3 * pairs, 2 * count))  # half as busy again as the mean
        tile = tiles.general_tile(problem, tiles.size_class(busier), target_of(x.device))
        if problem.exponent_scales:
            scales: Any = {"input_scales": [extras.x_scale], "input_block": problem.block}
            x = activate(
                IDENTITY, x, dtype=torch.bfloat16, dependent=launches_early(x.device), **scales
            )
        lists = (None, None) if pairs == top_k else sort_pairs(experts, count)
        tile_count = pairs if pairs == top_k else min(pairs, pairs // tile.tokens + count + 1)
        grouped_matmul[tile.count(problem, tile_count * tile.tokens),](
            *(x, w, y, extras, experts, *lists, pairs, tile_count),
            *(count, top_k // x.shape[-2], Constants(problem), Constants(tile)),
            self.formula and jit_formula(self.formula),
            num_warps=tile.warps,
            **dependence(x.device, True),
        )
