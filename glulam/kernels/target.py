"""What the kernels run on: a CUDA GPU, or Triton's interpreter on the CPU."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton

from glulam import logger
from glulam.errors import EngineError


class Target(NamedTuple):
    """What a kernel's launcher needs to know of a device."""

    capability: tuple[int, int]
    processors: int

    @property
    def gluon(self) -> bool:
        """Whether the Hopper kernel runs. Gluon is experimental, and has no interpreter."""
        compiled = self.capability == HOPPER and not triton.knobs.runtime.interpret
        return compiled and _knows_gluon(triton.__version__)


AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)
_GLUON_VERSIONS = ("3.6.", "3.7.", "3.8.", "3.9.")


@functools.cache
def _knows_gluon(version: str) -> bool:
    """Cached, so that it warns once."""
    if not (known := version.startswith(_GLUON_VERSIONS)):
        logger.warning(
            "the Hopper kernel is for Triton %sx to %sx, so a slower one runs on Triton %s; "
            "install one of those, or upgrade glulam",
            _GLUON_VERSIONS[0],
            _GLUON_VERSIONS[-1],
            version,
        )
    return known


def runs_on_cpu() -> bool:
    """Whether kernels take CPU tensors, as they do with TRITON_INTERPRET=1."""
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def target_of(device: torch.device) -> Target:
    """On the CPU this is an H100, so that kernels can be compiled for one with no GPU."""
    if device.type != "cuda":
        return Target(HOPPER, 132)
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip:  # where AMD's version numbers would pass for NVIDIA's
        raise EngineError(
            f"glulam's Triton kernels run only on NVIDIA GPUs, and {gpu.name} is under ROCm; "
            'use backend="torch"'
        )
    return Target((gpu.major, gpu.minor), gpu.multi_processor_count)


def launches_early(device: torch.device) -> bool:
    """Whether a kernel may start before the one before it ends, and wait for it on the GPU."""
    return not triton.knobs.runtime.interpret and target_of(device).capability >= HOPPER
