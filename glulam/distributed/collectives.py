"""Collectives on torch tensors: MPI carries those on the CPU, and NCCL those on a GPU."""

from __future__ import annotations

import torch

from glulam.distributed import mpi, nccl
from glulam.dtypes import working_dtype


def all_gather(x: torch.Tensor, group: tuple[int, ...]) -> torch.Tensor:
    """Every rank's `x`, stacked on a new first axis."""
    x = x.detach().contiguous()
    if x.is_cuda:
        return nccl.communicator(group, x.device).all_gather(x)
    stacked = x.new_empty((len(group), *x.shape))
    mine, everyone = (t.reshape(-1).view(torch.uint8).numpy() for t in (x, stacked))
    mpi.communicator(group).Allgather(mine, everyone)
    return stacked


def all_reduce(x: torch.Tensor, group: tuple[int, ...]) -> torch.Tensor:
    """The sum of every rank's `x`. On the CPU, 16-bit values are added in float32."""
    x = x.detach().contiguous()
    if x.is_cuda:
        return nccl.communicator(group, x.device).all_reduce(x)
    total = x.to(working_dtype(x.dtype), copy=True)
    mpi.communicator(group).Allreduce(mpi.library().IN_PLACE, total.numpy())
    return total.to(x.dtype)
