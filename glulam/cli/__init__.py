"""The `glulam` command. Each subcommand is one function, in a file of its name."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from glulam import logger
from glulam._version import __version__
from glulam.cli.bench import bench
from glulam.cli.build import build
from glulam.cli.check import check
from glulam.cli.doctor import doctor
from glulam.cli.inspect import inspect
from glulam.cli.run import run
from glulam.distributed import failures, job, mpi
from glulam.errors import GlulamError

__all__ = ["main"]

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (run, build, check, bench, inspect, doctor):
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"glulam {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log each choice.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Build, run and check MLP layers on TensorRT, on Triton and in plain PyTorch."""
    if verbose:
        logger.set_level("info")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its status: 1 for a failure, and 2 for a wrong command line."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if job.launched():
            mpi.library()  # all ranks go on from here together, so they meet a mistake together
        return app(list(arguments) or ["--help"], "glulam", standalone_mode=False) or 0
    except (GlulamError, OSError) as error:
        return _fail(str(error), 1)
    except Exception as error:
        explain = getattr(error, "format_message", None)  # typer does not export click's errors
        if explain is None:
            raise
        command = getattr(getattr(error, "ctx", None), "command_path", "glulam")
        return _fail(f"{explain().rstrip('.')}; see `{command} --help`", 2)


def _fail(message: str, status: int) -> int:
    line = " ".join(message.split())
    if job.launched():
        if job.launcher_rank():
            time.sleep(5)  # if all ranks made this mistake, rank 0 reports it and ends them
        failures.end_job(f"failed: {line}", status)
    print(f"error: {line}", file=sys.stderr)
    return status
