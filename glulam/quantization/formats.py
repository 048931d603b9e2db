"""Number formats, and the reference arithmetic for them. Real value = code x scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch

from glulam.dtypes import FP8, dtype_name

SMALLEST_MAXIMUM = 1e-30
"""The floor under a block's maximum, which keeps the scale of an all-zero block positive."""

NAN_BYTE = 255
"""The E8M0 scale of a block that holds a NaN."""


@dataclass(frozen=True)
class Part:
    """One of the tensors that hold a matrix, with an entry for each block of `rows` x `columns`.

    None stands for a whole axis. Entries of fewer `bits` than `dtype` share an element along the
    columns. `padding` is the entry for channels that only fill up a rank's share. A part that is
    `undivided` has the entries of all the columns on every rank.
    """

    dtype: torch.dtype
    bits: int
    rows: int | None
    columns: int | None
    padding: int = 0
    undivided: bool = False
    is_one_row: bool = False

    @staticmethod
    def of(dtype: torch.dtype, rows: int | None, columns: int | None, padding: int = 0) -> Part:
        """The part whose entries fill `dtype`."""
        return Part(dtype, 8 * dtype.itemsize, rows, columns, padding)

    @staticmethod
    def for_each_column(dtype: torch.dtype, padding: int) -> Part:
        """The part of the shape [1, columns]."""
        return replace(Part.of(dtype, None, 1, padding), is_one_row=True)

    @property
    def block(self) -> tuple[int | None, int | None]:
        """The rows and the columns that one element of the tensor covers."""
        return self.rows, self.columns and self.columns * 8 * self.dtype.itemsize // self.bits

    def shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The tensor's shape, for data of `shape`."""
        rows, columns = self.block
        across = 1 if columns is None else -(-shape[-1] // columns)
        if rows is None:
            return (1, across) if self.is_one_row else (across,)
        if rows == 1:
            return (*shape[:-1], across)
        return (*shape[:-2], -(-shape[-2] // rows), across)


@dataclass(frozen=True)
class Format:
    """Codes of one dtype that share a scale in blocks of `rows` x `columns`.

    None stands for a whole axis. Columns are the last axis, and rows the ones before it. A last
    block may be partial. A uint8 scale is E8M0: it stands for 2 ** (byte - 127).
    """

    dtype: torch.dtype
    rows: int | None = None
    columns: int | None = None
    scale_dtype: torch.dtype = torch.float32

    column_multiple: ClassVar[int] = 1
    """Codes are stored for whole multiples of this many columns."""

    def __str__(self) -> str:
        whole = {(None, None): "per tensor", (1, None): "per row", (None, 1): "per column"}
        block = whole.get((self.rows, self.columns), f"{self.rows}x{self.columns}")
        return f"{dtype_name(self.dtype)} {block}{' e8m0' if self.exponent_scale else ''}"

    @property
    def largest(self) -> float:
        """The code at which values saturate."""
        return 448.0 if self.dtype == FP8 else 127.0

    @property
    def exponent_scale(self) -> bool:
        return self.scale_dtype == torch.uint8

    @property
    def parts(self) -> dict[str, Part]:
        """The tensors of this format. Allocating, sharding, saving and loading walk these."""
        one = 127 if self.exponent_scale else 1
        scale = Part.of(self.scale_dtype, self.rows, self.columns, one)
        return {"codes": Part.of(self.dtype, 1, 1), "scale": scale}

    def bounds(self, columns: int) -> dict[str, tuple[float, float]]:
        """The least and the greatest entry of each part that is not simply a positive scale."""
        return {}

    def scale_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """The shape of the scales for data of `shape`."""
        return self.parts["scale"].shape(shape)

    def scale_for(self, x: torch.Tensor) -> torch.Tensor:
        """The scales at which each block's largest magnitude just fits."""
        return self.scale_from(self._maxima(x.detach().abs()).float())

    def scale_from(self, maximum: torch.Tensor) -> torch.Tensor:
        """The scales for these float32 block maxima."""
        maximum = maximum.clamp(min=SMALLEST_MAXIMUM)
        if not self.exponent_scale:
            return maximum / self.largest
        # 448 is 1.75 * 2**8, so a mantissa above 1.75 carries into the exponent. A logarithm
        # would come out one too low just above that boundary.
        byte = ((maximum.view(torch.int32) + 0x1FFFFF) >> 23) - 8
        byte = torch.where(maximum.isinf(), NAN_BYTE - 1, byte)
        return torch.where(maximum.isnan(), NAN_BYTE, byte).to(torch.uint8)

    def _maxima(self, magnitude: torch.Tensor) -> torch.Tensor:
        if magnitude.numel() == 0:
            return magnitude.new_zeros(self.scale_shape(magnitude.shape))
        if self.rows is None:  # a scale that tokens share must not carry one token's NaN or inf
            finite = magnitude.nan_to_num(0.0, posinf=0.0).reshape(-1, magnitude.shape[-1])
            magnitude = finite.amax(0)
        maxima = _block_maxima(magnitude, self.columns or magnitude.shape[-1])
        if self.rows is None or self.rows == 1:
            return maxima
        return _block_maxima(maxima.mT, self.rows).mT.contiguous()

    def multipliers(self, scale: torch.Tensor) -> torch.Tensor:
        """The scales as float32 numbers."""
        if not self.exponent_scale:
            return scale.float()
        bits = (scale.to(torch.int32) << 23).clamp(min=1 << 22)  # byte 0 is a subnormal
        return torch.where(scale == NAN_BYTE, torch.nan, bits.view(torch.float32))

    def _spread(self, scale: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        spread = self.multipliers(scale)
        for axis, block in ((-2, self.rows), (-1, self.columns)):
            if block is not None and block > 1:
                spread = spread.repeat_interleave(block, axis).narrow(axis, 0, shape[axis])
        return spread

    def encode(self, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        """Codes for `x`: rounded to nearest even, and saturated."""
        # The clamp is not optional: some torch versions cast an overflow to an FP8 NaN.
        scaled = (x.detach() / self._spread(scale, x.shape)).clamp_(-self.largest, self.largest)
        if self.dtype == torch.int8:
            scaled = scaled.round_().nan_to_num_(0.0)  # the scale carries the NaN
        return scaled.to(self.dtype)

    def decode(self, codes: torch.Tensor, scale: torch.Tensor, *others: Any) -> torch.Tensor:
        """The float32 values of `codes`. `others` are any further `parts`, in their order."""
        return codes.float() * self._spread(scale, codes.shape)


def _block_maxima(magnitude: torch.Tensor, block: int) -> torch.Tensor:
    if missing := -magnitude.shape[-1] % block:
        magnitude = torch.nn.functional.pad(magnitude, (0, missing))
    return magnitude.unflatten(-1, (-1, block)).amax(-1)


FP8_PER_TENSOR = Format(FP8)
FP8_PER_ROW = Format(FP8, rows=1)
FP8_1X128 = Format(FP8, rows=1, columns=128)
FP8_128X128 = Format(FP8, rows=128, columns=128)
MXFP8 = Format(FP8, rows=1, columns=32, scale_dtype=torch.uint8)
INT8_PER_TENSOR = Format(torch.int8)
INT8_PER_ROW = Format(torch.int8, rows=1)

T = TypeVar("T")


@dataclass(frozen=True)
class Quantized(Generic[T]):
    """Codes with the scale and format that give them their values, and any further parts."""

    codes: T
    scale: T
    format: Format
    others: tuple[T, ...] = ()


def with_row_scales(matrix: Quantized[torch.Tensor]) -> Quantized[torch.Tensor]:
    """The same codes and values with scales of each row's own, so that rows can be moved."""
    rows, scale = len(matrix.codes), matrix.scale
    if matrix.format.rows is None:
        scale = scale.expand(rows, -1).contiguous()
    elif matrix.format.rows > 1:
        scale = scale.repeat_interleave(matrix.format.rows, 0)[:rows]
    return Quantized(matrix.codes, scale, replace(matrix.format, rows=1), matrix.others)
