"""The `glulam` command. Each subcommand is one function, in a file of its name."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Container, Sequence
from typing import Annotated, Any

import typer

from glulam import logger
from glulam._version import __version__
from glulam.cli.text import inert
from glulam.distributed import failures, job
from glulam.errors import GlulamError, installed

__all__ = ["main"]

COMMANDS = {
    "generate": "Generate text from a model or an engine folder.",
    "run": "Load, quantize, shard, build, run and check one layer of a model, or run an engine.",
    "build": "Build an engine folder from one layer of a checkpoint, or from all of it.",
    "check": "Quantize a model, and print its errors and its perplexity.",
    "bench": "Time a gated MLP, experts or decoding, on our backends and on their peers.",
    "inspect": "Check an engine folder's files, and show its shapes and steps.",
    "doctor": "Show what this machine has, and what to install.",
}


def application(wanted: Container[str] = COMMANDS) -> typer.Typer:
    """Only the `wanted` commands are imported, since each of them needs torch."""
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    for name, summary in COMMANDS.items():
        module: Any = name in wanted and importlib.import_module(f"glulam.cli.{name}")
        app.command(name, short_help=summary)(getattr(module, name) if module else lambda: None)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"glulam {__version__}")
        raise typer.Exit


def _options(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log each choice.")] = False,
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Build, run and check models and layers on TensorRT, on Triton and in plain PyTorch."""
    if verbose:
        logger.set_level("info")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its status: 1 for a failure, and 2 for a wrong command line."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if job.has_other_ranks() and installed("mpi4py"):
            # All ranks go on from here together, so they meet a mistake together.
            importlib.import_module("glulam.distributed.mpi").library()
        app, line = application(arguments), list(arguments) or ["--help"]
        return app(line, "glulam", standalone_mode=False, obj=tuple(line)) or 0
    except (GlulamError, OSError) as error:
        return _fail(str(error), 1)
    except Exception as error:
        explain = getattr(error, "format_message", None)  # typer does not export click's errors
        if explain is None:
            raise
        command = getattr(getattr(error, "ctx", None), "command_path", "glulam")
        return _fail(f"{explain().rstrip('.')}; see `{command} --help`", 2)


def _fail(message: str, status: int) -> int:
    line = inert(" ".join(filter(None, map(str.strip, message.splitlines()))))
    if job.has_other_ranks():
        if job.launcher_rank():
            time.sleep(5)  # if all ranks made this mistake, rank 0 reports it and ends them
        failures.end_job(f"failed: {line}", status)
    print(f"error: {line}", file=sys.stderr)
    return status
