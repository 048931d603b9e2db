"""Running, saving and loading what was built."""

from typing import TYPE_CHECKING

from glulam import _lazy
from glulam.runtime.engine import Engine
from glulam.runtime.loading import load_engine
from glulam.runtime.session import Session, TensorInfo
from glulam.runtime.storage.saves import saving

if TYPE_CHECKING:
    from glulam.generation.runner import ModelRunner, SamplingConfig
else:  # TensorRT-LLM's import path
    __getattr__, __dir__ = _lazy.attributes(__name__, "glulam.generation.runner")

__all__ = [
    "Engine",
    "ModelRunner",
    "SamplingConfig",
    "Session",
    "TensorInfo",
    "load_engine",
    "saving",
]
