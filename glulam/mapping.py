"""Which part of a model a rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, asdict, dataclass, fields
from typing import Any, Self

from glulam.errors import ArgumentError, unknown, whole_number

__all__ = ["Mapping"]

MOST_RANKS = 2**24
_MOST_LAYERS = 2**20

_UNDIVIDED: dict[str, tuple[Any, ...]] = {
    "cp_size": (1,),
    "cp_config": (None, {}),
    "attn_cp_size": (-1, 1),
    "moe_cluster_size": (-1, 1),
    "pp_partition": (None,),
    "enable_attention_dp": (False,),
    "enable_lm_head_tp_in_adp": (False,),
    "auto_parallel": (False,),
}
"""TensorRT-LLM's other ways to divide a model, with the values that leave each unused."""


@dataclass(frozen=True, init=False)
class Mapping:
    """One rank's place in a job. Tensor-parallel groups are consecutive ranks.

    With `world_size=4, tp_size=2, pp_size=2` the TP groups are [0, 1] and [2, 3], and the
    pipelines [0, 2] and [1, 3]. A world larger than `tp_size * pp_size` holds replicas.
    For experts `tp_size` is `moe_tp_size * moe_ep_size`, of which one at -1 takes what is left.
    """

    world_size: int = 1
    rank: int = 0
    gpus_per_node: int = 8
    tp_size: int = 1
    pp_size: int = 1
    _: KW_ONLY
    moe_ep_size: int = 1

    cp_size, cp_rank = 1, 0

    def __init__(
        self,
        world_size: int = 1,
        rank: int = 0,
        gpus_per_node: int = 8,
        tp_size: int = 1,
        pp_size: int = 1,
        *,
        moe_tp_size: int = -1,
        moe_ep_size: int = -1,
        **others: Any,
    ) -> None:
        if moe_ep_size == -1:
            moe_ep_size = max(1, tp_size // moe_tp_size) if moe_tp_size > 0 else 1
        values = world_size, rank, gpus_per_node, tp_size, pp_size, moe_ep_size
        for field, value in zip(fields(self), values, strict=True):
            least = int(field.name != "rank")
            value = whole_number(f"Mapping's {field.name}", value, MOST_RANKS, least)
            object.__setattr__(self, field.name, value)
        if self.tp_size % self.moe_ep_size or moe_tp_size not in (-1, self.moe_tp_size):
            raise ArgumentError(f"moe_tp_size times moe_ep_size must be tp_size={self.tp_size}")
        known = _UNDIVIDED | {"attn_tp_size": (-1, self.tp_size)}
        for name, value in others.items():
            if name not in known:
                raise unknown("option of Mapping", name, [*vars(self), "moe_tp_size", *known])
            if value not in known[name]:
                raise ArgumentError(f"glulam has no {name}={value!r}; divide by tp_size instead")
        if self.world_size % (self.tp_size * self.pp_size):
            raise ArgumentError(
                f"world_size={self.world_size} must be a multiple of "
                f"tp_size={self.tp_size} times pp_size={self.pp_size}"
            )
        if self.rank >= self.world_size:
            raise ArgumentError(f"rank={self.rank} must be below world_size={self.world_size}")

    @classmethod
    def from_dict(cls, mapping: dict[str, Any]) -> Self:
        return cls(**mapping)

    def to_dict(self) -> dict[str, int]:
        return asdict(self) | {"moe_tp_size": self.moe_tp_size, "cp_size": self.cp_size}

    @property
    def moe_tp_size(self) -> int:
        return self.tp_size // self.moe_ep_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size % self.pp_size

    @property
    def tp_groups(self) -> list[list[int]]:
        starts = range(0, self.world_size, self.tp_size)
        return [list(range(start, start + self.tp_size)) for start in starts]

    @property
    def pp_groups(self) -> list[list[int]]:
        replica = self.tp_size * self.pp_size
        return [
            list(range(start + offset, start + replica, self.tp_size))
            for start in range(0, self.world_size, replica)
            for offset in range(self.tp_size)
        ]

    @property
    def tp_group(self) -> list[int]:
        first = self.rank - self.tp_rank
        return list(range(first, first + self.tp_size))

    @property
    def pp_group(self) -> list[int]:
        return next(group for group in self.pp_groups if self.rank in group)

    @property
    def moe_tp_rank(self) -> int:
        return self.tp_rank // self.moe_ep_size

    @property
    def moe_ep_rank(self) -> int:
        return self.tp_rank % self.moe_ep_size

    @property
    def moe_tp_groups(self) -> list[list[int]]:
        """The ranks that hold the same experts, and divide their channels."""
        size = self.moe_ep_size
        return [group[first::size] for group in self.tp_groups for first in range(size)]

    @property
    def moe_ep_groups(self) -> list[list[int]]:
        """The ranks that hold the same channels, and divide the experts."""
        starts = range(0, self.world_size, self.moe_ep_size)
        return [list(range(start, start + self.moe_ep_size)) for start in starts]

    @property
    def moe_tp_group(self) -> list[int]:
        return self.tp_group[self.moe_ep_rank :: self.moe_ep_size]

    @property
    def moe_ep_group(self) -> list[int]:
        return self.moe_ep_groups[self.rank // self.moe_ep_size]

    def ep_experts(self, num_experts: int) -> list[int]:
        """This rank's experts. Where they do not divide evenly, the last ranks have fewer."""
        count = -(-whole_number("num_experts", num_experts, MOST_RANKS) // self.moe_ep_size)
        return list(range(num_experts)[self.moe_ep_rank * count :][:count])

    @property
    def cp_group(self) -> list[int]:
        return [self.rank]

    @property
    def node_rank(self) -> int:
        return self.rank // self.gpus_per_node

    @property
    def local_rank(self) -> int:
        return self.rank % self.gpus_per_node

    def has_tp(self) -> bool:
        return self.tp_size > 1

    def has_moe_tp(self) -> bool:
        return self.moe_tp_size > 1

    def has_moe_ep(self) -> bool:
        return self.moe_ep_size > 1

    def has_cp(self) -> bool:
        return False

    def has_pp(self) -> bool:
        return self.pp_size > 1

    def is_first_pp_rank(self) -> bool:
        return self.pp_rank == 0

    def is_last_pp_rank(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def prev_pp_rank(self) -> int:
        return self.pp_group[self.pp_rank - 1]

    def next_pp_rank(self) -> int:
        return self.pp_group[(self.pp_rank + 1) % self.pp_size]

    def pp_layers(self, num_layers: int) -> Sequence[int]:
        """The layers of this rank's pipeline stage. Earlier stages take the remainder."""
        layers = whole_number("num_layers", num_layers, _MOST_LAYERS, 0)
        share, extra = divmod(layers, self.pp_size)
        first = self.pp_rank * share + min(self.pp_rank, extra)
        return list(range(first, first + share + (self.pp_rank < extra)))
