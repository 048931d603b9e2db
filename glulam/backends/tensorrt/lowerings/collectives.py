"""Collectives, which TensorRT runs over NCCL."""

from __future__ import annotations

from typing import TYPE_CHECKING

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.errors import ArgumentError
from glulam.graph.node import Node

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


def _collective(
    t: Translator, x: ITensor, kind: str, reduce: str, group: tuple[int, ...]
) -> ITensor:
    api.need_layer(t.network, "add_dist_collective", "collectives (they need TensorRT 11)")
    t.groups.add(group)
    if len(t.groups) > 1:
        raise ArgumentError(
            f"a TensorRT engine has one communicator, so it cannot serve the groups "
            f"{sorted(t.groups)}; build one engine for each"
        )
    trt = t.add.trt
    operations = getattr(trt.CollectiveOperation, kind), getattr(trt.ReduceOperation, reduce)
    return t.add.output("add_dist_collective", x, *operations, -1, [], num_ranks=len(group))


@lowering("allreduce")
def _allreduce(t: Translator, node: Node, x: Node, *, group: tuple[int, ...]) -> ITensor:
    return _collective(t, t.tensor(x), "ALL_REDUCE", "SUM", group)


@lowering("allgather")
def _allgather(t: Translator, node: Node, x: Node, *, group: tuple[int, ...], axis: int) -> ITensor:
    """TensorRT gathers along the first axis, so the wanted one is moved there and back."""
    axes = list(range(len(x.shape)))
    axes[0], axes[axis] = axis, 0
    gathered = _collective(t, t.add.permute(t.tensor(x), axes), "ALL_GATHER", "NONE", group)
    return t.add.permute(gathered, axes)
