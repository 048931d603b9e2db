"""Weights of four bits, two to a byte, and the reference arithmetic for them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from glulam.dtypes import FP8
from glulam.errors import ArgumentError
from glulam.quantization.formats import Format, Part

MIDDLE = 8
"""The zero point of an INT4 format that stores none."""


@dataclass(frozen=True)
class Packed(Format):
    """4-bit codes in uint8 [out, ceil(in / 2)], with the even column in the low half of a byte.

    Each group of `columns` in a row has a scale, whose dtype tells the three kinds apart:

    - float32, INT4: (code - zero point) x scale. Codes are 0 to 15, and the zero point is 8 unless
      there are `zero_points`. If it is `ordered`, `group_index` gives each column's group.
    - e4m3, NVFP4: E2M1 x (scale x the row's `global_scale`), or over it if `global_divides`.
    - uint8, MXFP4: E2M1 x 2 ** (scale - 127).
    """

    dtype: torch.dtype = torch.uint8
    rows: int | None = 1
    zero_points: bool = False
    ordered: bool = False
    global_divides: bool = False

    column_multiple: ClassVar[int] = 2

    def __post_init__(self) -> None:
        if self.is_integer:
            known = not self.global_divides and not (self.ordered and self.columns is None)
        else:
            kind = self.scale_dtype, self.columns, self.global_divides
            known = kind in ((FP8, 16, False), (FP8, 16, True), (torch.uint8, 32, False))
            known = known and not (self.zero_points or self.ordered)
        if not known or (self.dtype, self.rows) != (torch.uint8, 1):
            raise ArgumentError(f"{self!r} is none of INT4, NVFP4 and MXFP4")

    def __str__(self) -> str:
        kind = "int4" if self.is_integer else "mxfp4" if self.exponent_scale else "nvfp4"
        words = [kind, f"1x{self.columns}" if self.columns else "per row"]
        words += ["with zero points"] * self.zero_points + ["in a column order"] * self.ordered
        return " ".join(words + ["over its global scale"] * self.global_divides)

    @property
    def is_integer(self) -> bool:
        return self.scale_dtype == torch.float32

    @property
    def zero_code(self) -> int:
        """The code of zero, unless a zero point says otherwise."""
        return MIDDLE if self.is_integer else 0

    @property
    def parts(self) -> dict[str, Part]:
        """In a column order, any rank's columns may be of any group, so each has all the scales."""
        one, group = 127 if self.exponent_scale else 1, (1, self.columns)
        parts = {
            "codes": Part(torch.uint8, 4, 1, 1, self.zero_code * 0x11),
            "scale": Part(
                self.scale_dtype, 8 * self.scale_dtype.itemsize, *group, one, self.ordered
            ),
        }
        if self.zero_points:
            parts["zero_points"] = Part(torch.uint8, 8, *group, MIDDLE, self.ordered)
        if self.ordered:
            parts["group_index"] = Part.for_each_column(torch.int32, 0)
        if self.scale_dtype == FP8:
            parts["global_scale"] = Part.of(torch.float32, 1, None, 1)
        return parts

    def bounds(self, columns: int) -> dict[str, tuple[float, float]]:
        """Quantizers write scales of zero, and some give INT4 negative ones to use its code -8."""
        groups = -(-columns // (self.columns or columns))
        found = {"zero_points": (0.0, 15.0), "group_index": (0.0, groups - 1.0)}
        least = -math.inf if self.is_integer else 0.0
        return found if self.exponent_scale else found | {"scale": (least, math.inf)}

    def encode(self, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        raise ArgumentError(f"{self} is only for weights; make them with glulam.quantize_model")

    def decode(self, codes: torch.Tensor, scale: torch.Tensor, *others: Any) -> torch.Tensor:
        """The float32 values. Of an odd number of columns, the result may have one too many."""
        parts = dict(zip(self.parts, (codes, scale, *others), strict=True))
        values = self.values(unpack(codes))
        scale = self.group_scales(scale, parts.get("global_scale"))
        if self.ordered:
            groups = parts["group_index"][0]
            values = values[:, : len(groups)]
            if self.zero_points:
                values = values - (parts["zero_points"].float() - MIDDLE).index_select(1, groups)
            return values * scale.index_select(1, groups)
        values = values[:, : self.columns and self.columns * scale.shape[1]]
        blocks = in_groups(values, self.columns)
        if self.zero_points:
            blocks = blocks - (parts["zero_points"].float() - MIDDLE)[..., None]
        return blocks.mul_(scale[..., None]).flatten(1)[:, : values.shape[1]]

    def group_scales(self, scale: torch.Tensor, global_scale: torch.Tensor | None) -> torch.Tensor:
        """What each group's values are multiplied by, in float32."""
        scale = self.multipliers(scale)
        if global_scale is None:
            return scale
        return scale / global_scale if self.global_divides else scale * global_scale

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        """What unpacked codes stand for, in float32, before any zero point or scale."""
        if self.is_integer:
            return codes.float().sub_(MIDDLE)
        # E2M1's bits in the place of a float16's. A table would have to be copied to the GPU.
        bits = codes.to(torch.int16)
        return ((bits & 7) << 9 | (bits & 8) << 12).view(torch.float16).float().mul_(2.0**14)

    def clear_padding(self, parts: Mapping[str, torch.Tensor], columns: int) -> None:
        """Give the codes after the first `columns` the value zero, in place."""
        codes, first = parts["codes"], columns // 2
        tail = unpack(codes[:, first:])
        zeros: Any = self.zero_code
        if self.zero_points:
            places = torch.arange(columns, 2 * codes.shape[1], device=codes.device)
            groups = places * 0 if self.ordered or not self.columns else places // self.columns
            zeros = parts["zero_points"][:, groups.clamp(max=parts["scale"].shape[1] - 1)]
        tail[:, columns % 2 :] = zeros
        codes[:, first:] = pack(tail)


def pack(codes: torch.Tensor, spare: int = 0) -> torch.Tensor:
    """uint8 codes, two to a byte along the last axis. `spare` fills up an odd number."""
    if codes.shape[-1] % 2:
        codes = torch.nn.functional.pad(codes, (0, 1), value=spare)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()


def unpack(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def in_groups(matrix: torch.Tensor, size: int | None) -> torch.Tensor:
    """[rows, groups, size], with zeros to fill up the last group. None is a whole row."""
    size = min(size or matrix.shape[1], matrix.shape[1])
    if missing := -matrix.shape[1] % size:
        matrix = torch.nn.functional.pad(matrix, (0, missing))
    return matrix.unflatten(1, (-1, size))


INT4 = Packed(columns=128)
NVFP4 = Packed(columns=16, scale_dtype=FP8)
MXFP4 = Packed(columns=32, scale_dtype=torch.uint8)
