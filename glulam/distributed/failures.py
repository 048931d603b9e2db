"""Ending the whole job when one rank fails.

Left alone, a rank that raises or exits waits in MPI_Finalize for the others, which wait for it in
a collective. So under a launcher, a failure aborts the job, and any other exit is announced.
"""

from __future__ import annotations

import atexit
import os
import signal
import stat
import sys
import time
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from glulam.distributed.job import by_slurm_pmix, job_name, launcher_rank

_PID = os.getpid()


def _running_mpi() -> Any:
    """`mpi4py.MPI` if it is running in this process. A forked child has only a copy of it."""
    mpi = sys.modules.get("mpi4py.MPI")
    with suppress(AttributeError):  # not imported, or half imported
        if mpi and os.getpid() == _PID and mpi.Is_initialized() and not mpi.Is_finalized():
            return mpi
    return None


def _report(cause: str) -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    with suppress(OSError, ValueError):
        sys.stderr.write(f"[glulam] rank {launcher_rank()} {cause}; ending the job\n")
        sys.stderr.flush()


def end_job(cause: str, status: int = 1) -> NoReturn:
    """Say what happened to this rank, and end every rank."""
    _report(cause)
    if mpi := _running_mpi():
        time.sleep(0.5)  # a launcher drops the output that it has not yet forwarded
        mpi.COMM_WORLD.Abort(status)
    os._exit(status)


def _fail(cause: str, status: int = 1) -> None:
    mpi = _running_mpi()
    if mpi and mpi.COMM_WORLD.size > 1:
        end_job(cause, status)
    elif os.getpid() == _PID:
        _report(cause)
        if _has_pmi_socket():  # until MPI starts, MPICH's launcher heeds a signal but no status
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)


def _has_pmi_socket() -> bool:
    """A process that a rank starts inherits the variable, but not the socket."""
    with suppress(KeyError, OSError, ValueError):
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    return False


class _Exit(SystemExit):
    """Python has no hook for an exit's status, but it reads `code` once the stack is empty."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and value not in (None, 0) and sys._getframe().f_back is None:
            status = value % 256 if isinstance(value, int) else 1
            _fail(f"called sys.exit({value!r})", status or 1)
        return value


def _notice(rank: int) -> str:
    return f"glulam-{job_name()}-exit-{rank}"


def _announce_exit() -> None:
    """MPI's name service carries this, since a message could land in the user's own receive.

    Slurm's PMIx has none, and Open MPI would print an error at each use.
    """
    if (mpi := _running_mpi()) and mpi.COMM_WORLD.size > 1 and not by_slurm_pmix():
        with suppress(mpi.Exception, NotImplementedError):
            mpi.Publish_name(_notice(mpi.COMM_WORLD.rank), "exited")


def has_exited(rank: int) -> bool:
    """Whether another rank has reached the end of its program. Safe on any thread."""
    if (
        (mpi := _running_mpi())
        and mpi.Query_thread() == mpi.THREAD_MULTIPLE
        and not by_slurm_pmix()
    ):
        with suppress(mpi.Exception, NotImplementedError):
            return bool(mpi.Lookup_name(_notice(rank)))
    return False


def install() -> None:
    """Make this rank's failures end the job. Both hooks first call what they replace.

    This cannot wait until MPI starts, since `sys.exit(main())` looks `exit` up before that.
    """
    previous, previous_exit = sys.excepthook, sys.exit

    def exit(status: Any = None, /) -> NoReturn:
        try:
            previous_exit(status)
        except SystemExit as raised:
            raise _Exit(*raised.args) from None

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        try:
            previous(kind, error, traceback)
        finally:
            _fail(f"raised {kind.__name__}: {error}")

    sys.excepthook, sys.exit = excepthook, exit
    atexit.register(_announce_exit)
