"""Pairs of a token and one of its experts, listed in tiles whose rows all go to one expert.

A matmul of experts takes these pairs for its tokens. It finds a tile's inputs through the list, and
gives each pair a row of its own, so the bits do not depend on the order in which tiles run. The
pairs of other ranks' experts are in no tile, and their rows are never written.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton import cdiv

from glulam.kernels.operands import await_inputs, dependence

Tensor = torch.Tensor

_CHUNK = tl.constexpr(1024)
"""The pairs that one program lists."""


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


@triton.jit
def _own_pairs(experts, pairs, COUNT: tl.constexpr):
    pair = tl.program_id(0) * _CHUNK + tl.arange(0, _CHUNK)
    expert = tl.load(experts + pair, pair < pairs, -1)
    return pair, expert, (expert >= 0) & (expert < COUNT)


@triton.jit
def _count(lists, turns, counts, experts, pairs, room, COUNT: tl.constexpr):
    """Give each pair of a chunk its turn at its expert, and mark every place as empty.

    Turns fall out differently each time, but a row's sums do not depend on its place.
    """
    numbers = tl.arange(0, triton.next_power_of_2(COUNT))
    counts += tl.program_id(0) * COUNT
    tl.store(counts + numbers, 0, numbers < COUNT)
    pair, expert, own = _own_pairs(experts, pairs, COUNT)
    for start in range(tl.program_id(0) * _CHUNK, room, tl.num_programs(0) * _CHUNK):
        place = start + tl.arange(0, _CHUNK)
        tl.store(lists.pairs + place, pairs, place < room)
    tl.debug_barrier()
    tl.store(turns + pair, tl.atomic_add(counts + expert, 1, own, sem="relaxed"), own)


@triton.jit
def _place(lists, turns, counts, experts, pairs, COUNT: tl.constexpr, HEIGHT: tl.constexpr):
    """A chunk's pairs follow their experts' pairs of earlier chunks."""
    pair, expert, own = _own_pairs(experts, pairs, COUNT)
    turn = tl.load(turns + pair, own, 0)
    numbers = tl.arange(0, triton.next_power_of_2(COUNT))[None, :]
    total = tl.zeros((16, numbers.shape[1]), tl.int32)
    earlier = total
    for first in range(0, tl.num_programs(0), 16):
        chunk = first + tl.arange(0, 16)[:, None]
        inside = (chunk < tl.num_programs(0)) & (numbers < COUNT)
        count = tl.load(counts + chunk * COUNT + numbers, inside, 0, cache_modifier=".cg")
        total, earlier = total + count, earlier + tl.where(chunk < tl.program_id(0), count, 0)
    spans = tl.cdiv(tl.sum(total, 0), HEIGHT) * HEIGHT
    starts = tl.cumsum(spans) - spans + tl.sum(earlier, 0)
    place = tl.gather(starts, tl.where(own, expert, 0), 0) + turn
    tl.store(lists.pairs + place, pair, own)
    tl.store(lists.experts + place // HEIGHT, expert, own & (place % HEIGHT == 0))
    tl.store(lists.places, tl.sum(spans), tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["pairs", "room"])
def _list_pairs(
    lists,
    turns,
    counts,
    experts,
    pairs,
    room,
    COUNT: tl.constexpr,
    HEIGHT: tl.constexpr,
    COUNTS: tl.constexpr,
    PLACES: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Every chunk must be counted before any is placed, so only a single one does both at once."""
    await_inputs(DEPENDENT)
    if COUNTS:
        _count(lists, turns, counts, experts, pairs, room, COUNT)
        tl.debug_barrier()
    if PLACES:
        _place(lists, turns, counts, experts, pairs, COUNT, HEIGHT)


class Pairs:
    """Those of one call, whose `experts` are [..., k]. This rank has the first `count` numbers."""

    def __init__(self, experts: Tensor, count: int) -> None:
        self.experts, self.count = experts.contiguous(), count
        self.tokens, self._lists = experts.shape[:-1].numel(), dict[int, Lists]()

    @property
    def busy(self) -> int:
        """The tokens of an expert that is half as busy again as the mean."""
        return min(self.tokens, cdiv(3 * self.experts.numel(), 2 * self.count))

    def in_tiles(self, height: int) -> Lists:
        """Linears whose tiles are equally high share their lists."""
        if self.tokens == 1:
            return Lists(self.experts, None, None)
        if height not in self._lists:
            pairs, new = self.experts.numel(), self.experts.new_empty
            tiles, chunks = min(pairs, pairs // height + self.count), cdiv(pairs, _CHUNK.value)
            self._lists[height] = lists = Lists(new(tiles), new(tiles * height), new(1))
            operands = lists, new(pairs), new(chunks, self.count), self.experts, pairs
            options = dependence(self.experts.device, True) | {"num_warps": 8}
            for work in [(True, True)] if chunks == 1 else [(True, False), (False, True)]:
                _list_pairs[chunks,](
                    *operands, tiles * height, self.count, height, *work, **options
                )
        return self._lists[height]
