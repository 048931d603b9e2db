"""4-bit numbers that a file packs in any way, as the bytes of our layers. No value changes."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch

from glulam.checkpoint.tensors import Stored
from glulam.dtypes import dtype_name
from glulam.errors import CheckpointError
from glulam.quantization.packed import MIDDLE, pack, unpack


@dataclass(frozen=True)
class Words:
    """How a file holds a matrix [out, in] of nibbles: several along its `axis` in each word.

    The file may have the `transposed` matrix. `places` are the nibbles of a word that hold its
    first number, its second and so on. `added` is added to each whole word, with wraparound.
    """

    dtype: torch.dtype
    axis: int
    transposed: bool = False
    places: tuple[int, ...] | None = None
    added: int = 0
    twos_complement: bool = False

    @property
    def count(self) -> int:
        return 2 * self.dtype.itemsize

    def shape_of(self, stored: Stored) -> tuple[int, int]:
        """The shape of the largest matrix that `stored` can hold."""
        if len(stored.shape) != 2 or stored.dtype != self.dtype:
            raise CheckpointError(
                f"{stored.name} is {dtype_name(stored.dtype)} {list(stored.shape)}, but the "
                f"config's quantization asks for a matrix of {dtype_name(self.dtype)}"
            )
        rows, columns = stored.shape[:: -1 if self.transposed else 1]
        return (rows, columns * self.count) if self.axis else (rows * self.count, columns)

    def as_bytes(self, stored: Stored, shape: tuple[int, int], per_byte: int) -> Stored:
        """The matrix of `shape` as unsigned numbers, two to a byte along its rows, or one."""
        room = self.shape_of(stored)
        spare = room[self.axis] - shape[self.axis]
        if not 0 <= spare < self.count or room[1 - self.axis] != shape[1 - self.axis]:
            raise CheckpointError(
                f"{stored.name} has the shape {list(stored.shape)}, which does not hold the "
                f"{shape[0]} x {shape[1]} 4-bit numbers that the tensors beside it ask for"
            )
        source = stored.t() if self.transposed else stored
        own = shape[0], -(-shape[1] // per_byte)
        return _Nibbles(
            stored.name,
            Path(),
            0,
            "U8",
            own,
            source=source,
            words=self,
            width=shape[1],
            per_byte=per_byte,
        )

    def read(self, source: Stored, rows: range, columns: range) -> torch.Tensor:
        """These numbers, a byte each, of a `source` that is no longer transposed."""
        cuts = [slice(rows.start, rows.stop), slice(columns.start, columns.stop)]
        wanted = (rows, columns)[self.axis]
        cuts[self.axis] = slice(wanted.start // self.count, -(-wanted.stop // self.count))
        words = (source[tuple(cuts)] + self.added).movedim(self.axis, -1)
        numbers = unpack(words.flatten().view(torch.uint8)).view(-1, self.count)
        numbers = numbers[:, self.places] if self.places else numbers
        numbers = numbers.view(len(words), -1).narrow(1, wanted.start % self.count, len(wanted))
        return numbers.movedim(-1, self.axis) ^ MIDDLE * self.twos_complement


@dataclass(frozen=True, kw_only=True)
class _Nibbles(Stored):
    source: Stored
    words: Words
    width: int
    per_byte: int

    def _read(self, rows: range, columns: range) -> torch.Tensor:
        if not (rows and columns):
            return torch.empty(len(rows), len(columns), dtype=torch.uint8, device="cpu")
        columns = range(
            columns.start * self.per_byte, min(columns.stop * self.per_byte, self.width)
        )
        numbers = self.words.read(self.source, rows, columns)
        return pack(numbers, MIDDLE) if self.per_byte == 2 else numbers.contiguous()
