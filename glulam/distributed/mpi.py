"""The MPI job: ranks, and a communicator for each group. MPI starts on first use."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from glulam.errors import ParallelError, require

_LAUNCHER_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMI_RANK", "PMIX_RANK")
_LOCAL_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def launched() -> bool:
    """Whether mpirun, mpiexec or srun started this process."""
    return any(name in os.environ for name in _LAUNCHER_VARIABLES)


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


def local_rank() -> int:
    """This process's rank on its host."""
    for name in _LOCAL_RANK_VARIABLES:
        if launched() and name in os.environ:
            return int(os.environ[name])
    return mpi_rank()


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
