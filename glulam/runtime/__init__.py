"""Running, saving and loading what was built."""

from glulam.runtime.engine import Engine
from glulam.runtime.loading import load_engine
from glulam.runtime.saves import saving
from glulam.runtime.session import Session, TensorInfo

__all__ = ["Engine", "Session", "TensorInfo", "load_engine", "saving"]
