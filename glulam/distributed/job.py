"""What the launcher tells a process of its job, which is known before MPI starts."""

from __future__ import annotations

import os

_RANK = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def _first(names: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def launched() -> bool:
    """Whether mpirun, mpiexec or srun started this process."""
    return _first(_RANK) is not None


def has_other_ranks() -> bool:
    """Whether this process is in a job, unless the launcher says that it is alone there."""
    return launched() and _first(_SIZE) != 1


def launcher_rank() -> int:
    """This process's rank in the job."""
    return _first(_RANK) or 0


def local_rank() -> int:
    """This process's rank on its host."""
    local = _first(_LOCAL_RANK)
    return launcher_rank() if local is None else local


def job_name() -> str:
    """The same on every rank, and different between jobs that share a launcher's services."""
    names = ("PMIX_NAMESPACE", "SLURM_JOB_ID")
    return "-".join(os.environ.get(name, "") for name in names)
