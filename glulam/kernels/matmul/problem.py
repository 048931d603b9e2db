"""What a matmul kernel is compiled for: the problem, and the tile that divides it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple


class Extras(NamedTuple):
    """The small operands. Each is None where the problem has none."""

    bias: Any
    x_scale: Any
    w_scale: Any
    out_scale: Any


@dataclass(frozen=True)
class Problem:
    """x [tokens, depth] times a weight [channels, depth], or [2 * channels, depth] if gated.

    A gated weight alternates `interleave` rows of the gate with as many of the linear part.
    """

    channels: int
    depth: int
    interleave: int = 0
    x_bytes: int = 2
    w_bytes: int = 2
    per_token: bool = False
    """Whether each token has one scale. If not, and there are no blocks, all share one."""
    scale_rows: int = 0
    """Weight rows to a scale; 0 if the gate has one scale and the linear part one."""
    block: int = 0
    """Columns to a scale, in both operands; 0 if the scales come out of the sum."""
    widen: bool = False
    """Whether codes are made 16 bits wide before they are multiplied."""

    @property
    def parts(self) -> int:
        return 2 if self.interleave else 1

    @property
    def columns(self) -> int:
        """The width of the product: gates and linear parts come in eights."""
        return 2 * (self.channels + -self.channels % 8) if self.interleave else self.channels

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)


@dataclass(frozen=True)
class Tile:
    """One program's share: `tokens` by `columns` of the product, `depth` of the sum at a step."""

    kernel: str
    tokens: int = 0
    columns: int = 0
    depth: int = 0
    stages: int = 3
    warps: int = 4
    splits: int = 1
    """Programs that share one sum. A second kernel adds their parts, always in the same order."""
    prefetch: int = 0
    """Bytes of each weight row to fetch into L2 while the kernel before is still running."""
    group: int = 8
    """Token tiles that walk the weight together, so that they find it in L2."""
