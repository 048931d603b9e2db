"""The MPI job: ranks, and a communicator for each group. MPI starts on first use."""

from __future__ import annotations

import functools
from typing import Any

import torch

from glulam.distributed.job import launched, local_rank
from glulam.errors import ParallelError, require


@functools.cache
def library() -> Any:
    """`mpi4py.MPI`, started."""
    return require("mpi4py.MPI", "tensor parallelism")


def mpi_rank() -> int:
    """This process's rank in the job; 0 outside mpirun."""
    return int(library().COMM_WORLD.rank) if launched() else 0


def mpi_world_size() -> int:
    """The number of ranks in the job; 1 outside mpirun."""
    return int(library().COMM_WORLD.size) if launched() else 1


def rank_device() -> torch.device:
    """This rank's GPU. Ranks share GPUs when the host has fewer GPUs than ranks."""
    if not launched():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", local_rank() % torch.cuda.device_count())


@functools.cache
def communicator(group: tuple[int, ...]) -> Any:
    """The MPI communicator of `group`. Only the group's own ranks take part in making it."""
    rank, size = mpi_rank(), mpi_world_size()
    if max(group) >= size:
        raise ParallelError(
            f"the group {list(group)} needs {max(group) + 1} ranks, but this job has {size}; "
            f"start it with `mpirun -n {max(group) + 1}`"
        )
    if rank not in group:
        raise ParallelError(f"rank {rank} is not in the group {list(group)}; use its own group")
    world = library().COMM_WORLD
    return world.Create_group(world.group.Incl(list(group)))


def exchange(group: tuple[int, ...], what: str, value: Any) -> list[Any]:
    """Every rank's `value`, which is pickled."""
    return list(communicator(group).allgather(value))
