"""Sums and joins across the ranks of a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.functional.tensor import Tensor, Value, apply, axis_of


def allreduce(
    tensor: Value, group: Sequence[int], workspace: Any = None, instance_id: int = 0
) -> Any:
    """The sum of `tensor` over the ranks of `group`. NCCL needs no workspace or instance id."""
    check_workspace(workspace)
    group = as_group(group)
    return tensor if len(group) == 1 else apply("allreduce", tensor, group=group)


def allgather(tensor: Value, group: Sequence[int], gather_dim: int = 0) -> Any:
    """Every rank's `tensor`, joined along `gather_dim` in the order of `group`."""
    group, axis = as_group(group), axis_of(tensor, gather_dim)
    return tensor if len(group) == 1 else apply("allgather", tensor, group=group, axis=axis)


def check_workspace(workspace: Any) -> None:
    """Later TensorRT-LLM passes LoRA and fusion parameters in this place, and those matter."""
    if not isinstance(workspace, Tensor | torch.Tensor | int | None):
        raise ArgumentError(
            f"a {type(workspace).__name__} stands where the all-reduce's workspace goes, and "
            "would be ignored; glulam has no LoRA and no fused all-reduce, so pass None"
        )


def as_group(ranks: Sequence[int]) -> tuple[int, ...]:
    """A checked group of ranks."""
    group = tuple(int(rank) for rank in ranks)
    if not group or min(group) < 0 or len(set(group)) < len(group):
        raise ArgumentError(f"a group is a list of distinct ranks, not {ranks!r}")
    return group
