"""Moving a layer's tensors between the whole layer and one rank's part of it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from glulam.distributed import collectives
from glulam.errors import ArgumentError

if TYPE_CHECKING:
    from glulam.layers.sharded import ShardedLinear

_CHUNK = 1 << 19
"""The values of a weight that are read from its file at once."""


def _blocks(linear: ShardedLinear) -> dict[str, int]:
    """For each parameter that is divided, the channels that one of its elements covers."""
    parts = linear._parts().items()
    blocks = {n: x.block[linear._axis] for n, x in parts if not (linear._axis and x.undivided)}
    return {name: block for name, block in blocks.items() if block}


def _is_packed(linear: ShardedLinear) -> bool:
    return linear.scheme is not None and linear.scheme.is_packed


def _spread_rows(linear: ShardedLinear) -> dict[str, int]:
    """The parameters that repeat an entry for the rows of its block, to be divided row by row."""
    mine, whole = linear._parts(), linear._parts(of_whole=True)
    return {name: part.rows or 1 for name, part in whole.items() if part != mine[name]}


def take(linear: ShardedLinear, whole: Mapping[str, Any], rank: int) -> None:
    """Set `linear`'s parameters to copies of `rank`'s part of the whole layer's tensors."""
    blocks, spread = _blocks(linear), _spread_rows(linear)
    for name, part in linear._parts().items():
        source = whole[name]
        if name in spread:
            source = source[:].repeat_interleave(spread[name], 0)[: linear._split.size]
        # 4-bit codes are read at once: they are small, and a file may hold them column by column.
        if name == "weight" and not isinstance(source, torch.Tensor) and not _is_packed(linear):
            mine = read_part(linear, source, rank, None if linear.scheme else linear.weight.dtype)
        elif name in blocks:
            mine = linear._split.take(source, linear._axis, rank, blocks[name], part.padding)
        else:
            mine = source[:].detach().clone()
        getattr(linear, name).adopt(mine)


def _stretches(places: torch.Tensor, period: int) -> list[tuple[int, int]]:
    """Each stretch of consecutive `places` within one period: its first place and its length."""
    if len(places) == 0:
        return []
    breaks = ((places.diff() != 1) | (places[1:] % period == 0)).nonzero().flatten() + 1
    edges = [0, *breaks.tolist(), len(places)]
    return [(int(places[at]), end - at) for at, end in itertools.pairwise(edges)]


def read_part(layer: Any, source: Any, rank: int, dtype: torch.dtype | None) -> torch.Tensor:
    """`rank`'s part of a weight in a file, read a few rows at a time, in `dtype` or as it is.

    Buffers as large as a part would double peak memory: the allocator keeps those that are freed.
    """
    split, axis = layer._split, layer._axis
    part = source[0:0, 0:0].new_zeros(layer.weight.shape, dtype=dtype)
    step = max(1, _CHUNK // part.shape[1])
    for at, first, length in filter(lambda run: run.length, split.runs(rank)):
        target = part.narrow(axis, at, length)
        top, columns = (0, slice(first, first + length)) if axis else (first, slice(None))
        for row in range(0, len(target), step):
            rows = target[row : row + step]
            rows.copy_(source[top + row : top + row + len(rows), columns])
    return part


def join(linear: ShardedLinear, ranks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The inverse of `take`. A weight, or a large part of one, stays in the ranks' files."""
    whole: dict[str, Any] = {}
    blocks = _blocks(linear) if linear.tp_size > 1 else {}
    large = _blocks(linear).keys() - {"bias"} if _is_packed(linear) else {"weight"}
    for name, first in ranks[0].items():
        if name in large and not isinstance(first, torch.Tensor):
            whole[name] = Joined(linear, [rank[name] for rank in ranks], _blocks(linear)[name])
            continue
        parts = [rank[name][:] for rank in ranks]
        whole[name] = parts[0]
        if name in blocks:
            whole[name] = linear._split.join(parts, linear._axis, blocks[name])
        elif not all(torch.equal(part, parts[0]) for part in parts[1:]):
            raise ArgumentError(
                f"the ranks disagree on {name}, so their parts are not of one layer; "
                f"it can only be used at tp_size={linear.tp_size}"
            )
    return whole | {name: whole[name][::rows] for name, rows in _spread_rows(linear).items()}


class Joined:
    """A weight that is spread over the ranks' files, and is sliced as if it were whole.

    It may also be a part of a weight, of which an element covers a `block` of the divided axis.
    """

    def __init__(self, layer: Any, pieces: list[Any], block: int = 1) -> None:
        split, self.shape = layer._split, layer.whole_shape
        self._pieces, self._axis, self._local = pieces, layer._axis, -(-split.local_size // block)
        places = torch.arange(split.ranks * self._local, device="cpu")
        self._places = split.join(places.chunk(split.ranks), 0, block)

    def __getitem__(self, index: tuple[slice, ...]) -> torch.Tensor:
        index = *index, slice(None)

        def read(place: int, length: int) -> torch.Tensor:
            rank, start = divmod(place, self._local)
            cut = slice(start, start + length)
            return self._pieces[rank][(index[0], cut) if self._axis else (cut, index[1])]

        runs = _stretches(self._places[index[self._axis]], self._local)
        return torch.cat([read(*run) for run in runs] or [read(0, 0)], self._axis)


class Stacked:
    """Matrices that are sliced as if they were one, with the rows of each below the last's."""

    def __init__(self, pieces: Sequence[Any]) -> None:
        self._pieces = pieces
        self._tops = [0, *itertools.accumulate(piece.shape[0] for piece in pieces)]
        self.shape = self._tops[-1], pieces[0].shape[1]

    def __getitem__(self, index: tuple[slice, ...]) -> torch.Tensor:
        index = *index, slice(None)
        start, stop, _ = index[0].indices(self.shape[0])
        cuts = (slice(max(start - top, 0), max(stop - top, 0)) for top in self._tops)
        return torch.cat([x[cut, index[1]] for x, cut in zip(self._pieces, cuts, strict=False)])


def gather(linear: ShardedLinear) -> dict[str, torch.Tensor]:
    """The whole layer's tensors. For a sharded layer, every rank of its group must call this."""
    mine = {name: getattr(linear, name).detach() for name in linear._parts()}
    if linear.tp_size == 1:
        return mine
    group = tuple(linear.tp_group or ())
    stacked = {name: collectives.all_gather(mine[name], group) for name in _blocks(linear)}
    everyone = [{name: x[rank] for name, x in stacked.items()} for rank in range(len(group))]
    return mine | join(linear, everyone)
