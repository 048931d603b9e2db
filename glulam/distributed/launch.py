"""Starting ranks on this host, under Open MPI 4 or 5, or MPICH."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

from glulam.distributed.job import launched
from glulam.errors import ArgumentError, DependencyError

# Each launcher ignores the others' variables, whereas it would refuse their flags.
_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
_JOB_PREFIXES = ("OMPI_", "OPAL_", "ORTE_", "PRTE_", "PMI_", "PMIX_", "HYDI_", "MPI_LOCAL")
_INSTALL_PATHS = ("OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX")


class Launch(NamedTuple):
    """For `subprocess.run(launch.command, env=launch.environment)`. Both parts are needed."""

    command: list[str]
    environment: dict[str, str]


def find_mpirun() -> str:
    """The launcher. An MPI wheel's comes first, since mpi4py prefers that wheel's library."""
    for folder in (sysconfig.get_path("scripts"), None):
        for name in ("mpirun", "mpiexec"):
            if found := shutil.which(name, path=folder):
                return found
    raise DependencyError(
        "several ranks need mpirun, which is not on the PATH; install your system's Open MPI "
        "or MPICH, or run `pip install mpich`"
    )


def local_launch(ranks: int, command: Sequence[str | os.PathLike[str]]) -> Launch:
    """How to run `command` as a new job of `ranks` processes on this host.

    Ranks may outnumber cores and run as root. None is bound to a core, and each gets its share of
    threads. Settings that the caller's environment already has are kept.
    """
    if type(ranks) is not int or ranks < 1:
        raise ArgumentError(f"a job needs a positive number of ranks, not {ranks!r}")
    # os.environ lacks what MPI's start added to the real environment, which would mislead mpirun.
    inherited = dict(os.environ)
    if launched():
        stale = [name for name in inherited if name.startswith(_JOB_PREFIXES)]
        inherited = {k: v for k, v in inherited.items() if k not in stale or k in _INSTALL_PATHS}
    threads = {"OMP_NUM_THREADS": str(max(1, _cores() // ranks))}
    line = [find_mpirun(), "-n", str(ranks), *(os.fspath(word) for word in command)]
    return Launch(line, _SETTINGS | threads | inherited)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
