"""Running what was built."""

from glulam.runtime.engine import Engine
from glulam.runtime.session import Session, TensorInfo

__all__ = ["Engine", "Session", "TensorInfo"]
