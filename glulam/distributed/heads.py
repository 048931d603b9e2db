"""How the heads of an attention layer are divided among ranks."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from glulam.distributed.split import Run, Split


@dataclass(frozen=True)
class HeadSplit(Split):
    """The `channels` are query heads of `head_size`, of which each `group` shares a KV head.

    A rank holds whole groups, or an equal part of one and a copy of its KV head. Heads of zeros
    fill up the last ranks.
    """

    head_size: int = 1
    group: int = 1

    @property
    def local_heads(self) -> int:
        heads = self.channels // self.head_size
        if self.ranks == 1:
            return heads
        return next(
            count
            for count in itertools.count(-(-heads // self.ranks))
            if max(count, self.group) % min(count, self.group) == 0
            and count * self.head_size % self.granule == 0
        )

    @property
    def local_kv_heads(self) -> int:
        return -(-self.local_heads // self.group)

    @property
    def local_channels(self) -> int:
        return self.local_heads * self.head_size


class QkvSplit(HeadSplit):
    """The axis, and each rank's part of it, holds query heads, then key heads, then value heads."""

    @property
    def size(self) -> int:
        return self.channels + 2 * self.channels // self.group

    @property
    def local_size(self) -> int:
        return (self.local_heads + 2 * self.local_kv_heads) * self.head_size

    def runs(self, rank: int) -> list[Run]:
        whole, local = self.channels // self.group, self.local_kv_heads * self.head_size
        first = rank * self.local_heads // self.group * self.head_size
        keys = Run(self.local_channels, self.channels + first, max(0, min(local, whole - first)))
        queries = Run(0, rank * self.local_channels, self.real_channels(rank))
        return [queries, keys, Run(keys.at + local, keys.first + whole, keys.length)]

    def straddles(self, block: int) -> bool:
        whole, local = self.channels // self.group, self.local_kv_heads * self.head_size
        return self.ranks > 1 and bool(whole % block or local % block)
