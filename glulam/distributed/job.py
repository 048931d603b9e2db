"""What the launcher tells a process of its job, which is known before MPI starts.

Launchers nest, as in `srun torchrun ...`, and a process inherits the outer one's variables.
"""

from __future__ import annotations

import os

_RANK = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
_SIZE = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_LOCAL_RANK = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_WITHOUT_MPI = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
"""torchrun's and srun's. SLURM_NTASKS will not do, as a batch script's one process has it too."""

TORCHRUN = "TORCHELASTIC_RUN_ID"


def _first(*names: str) -> int | None:
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def has_mpi_variables() -> bool:
    """Whether an MPI launcher started this process, or one of its ancestors."""
    return _first(*_RANK) is not None


def launched() -> bool:
    """Whether this process is a rank of an MPI job. Several workers of torchrun cannot be one."""
    shared = TORCHRUN in os.environ and _first("LOCAL_WORLD_SIZE") != 1
    return has_mpi_variables() and not shared


def by_slurm_pmix() -> bool:
    """Whether the launcher is `srun --mpi=pmix` itself, and not an mpirun inside it."""
    return os.environ.get("PMIX_NAMESPACE", "").startswith("slurm.")


def has_other_ranks() -> bool:
    """Whether this process is in an MPI job, unless the launcher says that it is alone there."""
    size = _first("SLURM_STEP_NUM_TASKS") if by_slurm_pmix() else _first(*_SIZE)
    return launched() and size != 1


def launcher_rank() -> int:
    """This process's rank in its MPI job; 0 outside one."""
    return (_first(*_RANK) or 0) if launched() else 0


def place_without_mpi() -> tuple[int, int]:
    """The rank and the job's size as torchrun or a plain srun gives them; else 0 and 1."""
    for names in () if launched() else _WITHOUT_MPI:
        rank, size = map(_first, names)
        if rank is not None and size is not None and rank < size:
            return rank, size
    return 0, 1


def local_rank() -> int:
    """This process's rank on its host. Slurm's counts only if Slurm's task is this very rank."""
    rank = launcher_rank()
    local = _first(*_LOCAL_RANK, *["SLURM_LOCALID"] * (_first("SLURM_PROCID") == rank))
    return rank if local is None else local


def job_name() -> str:
    """The same on every rank, and different between jobs that share a launcher's services."""
    names = ("PMIX_NAMESPACE", "SLURM_JOB_ID")
    return "-".join(os.environ.get(name, "") for name in names)
