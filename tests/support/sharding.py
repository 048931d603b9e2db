"""Seeded MLPs that every rank can make again, and how close their shards must come."""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

import glulam
from glulam.distributed.launch import local_launch
from glulam.layers import MLP, GatedMLP
from glulam.testing.compare import ROUNDING, SAME_SCHEME, measure
from support import STARTUP

LAYOUTS = {
    "plain": (MLP, "gelu", {}),
    "gated": (GatedMLP, "silu", {}),
    "sigmoid": (MLP, "sigmoid", {}),  # not zero at zero, so padding must be silenced by proj
    "gate_first": (MLP, "swiglu", {"layout": "gate_first"}),
    "gate_second": (MLP, "geglu", {"layout": "gate_second"}),
    "pairs": (MLP, "gegelu", {}),
    "blocks": (MLP, "clamped_swiglu", {"glu_interleave_size": 4}),
}


class Case(NamedTuple):
    hidden: int = 8
    ffn: int = 10
    layout: str = "gated"
    scheme: str | None = None
    dtype: torch.dtype = torch.float32
    bias: bool = True

    def tokens(self, *leading):
        generator = torch.Generator().manual_seed(1)
        return torch.randn(*leading, self.hidden, generator=generator).to(self.dtype)

    def model(self, seed=0):
        torch.manual_seed(seed)
        cls, activation, options = LAYOUTS[self.layout]
        ffn = self.ffn + -self.ffn % options.get("glu_interleave_size", 1)
        mlp = cls(self.hidden, ffn, activation, self.bias, self.dtype, **options)
        for name, parameter in mlp.named_parameters():
            if name.endswith("bias"):
                parameter.value = torch.randn(parameter.shape) / 4
        mlp.requires_grad_(False)
        return glulam.quantize_model(mlp, self.scheme, [self.tokens(16)]) if self.scheme else mlp

    def check(self, actual, expected, *, same_kernels=True):
        """Shards agree to rounding, unless a dynamic scale sees less of a row, or sees padding."""
        rescaled = ["fp8_rowwise", "int8"] + ["fp8_block", "mxfp8"] * (self.layout == "sigmoid")
        coarse = self.scheme in rescaled or (self.scheme and not same_kernels)
        limit = SAME_SCHEME if coarse else ROUNDING[self.dtype]
        assert actual.shape == expected.shape, self
        assert actual.dtype == expected.dtype, self
        error = measure(actual, expected)
        assert error.within(limit), (self, error)


def my_mapping(tp_size=None):
    world = glulam.mpi_world_size()
    return glulam.Mapping(world, glulam.mpi_rank(), tp_size=tp_size or world)


def build_rank(model, rank, world, backend="torch", **options):
    shard = glulam.shard(model, glulam.Mapping(world, rank, tp_size=world))
    return glulam.build(shard, backend=backend, **options)


def save_ranks(model, world, folder, backend="torch", **options):
    for rank in range(world):
        build_rank(model, rank, world, backend, **options).save(folder)


def error_of(call, *args, **options):
    """The message of the glulam error that a call raises, for a rank to return."""
    try:
        call(*args, **options)
    except glulam.errors.GlulamError as error:
        return f"{type(error).__name__}: {error}"
    return "nothing was raised"


class Ending(NamedTuple):
    status: int
    output: str
    time: float


def mpirun(ranks, script, *arguments):
    """Run a user's script under plain mpirun, in a Python that starts and ends as theirs does."""
    command, environment = local_launch(ranks, [sys.executable, script, *arguments])
    paths = [path for path in sys.path if path != STARTUP]
    environment["PYTHONPATH"] = ":".join([str(Path(glulam.__file__).parents[1]), *paths])
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=120)
        finally:
            job.terminate()
    return Ending(job.returncode, output, time.time())
