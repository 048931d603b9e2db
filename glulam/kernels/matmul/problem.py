"""What a matmul kernel is compiled for: the problem, and the tile that divides it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from triton import cdiv, knobs
from triton.language import constexpr


class Extras(NamedTuple):
    """The operands of the epilogue. Each is None where the problem has none.

    `others` are the formula's further operands, such as a residual: `Rows` of the result's shape.
    Only experts have `lists`, and only 4-bit weights `groups`, which their sums need.
    """

    bias: Any
    x_scale: Any
    w_scale: Any
    groups: Any
    out_scale: Any
    others: Any
    lists: Any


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
    exponent_scales: bool = False
    """Whether those scales are E8M0 bytes, as in MXFP8."""
    widen: bool = False
    """Whether codes are made 16 bits wide before they are multiplied."""
    group_size: int = 0
    """Columns to a scale if the weight has 4 bits. The next three are then as in `Woven`."""
    span: int = 0
    span_entries: int = 0
    is_fp4: bool = False
    suits_cublas: bool = False
    """Whether cuBLAS takes the product: floats, or FP8 with one scale for each operand."""
    has_residual: bool = False
    """Whether the formula has other operands, and no gate that needs a kernel after cuBLAS."""
    only_adds: bool = False
    """Whether all there is to do is to add one of those to a product of floats with no bias."""
    experts: int = 0
    """How many weights are stacked, if the tokens are pairs that each have one of them."""
    repeats: int = 1
    """Consecutive pairs that read one row of x."""
    fresh_weight: bool = False
    """Whether the kernel ahead writes the weight, so that none of it may be fetched early."""

    @property
    def may_take_cublas(self) -> bool:
        """After cuBLAS, any other use of a residual would need a kernel of its own."""
        return self.suits_cublas and (self.only_adds or not self.has_residual)

    @property
    def packing(self) -> int:
        """The columns in one entry of the weight."""
        return 4 if self.group_size else 1

    @property
    def entries(self) -> int:
        """Those in one row of the weight."""
        return 16 * cdiv(self.depth, 64) if self.group_size else self.depth

    @property
    def row_groups(self) -> int:
        """The entries that each row has in `Extras.groups`."""
        return self.group_size and cdiv(self.depth, self.span) * self.span_entries

    @property
    def row_bytes(self) -> int:
        return self.entries * self.w_bytes

    @property
    def parts(self) -> int:
        return 2 if self.interleave else 1

    @property
    def columns(self) -> int:
        """The width of the product: gates and linear parts come in eights."""
        return 2 * (self.channels + -self.channels % 8) if self.interleave else self.channels

    @property
    def blocks(self) -> int:
        return cdiv(self.depth, self.block or self.depth)

    @property
    def ungated(self) -> Problem:
        """The product alone, with gates and linear parts left as the weight has them."""
        return replace(self, channels=self.parts * self.channels, interleave=0)

    @property
    def widened(self) -> Problem:
        """The product of 16-bit copies of 8-bit codes. Only the scales of blocks are in them."""
        floats = replace(self, x_bytes=2, w_bytes=2, widen=False, fresh_weight=True)
        unscaled = replace(floats, scale_rows=0, block=0, exponent_scales=False)
        return unscaled if self.block else floats


@dataclass(frozen=True)
class Tile:
    """One program's share: `tokens` by `columns` of the product, `depth` of the sum at a step."""

    kernel: str
    """One of "hopper" and "streaming"; "cublas" and "ungated", which apply no formula; and
    "widened", which makes a 16-bit copy of the weight and multiplies by that."""
    tokens: int = 0
    columns: int = 0
    depth: int = 0
    stages: int = 3
    warps: int = 4
    splits: int = 1
    """Programs that share one sum. A second kernel adds their parts, always in the same order."""
    fold: int = 1
    """Pieces into which every row is cut, so that fewer than 64 weight rows fill a product."""
    group: int = 16
    """Token tiles that walk the weight together, so that they find it in L2."""
    widens: bool = False
    """Whether the Hopper kernel widens the weight, so that its warp groups part the columns."""
    by_warp: bool = False
    """Whether it then multiplies with each warp's own instruction, as for a product 8 wide."""
    rounds: int = 1
    """The Hopper kernel's programs for each SM, of which one starts when the last has ended."""

    def count(self, problem: Problem, tokens: int) -> int:
        return cdiv(tokens, self.tokens) * cdiv(problem.columns, self.columns) * self.splits

    @property
    def groups(self) -> int:
        """The Hopper kernel's warp groups that multiply, each for 64 rows of the product."""
        return cdiv(self.columns * self.fold if self.widens else self.tokens, 64)

    @property
    def group_registers(self) -> int:
        """The registers of each thread that multiplies."""
        return 104 if self.by_warp or (self.tokens >= 64 and self.columns <= 64) else 232

    @property
    def registers(self) -> int:
        """The average over those threads and a feeding warp group's, which take 40."""
        return max(80, 8 * cdiv(self.groups * self.group_registers + 40, 8 * (self.groups + 1)))

    @property
    def scales_mxfp8_sums(self) -> bool:
        """Whether each block's sums are scaled. If not, the kernel takes the input in bfloat16."""
        return self.tokens <= 16

    @property
    def is_staged(self) -> bool:
        """Whether results leave through shared memory, in whole rows."""
        return (
            self.kernel == "hopper" and self.tokens >= 64 and self.splits == 1 and not self.widens
        )


@dataclass(frozen=True)
class Constants:
    """A record whose fields reach a compiled kernel as constexprs, as those of a shape must."""

    record: Problem | Tile

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.record, name)
        return value if knobs.runtime.interpret else constexpr(value)
