"""Running and timing an engine, in this process or on ranks that are started for it."""

from __future__ import annotations

import json
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch

from glulam.cli import output
from glulam.cli.arrays import read_input, write_tensor
from glulam.cli.ranks import failure, launch_module
from glulam.distributed.launch import run_job
from glulam.distributed.mpi import rank_device
from glulam.runtime import Engine


class Outcome(NamedTuple):
    """The result, where it was computed, and the median time of a call after the first."""

    y: torch.Tensor
    device: str
    seconds: float


def execute(engine: Engine, x: torch.Tensor, repeat: int) -> Outcome:
    """Run on this rank's GPU, if there is one."""
    device = engine.device or (rank_device() if torch.cuda.is_available() else x.device)
    x, times = x.to(device), []
    for _ in range(1 + repeat):
        start = time.perf_counter()
        y = engine(x)
        if x.is_cuda:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    name = torch.cuda.get_device_name(device) if x.is_cuda else "CPU"
    return Outcome(y.cpu(), name, statistics.median(times[1:]))


def execute_on_ranks(folder: Path, ranks: int, x: torch.Tensor, repeat: int) -> Outcome:
    """Start `mpirun glulam run` on an engine folder, beside which the tensors are passed."""
    x_file, y_file = (folder.with_name(f"{name}.safetensors") for name in "xy")
    write_tensor(x_file, "x", x)
    options = [f"--input={x_file}", f"--output={y_file}", f"--repeat={repeat}", "--json"]
    with output.working(f"Running {ranks} ranks under mpirun"):
        job = run_job(launch_module(ranks, "glulam", "run", folder, *options))
    results = re.search(r"^\{.*\}$", job.stdout, re.MULTILINE)
    if job.returncode or not results:
        raise failure(job.returncode, job.stderr)
    for line in job.stderr.splitlines():
        output.note(line)
    report = json.loads(results[0])
    return Outcome(read_input(y_file, x.dtype), report["device"], report["seconds"])
