"""Codes and scales that a file holds in another form than our layers do. No value changes."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from glulam.checkpoint.tensors import InMemory, Stored
from glulam.errors import CheckpointError
from glulam.quantization.formats import MXFP8, Format


@dataclass(frozen=True)
class _Packed(Stored):
    """INT8 codes plus 128, in rows that are padded to whole 32-bit words."""

    def _read(self, rows: range, columns: range) -> torch.Tensor:
        shape = self.shape[0], -(-self.shape[1] // 4) * 4
        return Stored(self.name, self.path, self.offset, "I8", shape)._read(rows, columns) ^ -128


def unpacked(packed: Stored, sizes: Stored) -> Stored:
    """compressed-tensors' `weight_packed` of 8 bits, whose `weight_shape` is `sizes`."""
    rows, columns = sizes[:].long().tolist() if sizes.shape == (2,) else (0, 0)
    if packed.dtype != torch.int32 or packed.shape != (rows, -(-columns // 4)):
        raise CheckpointError(f"{packed.name} does not hold the 8-bit codes of {sizes.name}")
    return _Packed(packed.name, packed.path, packed.offset, "I8", (rows, columns))


def as_scale(scale: Stored, format: Format, rows: int) -> Stored:
    """Where `format` needs it: exponent bytes as numbers, and a single scale once for each row."""
    exponents = scale.dtype == torch.uint8 and not format.exponent_scale
    shared = math.prod(scale.shape) == 1 and (format.rows, format.columns) == (1, None)
    if not (exponents or shared):
        return scale
    data = MXFP8.multipliers(scale[:]) if exponents else scale[:]
    return InMemory.of(scale.name, data.reshape(1, 1).expand(rows, 1) if shared else data)
