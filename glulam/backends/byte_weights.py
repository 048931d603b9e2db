"""A 4-bit weight with a byte for each code, which a CPU multiplies by a token without widening it.

torch's own 4-bit product is fast only in bfloat16, and has no E2M1. But its embedding bags sum rows
of bytes in float32, each times a number. With a row for each of the weight's columns, the token's
values as those numbers, and a bag for each group, only the groups' scales are left to apply.
"""

from __future__ import annotations

import torch

from glulam.quantization.packed import MIDDLE, Packed, unpack

_STEP, _LEAST = 0.5, -16.0
"""A byte stands for byte x step + least. That holds E2M1, and INT4 less any zero point, exactly."""


def has_bags() -> bool:
    """torch does not document the operator, so a later version may lack it."""
    return hasattr(torch.ops.quantized, "embedding_bag_byte_rowwise_offsets")


class ByteWeight:
    """`tensors` are the parts of `format`, for a weight of `width` columns."""

    def __init__(self, format: Packed, width: int, *tensors: torch.Tensor) -> None:
        parts = dict(zip(format.parts, tensors, strict=True))
        scales = format.group_scales(parts["scale"], parts.get("global_scale"))
        if format.ordered:
            groups = parts["group_index"][0]
        else:
            groups = torch.arange(width, device="cpu") // (format.columns or width)
        values = format.values(unpack(parts["codes"])[:, :width].T.contiguous())
        if format.zero_points:
            values -= (parts["zero_points"].T.float() - MIDDLE).index_select(0, groups)
        ends = values.new_tensor([_STEP, _LEAST]).view(torch.uint8).expand(width, -1)
        self._table = torch.cat([values.sub_(_LEAST).div_(_STEP).to(torch.uint8), ends], 1)
        sizes = groups.bincount(minlength=scales.shape[1])
        self._columns, self._starts = groups.argsort(stable=True), sizes.cumsum(0) - sizes
        self._is_ordered = format.ordered
        # A group with no columns must add nothing, whatever its scale is.
        self._scales = scales.T.where(sizes[:, None] > 0, 0).contiguous()

    def times(self, token: torch.Tensor) -> torch.Tensor:
        """The product [out] with a token [in], in float32."""
        token = token[self._columns] if self._is_ordered else token.contiguous()
        sums: torch.Tensor = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            self._table, self._columns, self._starts, per_sample_weights=token
        )
        return sums.mul_(self._scales).sum(0)
