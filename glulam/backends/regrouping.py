"""A 4-bit weight's columns in equal blocks that each have one scale, as kernels want them."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from glulam.quantization.packed import Packed, pack, unpack


@dataclass(frozen=True)
class Regrouping:
    """`columns` has the old column for each new one, or -1 for one that only fills up a block.

    `groups` has the old group for each new `block` of columns. Both are on the CPU.
    """

    format: Packed
    block: int
    columns: torch.Tensor
    groups: torch.Tensor

    @staticmethod
    def of(
        format: Packed, depth: int, group_index: torch.Tensor | None, block: int, multiple: int = 1
    ) -> Regrouping:
        """For a weight of `depth` columns. The new number of blocks is a `multiple`."""
        places = torch.arange(depth, device="cpu")
        index = places // (format.columns or depth) if group_index is None else group_index
        index, order = index.flatten().long().cpu().sort(stable=True)
        counts = index.bincount()
        blocks = -(-counts // block)
        shifts = (blocks.cumsum(0) - blocks) * block - (counts.cumsum(0) - counts)
        groups = torch.repeat_interleave(blocks)
        groups = torch.nn.functional.pad(groups, (0, -len(groups) % multiple))
        columns = places.new_full((len(groups) * block,), -1)
        columns[places + shifts[index]] = order
        return Regrouping(format, block, columns, groups)

    def moves(self, depth: int) -> bool:
        """Whether the input's columns must be gathered."""
        return not torch.equal(self.columns, torch.arange(depth, device="cpu"))

    def codes(self, packed: torch.Tensor) -> torch.Tensor:
        """The new codes, still packed. A filling column is zero before any zero point."""
        if not self.moves(2 * packed.shape[-1]):
            return packed
        columns = self.columns.to(packed.device)
        return pack(unpack(packed)[..., columns].masked_fill_(columns < 0, self.format.zero_code))

    def by_block(self, part: torch.Tensor) -> torch.Tensor:
        """The scales or the zero points, with an entry for each new block."""
        raw = part.view(torch.uint8) if part.itemsize == 1 else part  # FP8 has no indexing
        return raw[..., self.groups.to(part.device)].view(part.dtype)
