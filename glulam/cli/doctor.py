"""`glulam doctor`: what this machine has, and what to install."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

from glulam.backends.choice import choose_backend
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.build import try_an_engine
from glulam.cli import output
from glulam.distributed import nccl
from glulam.distributed.launch import local_launch, run_job
from glulam.errors import installed, require

_MPI_SECONDS = 30
_MPI_PROBE = """from mpi4py import MPI
name, version = MPI.get_vendor()
if MPI.COMM_WORLD.rank == 1:
    print(name, ".".join(map(str, version)))"""


class Finding(NamedTuple):
    """`found` is None for a part that is missing or does not work."""

    found: str | None
    advice: str = ""


def _gpu() -> Finding:
    if not torch.cuda.is_available():
        lacks = "a driver or a GPU" if torch.version.cuda else "CUDA; install a CUDA build of it"
        return Finding(None, f"only the torch backend runs, as torch lacks {lacks}")
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    if torch.version.hip:
        return Finding(f"{gpus} (ROCm)", "only the torch backend runs under ROCm")
    major, minor = torch.cuda.get_device_capability()
    advice = "" if (major, minor) >= (8, 9) else "before sm_89, FP8 runs in torch, which is slow"
    return Finding(f"{gpus} (sm_{major}{minor})", advice)


def _tensorrt() -> Finding:
    if not api.installed_name():
        return Finding(None, "run `pip install tensorrt-rtx==1.6.1.120` or `pip install tensorrt`")
    if not torch.cuda.is_available():
        api.create_builder()
        return Finding(api.version(), "it builds engines here, to run on a GPU elsewhere")
    try_an_engine()
    return Finding(api.version())


def _nccl() -> Finding:
    code = ctypes.c_int()
    nccl.library().ncclGetVersion(ctypes.byref(code))
    return Finding(f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}")


def _mpi() -> Finding:
    """Only a real job shows that mpirun and mpi4py's library belong together."""
    if not installed("mpi4py"):
        return Finding(None, "tensor parallelism needs mpi4py; run `pip install mpi4py`")
    launch = local_launch(2, [sys.executable, "-c", _MPI_PROBE])
    command = launch.command
    try:
        job = run_job(launch, _MPI_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding(None, f"{command[0]} started no job in {_MPI_SECONDS} s")
    if job.stdout.strip() and not job.returncode:
        return Finding(f"{job.stdout.splitlines()[-1]}, started by {command[0]}")
    return Finding(
        None, f"{command[0]} did not start two ranks; use the mpirun of the MPI that mpi4py loads"
    )


def _package(name: str, purpose: str) -> Callable[[], Finding]:
    return lambda: Finding(require(name, purpose).__version__)


_PARTS = {
    "torch": _package("torch", "glulam"),
    "GPU": _gpu,
    "TensorRT": _tensorrt,
    "Triton": _package("triton", "the Triton backend"),
    "NCCL": _nccl,
    "MPI": _mpi,
    "transformers": _package("transformers", "running a whole model"),
}


def doctor(as_json: output.Json = False) -> None:
    """Show the GPU, TensorRT, Triton, NCCL and MPI that are found, and what to install."""
    findings = {}
    with output.working("Looking"):
        for name, look in _PARTS.items():
            try:
                findings[name] = look()
            except Exception as error:  # a broken package may raise anything
                findings[name] = Finding(None, str(error))
    findings["auto backend"] = Finding(choose_backend("auto"))
    if as_json:
        output.print_json({name: finding._asdict() for name, finding in findings.items()})
    else:
        rows = ((name, found or "no", advice) for name, (found, advice) in findings.items())
        output.print_table(("", "found", "advice"), rows)
