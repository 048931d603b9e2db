"""An adapter beside a quantized weight, whose codes cannot take it in: y = x W^T + (x A^T) B^T."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from glulam.distributed.split import Split
from glulam.errors import ArgumentError
from glulam.functional.elementwise import cast
from glulam.functional.experts import grouped_linear
from glulam.functional.products import product
from glulam.functional.shapes import narrow
from glulam.functional.tensor import Tensor, Value
from glulam.graph.node import Node
from glulam.graph.shapes import spec_of
from glulam.layers.sharded import ShardedLinear
from glulam.module import Module
from glulam.parameter import Parameter

_RANK_STEP = 16
"""The fastest matmul kernels take outputs in multiples of this, so ranks are padded with zeros."""


class Share(NamedTuple):
    """The part of a weight [out, in] that one rank holds, and of a stack of experts' weights."""

    axis: int
    split: Split
    rank: int = 0
    experts: Split | None = None
    expert_rank: int = 0

    @staticmethod
    def of(layer: Any) -> Share:
        """Of a linear or an embedding."""
        (axis, split), rank = layer.division, 0
        if layer.tp_size > 1:
            known = layer.mapping.tp_rank if layer.mapping else getattr(layer, "tp_rank", None)
            rank = layer._tp_rank() if known is None else known
        if isinstance(split, Split):
            return Share(axis, split, rank)
        rank, expert_rank = divmod(rank, split[1].ranks)
        return Share(axis, split[0], rank, split[1], expert_rank)


class Factors(NamedTuple):
    """`a` [rank, in] and `b` [out, rank] of a whole layer, with a first axis for any experts."""

    a: torch.Tensor
    b: torch.Tensor


class LoraBranch(Module):
    """The factors of linears that share an input. `b` has each one's rows below the last one's.

    Those linears all hold this one branch and record the same two products, which a build merges.
    Every rank holds the whole factors and uses its own part, as a scheme may move the channels.
    """

    def __init__(self, factors: Sequence[Factors], dtype: torch.dtype) -> None:
        super().__init__()
        self.linear_count, ranks = len(factors), [x.a.shape[-2] for x in factors]
        width = max(_RANK_STEP, sum(ranks) + -sum(ranks) % _RANK_STEP)
        a, pad = torch.cat([x.a for x in factors], -2), torch.nn.functional.pad
        before = (sum(ranks[:index]) for index in range(self.linear_count))
        b = [pad(x.b, (n, width - n - x.b.shape[-1])) for x, n in zip(factors, before, strict=True)]
        self.a = Parameter(pad(a, (0, 0, 0, width - sum(ranks))), dtype=dtype, is_buffer=True)
        self.b = Parameter(torch.cat(b, -2), dtype=dtype, is_buffer=True)

    def factors(self, place: int) -> Factors:
        """Those of one of the linears, without the ranks that add nothing to it."""
        b = self.b.detach().chunk(self.linear_count, -2)[place]
        used = b.flatten(0, -2).any(0)
        return Factors(self.a.detach()[..., used, :].float(), b[..., used].float())

    def forward(
        self, x: Value, share: Share, wide: bool, experts: Any = None, shares: Any = None
    ) -> Any:
        """What is added to this rank's products, side by side. The rest is as in the linear."""
        dtype = self.a.dtype
        a = _Part(self, "a", share).beside(x)
        b = _Part(self, "b", share).beside(x)
        if experts is None:
            return product(product(cast(x, dtype), a, None, dtype), b, None, dtype, wide)
        inner = grouped_linear(x, experts, None, a, None, dtype)
        return grouped_linear(inner, experts, shares, b, None, dtype, wide)

    plain_forward = forward

    def check_savable(self) -> None:
        raise ArgumentError(
            "a checkpoint cannot hold an adapter beside quantized weights; save the model before "
            "apply_lora, or build an engine"
        )

    def extra_repr(self) -> str:
        return f"rank {self.a.shape[-2]}"


@dataclass(frozen=True)
class _Part:
    """Reads a rank's part of one factor. Equal readers become one constant of an engine."""

    branch: LoraBranch
    name: str
    share: Share

    def __call__(self) -> torch.Tensor:
        whole, share = getattr(self.branch, self.name).detach(), self.share
        if share.experts and share.experts.ranks > 1:
            whole = share.experts.take(whole, 0, share.expert_rank)
        divided = "a" if share.axis else "b"  # A has the layer's inputs, and B its outputs
        if share.split.ranks == 1 or self.name != divided:
            return whole
        axis = whole.dim() - 2 + share.axis
        each = [whole] if share.axis else whole.chunk(self.branch.linear_count, axis)
        return torch.cat([share.split.take(x, axis, share.rank) for x in each], axis)

    def beside(self, x: Value) -> Any:
        if not isinstance(x, Tensor):
            return self()
        attrs = {"value": getattr(self.branch, self.name), "read": self}
        return Tensor._of(Node("constant", (), attrs, spec_of(self()), x.network._path), x.network)


class AdaptableLinear(ShardedLinear):
    """A linear that may have a branch, `lora`, of whose linears it is number `_lora_place`."""

    _lora_place = 0

    def _product(self, x: Value, bias: Parameter | None, wide: bool = False) -> Any:
        return self._adapted(super()._product(x, bias, wide), x, wide)

    def _adapted(self, y: Any, x: Value, wide: bool, *routing: Any) -> Any:
        """The product `y` of `x`, plus the branch's. Experts give their numbers and shares too."""
        if (branch := self._modules.get("lora")) is None:
            return y
        added, width = branch(x, Share.of(self), wide, *routing), self.out_features
        if added.shape[-1] != width:
            added = narrow(added, len(y.shape) - 1, self._lora_place * width, width)
        return cast(added, y.dtype) + y  # of two products, the last takes the sum in its epilogue
