"""TensorRT-LLM-style model layers, on TensorRT, on Triton and in plain PyTorch."""

from typing import TYPE_CHECKING

from glulam import _lazy
from glulam import distributed as _distributed  # noqa: F401 (under mpirun, a failure ends the job)
from glulam._version import __version__ as __version__

if TYPE_CHECKING:
    from glulam._exports import *  # noqa: F403
else:  # on first use, so that `glulam --help` does not wait for torch
    __getattr__, __dir__ = _lazy.attributes(__name__, "glulam._exports")
