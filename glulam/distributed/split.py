"""How one axis of a layer is divided among ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from glulam.formula.gates import GateLayout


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

    def _runs(self, block: int) -> tuple[int, int, int]:
        """The number of runs, and the whole and local length of each, counted in blocks."""
        runs = 2 if self.halves else 1
        return runs, -(-self.size // (runs * block)), -(-self.local_size // (runs * block))

    def take(
        self, whole: Any, axis: int, rank: int, block: int = 1, fill: float = 0
    ) -> torch.Tensor:
        """A copy of `rank`'s part of `whole`, in which one entry covers `block` of the axis.

        `whole` is only ever sliced, so it may be a tensor that is still in its file.
        """
        runs, length, local = self._runs(block)
        start, stop = min(rank * local, length), min((rank + 1) * local, length)
        part = None
        for run in range(runs):
            cut = slice(run * length + start, run * length + stop) if stop > start else slice(0, 0)
            piece = whole[(slice(None),) * axis + (cut,)]
            if part is None:
                shape = (*piece.shape[:axis], runs * local, *piece.shape[axis + 1 :])
                part = piece.new_full(shape, fill)
            part.narrow(axis, run * local, stop - start).copy_(piece)
        return torch.as_tensor(part)

    def join(self, parts: Sequence[torch.Tensor], axis: int, block: int = 1) -> torch.Tensor:
        """The inverse of `take`: every rank's part as one tensor, without the padding."""
        runs, length, local = self._runs(block)
        joined = [
            torch.cat([part.narrow(axis, run * local, local) for part in parts], axis)
            for run in range(runs)
        ]
        return torch.cat([run.narrow(axis, 0, length) for run in joined], axis)
