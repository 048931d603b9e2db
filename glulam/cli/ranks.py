"""The ranks that a command runs on: those of the user's mpirun, or ones that it starts itself."""

from __future__ import annotations

import codecs
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from glulam.cli import main, output
from glulam.distributed import mpi
from glulam.distributed.job import has_other_ranks
from glulam.distributed.launch import Launch, exiting_on_signals, find_mpirun, local_launch
from glulam.errors import ArgumentError, ParallelError, require

_MOST_STARTED = 64
"""Each rank that is started here imports torch, which takes hundreds of megabytes."""


def count_ranks(asked: int | None) -> int:
    """How many ranks there will be for `--tp`, if they can run here."""
    if has_other_ranks():
        if asked not in (None, started := mpi.mpi_world_size()):
            raise ArgumentError(
                f"--tp is {asked}, but mpirun started {started} ranks; leave out one of them"
            )
        return started
    if asked and asked > 1:
        if asked > _MOST_STARTED:
            raise ArgumentError(
                f"--tp starts at most {_MOST_STARTED} ranks on this host, not {asked}; "
                "start a larger job with your own mpirun"
            )
        require("mpi4py", "--tp")
        find_mpirun()
    return asked or 1


def launch_module(ranks: int, module: str, *arguments: str | Path) -> Launch:
    """`python -m module` on each rank, with this very glulam, even if it is not installed."""
    launch = local_launch(ranks, [sys.executable, "-m", module, *arguments])
    paths = launch.environment.get("PYTHONPATH"), str(Path(__file__).parents[2])
    launch.environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return launch


def failure(status: int, stderr: str) -> ParallelError:
    """What a rank gave as the cause, without the launcher's own remarks."""
    cause = re.search(r"\[glulam\] (rank \d+ .*); ending the job", stderr)
    return ParallelError(cause[1] if cause else f"mpirun ended with status {status}: {stderr}")


def repeat_on_ranks(ranks: int, arguments: Sequence[str], work: str) -> None:
    """Run a command line as a job, and pass its output on as it comes. `work` is shown until then.

    The line travels in a file, since mpirun takes words such as ":" for its own.
    """
    with exiting_on_signals(), tempfile.TemporaryDirectory(prefix="glulam-ranks-") as folder:
        line, log = Path(folder, "arguments.json"), Path(folder, "stderr")
        line.write_text(json.dumps(list(arguments)))
        status = _relay(launch_module(ranks, "glulam.cli.ranks", line), log, work)
        remarks = log.read_text(errors="replace")
    if status:
        raise failure(status, remarks)
    for remark in remarks.splitlines():
        output.note(remark)


def _relay(launch: Launch, log: Path, work: str) -> int:
    with log.open("wb") as stderr:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": stderr}
        mpirun = subprocess.Popen(launch.command, 0, env=launch.environment, **streams)  # type: ignore[call-overload]
    try:
        pieces = codecs.iterdecode(iter(lambda: mpirun.stdout.read(4096), b""), "utf-8", "replace")
        with output.working(work):
            first = next(pieces, "")
        output.print_piece(first)
        for piece in pieces:
            output.print_piece(piece)
        return mpirun.wait()
    finally:
        mpirun.terminate()  # it passes this on to its ranks, which it could not do with a kill
        mpirun.communicate()


if __name__ == "__main__":
    sys.exit(main(json.loads(Path(sys.argv[1]).read_text())))
