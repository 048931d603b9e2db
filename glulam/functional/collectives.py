"""Sums and joins across the ranks of a group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import auto
from typing import Any

import torch

from glulam.distributed import mpi
from glulam.errors import ArgumentError
from glulam.functional.elementwise import add, cast
from glulam.functional.enums import AllReduceStrategy, Choice
from glulam.functional.lengths import assertion, shape
from glulam.functional.norms import rms_norm
from glulam.functional.shapes import narrow
from glulam.functional.tensor import Tensor, Value, apply, axis_of


class AllReduceFusionOp(Choice):
    NONE = auto()
    RESIDUAL_RMS_NORM = auto()
    LAST_PROCESS_FOR_UB = auto()
    RESIDUAL_RMS_PREPOST_NORM = auto()
    RESIDUAL_RMS_NORM_QUANT_FP8 = auto()
    RESIDUAL_RMS_NORM_QUANT_NVFP4 = auto()


@dataclass
class AllReduceParams:
    """What follows an all-reduce. `strategy` and `config` choose among ways to one sum.

    The rest are the operands of `fusion_op`. Model files pass them with NONE too, which has none.
    """

    strategy: AllReduceStrategy = AllReduceStrategy.AUTO
    config: int = 0
    fusion_op: AllReduceFusionOp = AllReduceFusionOp.NONE
    bias: Value | None = None
    residual: Value | None = None
    norm_weight: Value | None = None
    scale: Value | None = None
    norm_pre_residual_weight: Value | None = None
    eps: float = 1e-6


def is_fused(params: AllReduceParams | None) -> bool:
    if not isinstance(params, AllReduceParams | None):
        raise ArgumentError(f"all_reduce_params must be an AllReduceParams, not {params!r}")
    return params is not None and params.fusion_op != AllReduceFusionOp.NONE


def after_sum(total: Value, params: AllReduceParams | None) -> Any:
    """`total`, or with RESIDUAL_RMS_NORM the pair (rms_norm(y), y) of total + bias + residual."""
    if params is None or not is_fused(params):
        return total
    if params.fusion_op != AllReduceFusionOp.RESIDUAL_RMS_NORM:
        raise ArgumentError(f"fusion_op={params.fusion_op} is not there; use RESIDUAL_RMS_NORM")
    extra = params.scale is not None or params.norm_pre_residual_weight is not None
    if params.residual is None or extra:
        raise ArgumentError(
            "RESIDUAL_RMS_NORM needs a residual, and takes no scale or norm_pre_residual_weight"
        )
    y = total if params.bias is None else add(total, params.bias)
    y = cast(add(y, params.residual), total.dtype)
    return rms_norm(y, y.shape[-1], weight=params.norm_weight, eps=params.eps), y


def allreduce(
    tensor: Value,
    group: Sequence[int],
    workspace: Any = None,
    instance_id: int = 0,
    strategy: AllReduceStrategy | None = None,
    *,
    all_reduce_params: AllReduceParams | None = None,
) -> Any:
    """The sum of `tensor` over the ranks of `group`. `all_reduce_params` may also come third.

    NCCL needs no workspace, instance id or strategy.
    """
    if isinstance(workspace, AllReduceParams) and all_reduce_params is None:
        workspace, all_reduce_params = None, workspace
    check_workspace(workspace)
    group = as_group(group)
    total = tensor if len(group) == 1 else apply("allreduce", tensor, group=group)
    return after_sum(total, all_reduce_params)


def allgather(tensor: Value, group: Sequence[int], gather_dim: int = 0) -> Any:
    """Every rank's `tensor`, joined along `gather_dim` in the order of `group`."""
    group, axis = as_group(group), axis_of(tensor, gather_dim)
    return tensor if len(group) == 1 else apply("allgather", tensor, group=group, axis=axis)


def reduce_scatter(tensor: Value, group: Sequence[int], *, rank: int | None = None) -> Any:
    """One rank's equal share of the first axis of the sum over `group`.

    The share is chosen as this is recorded: it is this process's, unless `rank` names another.
    """
    group = as_group(group)
    if len(group) == 1:
        return tensor
    if rank is None and max(group) < mpi.mpi_world_size():
        rank = mpi.mpi_rank()
    if rank not in group:
        raise ArgumentError(
            f"reduce_scatter must know which of the ranks {list(group)} it is for; "
            "run as one of them under mpirun, or pass rank="
        )
    assertion(shape(tensor, 0) % len(group) == 0, f"reduce_scatter needs {len(group)} equal shares")
    share = tensor.shape[0] // len(group)
    return narrow(allreduce(tensor, group), 0, group.index(rank) * share, share)


def check_workspace(workspace: Any) -> None:
    """Later TensorRT-LLM passes LoRA parameters in the workspace's place, and those matter."""
    if not isinstance(workspace, Tensor | torch.Tensor | int | None):
        raise ArgumentError(
            f"a {type(workspace).__name__} stands where the all-reduce's workspace goes, and "
            "would be ignored; pass None, and add a LoRA adapter with glulam.apply_lora"
        )


def as_group(ranks: Sequence[int]) -> tuple[int, ...]:
    """A checked group of ranks."""
    group = tuple(int(rank) for rank in ranks)
    if not group or min(group) < 0 or len(set(group)) < len(group):
        raise ArgumentError(f"a group is a list of distinct ranks, not {ranks!r}")
    return group
