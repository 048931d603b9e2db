"""The MPI job: ranks, and a communicator for each group. MPI starts on first use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from glulam.distributed.job import (
    has_other_ranks,
    launched,
    launcher_rank,
    local_rank,
    place_without_mpi,
)
from glulam.distributed.watchdog import deadline, waiting
from glulam.errors import DependencyError, GlulamError, ParallelError, require

T = TypeVar("T")

_LABEL_BYTES = 128


def _wait_for_every_rank_to_start_mpi() -> Any:
    """On a timeout, this function's name in the traceback is the message."""
    with deadline():
        return require("mpi4py.MPI", "tensor parallelism")


@functools.cache
def library() -> Any:
    """`mpi4py.MPI`, started."""
    try:
        mpi = sys.modules.get("mpi4py.MPI") or _wait_for_every_rank_to_start_mpi()
    except RuntimeError as error:
        raise DependencyError(
            f"mpi4py finds no MPI library ({error}); install Open MPI, or run `pip install mpich`"
        ) from error
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise ParallelError("MPI is not running; use glulam between MPI.Init and MPI.Finalize")
    if mpi.COMM_WORLD.rank != launcher_rank():
        raise ParallelError(
            f"the launcher calls this rank {launcher_rank()}, but {mpi.get_vendor()[0]} calls it "
            f"{mpi.COMM_WORLD.rank}; use the mpirun of the MPI that mpi4py loads"
        )
    return mpi


def mpi_rank() -> int:
    """This process's rank in the job of mpirun, srun or torchrun; 0 outside one."""
    return int(library().COMM_WORLD.rank) if has_other_ranks() else place_without_mpi()[0]


def mpi_world_size() -> int:
    """The number of ranks in the job of mpirun, srun or torchrun; 1 outside one."""
    return int(library().COMM_WORLD.size) if has_other_ranks() else place_without_mpi()[1]


def rank_device() -> torch.device:
    """This rank's GPU. Ranks share GPUs when the host has fewer GPUs than ranks."""
    if not launched():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", local_rank() % torch.cuda.device_count())


@functools.cache
def _communicator(group: tuple[int, ...]) -> Any:
    """Only the group's own ranks take part in making it."""
    rank, size = mpi_rank(), mpi_world_size()
    if size > 1 and not launched():
        raise ParallelError(
            f"this process is rank {rank} of {size}, but was started without MPI, as by torchrun "
            f"or a plain srun, so it cannot reach the others; start the job with "
            f"`mpirun -n {size}` or `srun --mpi=pmix`"
        )
    if max(group) >= size:
        raise ParallelError(
            f"the group {list(group)} needs {max(group) + 1} ranks, but this job has {size}; "
            f"start it with `mpirun -n {max(group) + 1}`"
        )
    if rank not in group:
        raise ParallelError(f"rank {rank} is not in the group {list(group)}; use its own group")
    world = library().COMM_WORLD
    return world.Create_group(world.group.Incl(list(group)))


@contextmanager
def collective(group: tuple[int, ...], what: str) -> Iterator[Any]:
    """The group's communicator, under the watchdog, once all its ranks have come for `what`.

    MPI itself would pair calls that do not match, and then hang or mix their bytes.
    """
    label = what.encode()[:_LABEL_BYTES].ljust(_LABEL_BYTES)
    labels = bytearray(_LABEL_BYTES * len(group))
    with waiting(what, group):
        peers = _communicator(group)
        peers.Allgather(label, labels)
        for index, rank in enumerate(group):
            theirs = labels[index * _LABEL_BYTES : (index + 1) * _LABEL_BYTES]
            if theirs != label:
                raise ParallelError(
                    f"rank {mpi_rank()} is in {what}, but rank {rank} is in "
                    f"{theirs.decode().rstrip()}; every rank must make the same calls, in the "
                    "same order and on the same shapes"
                )
        yield peers


def exchange(group: tuple[int, ...], what: str, value: Any) -> list[Any]:
    """Every rank's `value`, which is pickled."""
    with collective(group, what) as peers:
        return list(peers.allgather(value))


def together(group: tuple[int, ...], what: str, step: Callable[[], T]) -> list[T]:
    """Every rank's result of `step`. If it raises one of our errors on any rank, all raise that."""
    result, fault = None, None
    try:
        result = step()
    except GlulamError as error:
        fault = type(error), f"rank {mpi_rank()}: {error}"
    results = exchange(group, what, (result, fault))
    for _, fault in results:
        if fault:
            raise fault[0](fault[1])
    return [result for result, _ in results]
