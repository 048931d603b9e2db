"""How one axis of a layer is divided among ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from glulam.formula.gates import GateLayout


class Run(NamedTuple):
    """`length` entries of the whole axis from `first` on, which a rank holds from `at` on."""

    at: int
    first: int
    length: int


@dataclass(frozen=True)
class Split:
    """`channels` shared by `ranks` in equal, zero-padded parts that are multiples of `granule`.

    With a `layout`, each channel is two entries on the axis: its gate and its linear part.
    """

    channels: int
    ranks: int = 1
    granule: int = 1
    layout: GateLayout | None = None

    @property
    def local_channels(self) -> int:
        if self.ranks == 1:
            return self.channels
        return -(-self.channels // (self.ranks * self.granule)) * self.granule

    @property
    def size(self) -> int:
        """The length of the whole axis."""
        return self.channels * (2 if self.layout else 1)

    @property
    def local_size(self) -> int:
        """The length of the axis on every rank, padding included."""
        return self.local_channels * (2 if self.layout else 1)

    @property
    def halves(self) -> bool:
        """Whether the axis is two halves that are divided one by one."""
        return self.layout is not None and self.layout.interleave is None and self.ranks > 1

    def real_channels(self, rank: int) -> int:
        """How many of a rank's channels are not padding."""
        return max(0, min(self.local_channels, self.channels - rank * self.local_channels))

    def runs(self, rank: int) -> list[Run]:
        """All that `rank` holds, apart from padding."""
        local, real = self.local_channels, self.real_channels(rank)
        if self.halves:
            return [Run(0, rank * local, real), Run(local, self.channels + rank * local, real)]
        return [Run(0, rank * self.local_size, real * (2 if self.layout else 1))]

    def straddles(self, block: int) -> bool:
        """Whether a run starts inside one of the whole axis's blocks, whatever the granule."""
        return self.halves and self.channels % block != 0

    def _cuts(self, rank: int, axis: int, block: int) -> Iterator[tuple[Any, Any]]:
        """Each run as an index of the rank's part and one of the whole, counted in blocks."""
        for at, first, length in self.runs(rank):
            starts, count = (at // block, first // block) if length else (0, 0), -(-length // block)
            mine, whole = ((*[slice(None)] * axis, slice(n, n + count)) for n in starts)
            yield mine, whole

    def take(
        self, whole: Any, axis: int, rank: int, block: int = 1, fill: float = 0
    ) -> torch.Tensor:
        """A copy of `rank`'s part of `whole`, in which one entry covers `block` of the axis.

        `whole` is only ever sliced, so it may be a tensor that is still in its file.
        """
        part = None
        for target, source in self._cuts(rank, axis, block):
            piece = whole[source]
            if part is None:
                part = piece.new_full(_resized(piece, axis, self.local_size, block), fill)
            part[target] = piece
        return torch.as_tensor(part)

    def join(self, parts: Sequence[torch.Tensor], axis: int, block: int = 1) -> torch.Tensor:
        """The inverse of `take`: every rank's part as one tensor, without the padding."""
        whole = parts[0].new_empty(_resized(parts[0], axis, self.size, block))
        for rank, part in enumerate(parts):
            for source, target in self._cuts(rank, axis, block):
                whole[target] = part[source]
        return whole


def _resized(x: torch.Tensor, axis: int, size: int, block: int) -> tuple[int, ...]:
    return (*x.shape[:axis], -(-size // block), *x.shape[axis + 1 :])
