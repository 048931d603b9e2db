"""What TensorRT-LLM's model files and build scripts import from `_common`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from glulam.dtypes import DTypeLike, as_dtype
from glulam.graph.network import default_net, default_trtnet

__all__ = ["default_net", "default_trtnet", "precision", "serialize_engine"]


@contextmanager
def precision(dtype: DTypeLike) -> Iterator[None]:
    """Changes nothing, as in any strongly typed network: the tensors' dtypes rule."""
    as_dtype(dtype)
    yield


def serialize_engine(engine: Any, path: str | PathLike[str]) -> None:
    """Write a plan, or an `ICudaEngine`, to a file."""
    Path(path).write_bytes(
        memoryview(engine.serialize() if hasattr(engine, "serialize") else engine)
    )
