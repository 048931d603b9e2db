"""Running one function of a test on real MPI ranks, from a process that is not under mpirun."""

from __future__ import annotations

import importlib.util
import inspect
import itertools
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from glulam.distributed import mpi
from glulam.distributed.launch import local_launch
from glulam.errors import ArgumentError, ParallelError

T = TypeVar("T")

_SERVE = "import sys; from glulam.testing.ranks import _serve; _serve(*sys.argv[1:])"


def run_on_ranks(
    function: Callable[..., T], world_size: int, *args: Any, timeout: float = 240
) -> list[T]:
    """Call `function(*args)` on each rank of a new job, and return the results in rank order.

    `function` must be at the top level of its file, which every rank imports; it learns its rank
    from `glulam.mpi_rank()`. Arguments and results are pickled. If a rank fails, or the job takes
    more than `timeout` seconds, a `ParallelError` gives the traceback and the job's output.
    """
    name = getattr(function, "__qualname__", "")
    if not inspect.isfunction(function) or not name.isidentifier():
        raise ArgumentError(
            f"run_on_ranks needs a function at the top level of a file, not {function!r}; "
            "pass what it needs as arguments"
        )
    source = Path(inspect.getfile(inspect.unwrap(function))).resolve()
    with tempfile.TemporaryDirectory(prefix="glulam-ranks-") as temporary:
        folder = Path(temporary)
        (folder / "function").write_text(json.dumps([function.__module__, str(source), name]))
        torch.save(args, folder / "arguments")
        ending, output = _run_job(world_size, folder, timeout)
        results = [folder / f"result{rank}" for rank in range(world_size)]
        if ending or not all(result.exists() for result in results):
            failures = sorted(folder.glob("failure*"), key=lambda path: path.stat().st_mtime_ns)
            cause = failures[0].read_text() if failures else f"the job {ending or 'left early'}\n"
            raise ParallelError(f"{name} on {world_size} ranks: {cause}\nIts output:\n{output}")
        print(output, end="")
        return [torch.load(result, weights_only=False) for result in results]


def _run_job(world_size: int, folder: Path, timeout: float) -> tuple[str, str]:
    """What went wrong, if anything did, and all that the job printed."""
    command, environment = local_launch(world_size, [sys.executable, "-c", _SERVE, folder])
    paths = [*sys.path, str(Path(__file__).parents[2])]
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in paths)
    with (folder / "output").open("wb") as output:
        job = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        ending = f"ended with status {job.returncode}" if job.wait(timeout) else ""
    except subprocess.TimeoutExpired:
        ending = f"took more than {timeout:g} s"
    finally:
        job.terminate()  # mpirun passes this on to its ranks, which it could not do with a kill
        job.wait()
    return ending, (folder / "output").read_text(errors="replace")


def _serve(path: str) -> None:
    """One rank's side of `run_on_ranks`."""
    folder, rank = Path(path), mpi.mpi_rank()
    try:
        module, source, name = json.loads((folder / "function").read_text())
        function = getattr(_import(module, source), name)
        result = function(*torch.load(folder / "arguments", weights_only=False))
        torch.save(result, folder / f"result{rank}")
    except BaseException:
        (folder / f"failure{rank}").write_text(f"rank {rank} failed:\n{traceback.format_exc()}")
        raise


def _import(name: str, source: str) -> ModuleType:
    """The module in `source`, under the name that pickles know it by. That may not be importable.

    A script runs under another name, so that its main block does not start ranks again.
    """
    for parent in itertools.accumulate(name.split(".")[:-1], "{}.{}".format):
        try:
            importlib.import_module(parent)
        except ImportError:  # pytest makes up packages from the file's path
            sys.modules[parent] = ModuleType(parent)
    if name != "__main__" and getattr(sys.modules.get(name), "__file__", None) == source:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name.replace("__main__", "__rank__"), source)
    if spec is None or spec.loader is None:
        raise ArgumentError(f"run_on_ranks cannot import {source}; put the function in a .py file")
    module = sys.modules[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if name == "__main__":  # so that the caller can unpickle the script's own classes
        for value in vars(module).values():
            if isinstance(value, type) and value.__module__ == spec.name:
                value.__module__ = name
    return module
