"""Collectives on torch tensors: MPI carries those on the CPU, and NCCL those on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from glulam.distributed import mpi, nccl
from glulam.dtypes import dtype_name, working_dtype
from glulam.errors import ArgumentError

_within = ContextVar("within", default="")


def _label(operation: str, x: torch.Tensor) -> str:
    return f"{operation} of {dtype_name(x.dtype)} {list(x.shape)}{_within.get()}"


@contextmanager
def within(whole: str) -> Iterator[None]:
    """Add `whole` to the label that ranks on a CPU compare before each collective of the block."""
    token = _within.set(f" for {whole}")
    try:
        yield
    finally:
        _within.reset(token)


def all_gather(x: torch.Tensor, group: tuple[int, ...]) -> torch.Tensor:
    """Every rank's `x`, stacked on a new first axis."""
    x = x.detach().contiguous()
    if x.is_cuda:
        return nccl.communicator(group, x.device).all_gather(x)
    stacked = x.new_empty((len(group), *x.shape))
    with mpi.collective(group, _label("an all-gather", x)) as peers:
        if x.numel():
            flat = (t.as_strided((t.numel(),), (1,)) for t in (x, stacked))
            peers.Allgather(*(t.view(torch.uint8).numpy() for t in flat))
    return stacked


def all_reduce(x: torch.Tensor, group: tuple[int, ...]) -> torch.Tensor:
    """The sum of every rank's `x`. On the CPU, 16-bit values are added in float32."""
    if x.dtype not in nccl.DTYPES:
        known = ", ".join(map(dtype_name, nccl.DTYPES))
        raise ArgumentError(f"an all-reduce cannot add {dtype_name(x.dtype)}; cast it to {known}")
    x = x.detach().contiguous()
    if x.is_cuda:
        return nccl.communicator(group, x.device).all_reduce(x)
    total = x.to(working_dtype(x.dtype), copy=True)
    with mpi.collective(group, _label("an all-reduce", x)) as peers:
        peers.Allreduce(mpi.library().IN_PLACE, total.numpy())
    return total.to(x.dtype)
