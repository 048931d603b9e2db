"""Running, saving and loading what was built."""

from glulam.runtime.engine import Engine
from glulam.runtime.loading import load_engine
from glulam.runtime.session import Session, TensorInfo
from glulam.runtime.storage.saves import saving

__all__ = ["Engine", "Session", "TensorInfo", "load_engine", "saving"]
