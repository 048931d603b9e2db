"""4-bit weights in the order in which tensor cores take them. Only Triton engines hold these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch

from glulam.dtypes import FLOATS
from glulam.errors import ArgumentError
from glulam.quantization.formats import Format
from glulam.quantization.packed import MIDDLE, MXFP4

PIECE = 64
"""The columns whose codes share 16 entries."""

BLOCKS = (128, 64, 32, 16)

E5M3_BIAS = 29
"""With it, a byte's bits and an E2M1 code's each need only a shift to multiply as 16-bit floats."""

INT4_BITS = (0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15)
"""For each of an entry's four codes, where its bits are, from the lowest up."""

FP4_BITS = (6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11)
"""The first code lies where a bfloat16 has the same bits. A shift puts the second and the third
there, and a product the fourth."""


@dataclass(frozen=True)
class Woven(Format):
    """A weight is its code's value, times its block's scale, times its row's `scale` if it has one.

    `codes` are the bytes of int16 [out, 16 x pieces]. A piece's entry m holds the columns m,
    m + 16, m + 32 and m + 48. So that a warp finds its rows' scales together, `groups` are
    [spans, out, n]:

    - INT4: for each block of `columns`, the scale and any zero point, in the input's dtype.
    - FP4: for each piece, its blocks' scales as E5M3 bytes.
    """

    dtype: torch.dtype = torch.uint8
    rows: int | None = 1
    columns: int = 128
    zero_points: bool = False

    column_multiple: ClassVar[int] = PIECE

    def __post_init__(self) -> None:
        is_fp4 = self.scale_dtype == torch.uint8 and self.columns < PIECE and not self.zero_points
        is_int4 = self.scale_dtype in FLOATS
        if (self.dtype, self.rows) != (torch.uint8, 1) or self.columns not in BLOCKS:
            raise ArgumentError(f"{self!r} has no blocks that a kernel takes")
        if not (is_fp4 or is_int4):
            raise ArgumentError(f"{self!r} is neither INT4 nor FP4")

    def __str__(self) -> str:
        """The ranks of one engine compare this, and each may have chosen other blocks."""
        return f"{'fp4' if self.is_fp4 else 'int4'} repacked"

    @property
    def is_fp4(self) -> bool:
        return self.scale_dtype == torch.uint8

    @property
    def span(self) -> int:
        return PIECE if self.is_fp4 else self.columns

    @property
    def span_entries(self) -> int:
        return PIECE // self.columns if self.is_fp4 else 1 + self.zero_points

    @property
    def _places(self) -> tuple[tuple[int, ...], ...]:
        return FP4_BITS if self.is_fp4 else INT4_BITS

    def weave(self, codes: torch.Tensor) -> torch.Tensor:
        """The entries' bytes for uint8 codes [..., whole pieces], one to a byte."""
        quarters = codes.unflatten(-1, (-1, 4, 16)).unbind(-2)
        entries = torch.zeros_like(quarters[0], dtype=torch.int16)
        for quarter, places in zip(quarters, self._places, strict=True):
            for bit, place in enumerate(places):
                entries |= (quarter >> bit & 1).short() << place
        return entries.flatten(-2).view(torch.uint8)

    def shapes(self, rows: int, depth: int) -> tuple[tuple[int, ...], ...]:
        """Those of the codes and of the groups."""
        return (rows, -(-depth // PIECE) * 32), (-(-depth // self.span), rows, self.span_entries)

    def decode(
        self, codes: torch.Tensor, scale: torch.Tensor, *others: torch.Tensor
    ) -> torch.Tensor:
        """The float32 values of whole pieces, or of as many columns as have a block."""
        entries, groups = codes.view(torch.int16).unflatten(1, (-1, 16)), others[0].transpose(0, 1)
        bits_of = ([(entries >> at & 1) << n for n, at in enumerate(own)] for own in self._places)
        codes = torch.stack([a | b | c | d for a, b, c, d in bits_of], 2).flatten(1)
        if self.is_fp4:
            values = MXFP4.values(codes)
            bits = groups.flatten(1).int() + (127 - E5M3_BIAS << 3) << 20
            zeros, scales = torch.zeros_like(bits), bits.view(torch.float32)
        else:
            values, scales = codes.float(), groups[..., 0].float()
            zeros = groups[..., 1] if self.zero_points else torch.full_like(scales, MIDDLE)
        width = min(values.shape[1], scales.shape[1] * self.columns)
        zeros, scales = (x.repeat_interleave(self.columns, 1)[:, :width] for x in (zeros, scales))
        values = (values[:, :width] - zeros) * scales
        return values if scale is None else values * scale
