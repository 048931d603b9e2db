"""Pairs of a token and one of its experts, listed in tiles whose rows all go to one expert.

A matmul of experts takes these pairs for its tokens. It finds a tile's inputs through the list, and
gives each pair a row of its own, so the bits do not depend on the order in which tiles run. The
pairs of other ranks' experts are in no tile, and their rows are never written.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton import cdiv

from glulam.kernels.operands import await_inputs, dependence

Tensor = torch.Tensor

_LISTED_AT_ONCE = 4


class Lists(NamedTuple):
    """Each tile's expert, the pair at each place of each tile, and the count of those places.

    An empty place holds the count of pairs. One token needs only `experts`: each pair is a tile.
    """

    experts: Any
    pairs: Any
    places: Any


@triton.jit
def place_count(tokens, lists, P: tl.constexpr, T: tl.constexpr):
    """How far the tiles reach. Without experts, a token's place is its number."""
    if not P.experts:
        return tokens
    elif lists.pairs is None:
        return tokens * T.tokens
    else:
        return tl.load(lists.places)


@triton.jit
def tokens_at(places, tokens, lists, P: tl.constexpr, T: tl.constexpr):
    """The rows of the result at `places`: `tokens` or more where there is none."""
    if not P.experts:
        return places
    elif lists.pairs is None:
        return tl.where(places % T.tokens == 0, places // T.tokens, tokens)
    else:
        return tl.load(lists.pairs + places)


@triton.jit
def expert_at(place, lists, P: tl.constexpr, T: tl.constexpr):
    """Whether the expert is this rank's, and the first of its weight's rows and of its scales."""
    expert, rows = tl.load(lists.experts + place // T.tokens), P.parts * P.channels
    scales = tl.cdiv(rows, P.scale_rows) * P.blocks if P.scale_rows else 0
    return (expert >= 0) & (expert < P.experts), expert * rows, expert.to(tl.int64) * scales


@triton.jit  # noqa: RET503 (Triton has no `return None`)
def moved(pointer, distance):
    """None stays None."""
    if pointer is not None:
        return pointer + distance


@triton.jit(do_not_specialize=["pairs"])
def _sort_pairs(experts, order, counts, pairs, STEP: tl.constexpr, DEPENDENT: tl.constexpr):
    """Each expert's program counts the pairs of those before it, and lists its own after them."""
    own, earlier = tl.program_id(0), tl.zeros((STEP,), tl.int32)
    await_inputs(DEPENDENT)
    for start in tl.range(0, pairs, STEP, loop_unroll_factor=4):
        pair = start + tl.arange(0, STEP)
        found = tl.load(experts + pair, pair < pairs, -1)
        earlier += ((found >= 0) & (found < own)).to(tl.int32)
    first, count = tl.sum(earlier), 0
    for start in tl.range(0, pairs, STEP, num_stages=3):
        pair = start + tl.arange(0, STEP)
        mine = tl.load(experts + pair, pair < pairs, -1) == own
        tl.store(order + first + count + tl.cumsum(mine.to(tl.int32)) - 1, pair, mine)
        count += tl.sum(mine.to(tl.int32))
    tl.store(counts + own, count)


@triton.jit(do_not_specialize=["pairs"])
def _list_tiles(
    lists,
    order,
    counts,
    pairs,
    COUNT: tl.constexpr,
    HEIGHT: tl.constexpr,
    TILES: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    numbers = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    tile = tl.program_id(0) * TILES + tl.arange(0, TILES)[:, None]
    await_inputs(DEPENDENT)
    count = tl.load(counts + numbers, numbers < COUNT, 0)
    heights = (count + HEIGHT - 1) // HEIGHT
    before = tl.cumsum(heights, 1) <= tile
    expert = tl.sum(before.to(tl.int32), 1, keep_dims=True)
    row = tl.arange(0, HEIGHT)[None, :]
    place = (tile - tl.sum(tl.where(before, heights, 0), 1, keep_dims=True)) * HEIGHT + row
    present = place < tl.sum(tl.where(numbers == expert, count, 0), 1, keep_dims=True)
    place += tl.sum(tl.where(before, count, 0), 1, keep_dims=True)
    tl.store(lists.pairs + tile * HEIGHT + row, tl.load(order + place, present, pairs))
    tl.store(lists.experts + tile, expert)
    tl.store(lists.places, tl.sum(heights) * HEIGHT, tl.program_id(0) == 0)


class Pairs:
    """Those of one call, whose `experts` are [..., k]. This rank has the first `count` numbers."""

    def __init__(self, experts: Tensor, count: int) -> None:
        self.experts, self.count = experts.contiguous(), count
        self.tokens, self._lists = experts.shape[:-1].numel(), dict[int, Lists]()

    @property
    def busy(self) -> int:
        """The tokens of an expert that is half as busy again as the mean."""
        return min(self.tokens, cdiv(3 * self.experts.numel(), 2 * self.count))

    @functools.cached_property
    def sorted(self) -> tuple[Tensor, Tensor]:
        """This rank's pairs in the order of their experts, and how many each expert has."""
        experts, pairs = self.experts, self.experts.numel()
        order, counts = experts.new_empty(pairs), experts.new_empty(self.count)
        step, warps = (1024, 4) if pairs <= 1024 else (8192, 16)
        options = dependence(experts.device, True) | {"num_warps": warps}
        _sort_pairs[self.count,](experts, order, counts, pairs, step, **options)
        return order, counts

    def in_tiles(self, height: int) -> Lists:
        """Linears whose tiles are equally high share their lists."""
        if self.tokens == 1:
            return Lists(self.experts, None, None)
        if height not in self._lists:
            pairs = self.experts.numel()
            programs = cdiv(min(pairs, pairs // height + self.count), _LISTED_AT_ONCE)
            sizes = programs * _LISTED_AT_ONCE, programs * _LISTED_AT_ONCE * height, 1
            self._lists[height] = lists = Lists(*map(self.experts.new_empty, sizes))
            sizes = self.count, height, _LISTED_AT_ONCE
            options = dependence(self.experts.device, True)
            _list_tiles[programs,](lists, *self.sorted, pairs, *sizes, **options)
        return self._lists[height]
