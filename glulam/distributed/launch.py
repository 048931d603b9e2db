"""Starting ranks on this host, under Open MPI 4 or 5, or MPICH."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from glulam.distributed import job
from glulam.errors import DependencyError, whole_number

_MOST_RANKS = 4096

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
    ranks = whole_number("the number of ranks on one host", ranks, _MOST_RANKS)
    # os.environ lacks what MPI's start added to the real environment, which would mislead mpirun.
    inherited = {name: value for name, value in os.environ.items() if name != job.TORCHRUN}
    if job.has_mpi_variables():
        stale = [name for name in inherited if name.startswith(_JOB_PREFIXES)]
        inherited = {k: v for k, v in inherited.items() if k not in stale or k in _INSTALL_PATHS}
    threads = {"OMP_NUM_THREADS": str(max(1, _cores() // ranks))}
    line = [find_mpirun(), "-n", str(ranks), *(os.fspath(word) for word in command)]
    return Launch(line, _SETTINGS | threads | inherited)


def run_job(launch: Launch, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    """`subprocess.run`, but no rank outlives a timeout, Ctrl-C, SIGTERM or SIGHUP."""
    pipe = subprocess.PIPE
    with (
        exiting_on_signals(),
        subprocess.Popen(
            launch.command,
            env=launch.environment,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            errors="replace",
        ) as mpirun,
    ):
        try:
            printed = mpirun.communicate(timeout=timeout)
        except BaseException:
            mpirun.terminate()  # it passes this on to its ranks, which it could not do with a kill
            mpirun.communicate()
            raise
    return subprocess.CompletedProcess(launch.command, mpirun.returncode, *printed)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Where SIGTERM or SIGHUP would kill the process, the first unwinds it, to tidy up."""
    settable = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if settable else ()
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]

    def leave(number: int, _: object) -> None:
        for each in fatal:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    for number in fatal:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
