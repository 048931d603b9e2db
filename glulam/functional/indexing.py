"""Finding positions along an axis, and going to them."""

from __future__ import annotations

from typing import Any

from glulam.functional.tensor import Value, apply, axis_of


def topk(
    input: Value, k: int, dim: int, largest: bool = True, prefer_plugin: bool = True
) -> tuple[Any, Any]:
    """The `k` largest or smallest values along an axis, in order, and their int32 positions."""
    values, indices = apply("topk", input, k=k, axis=axis_of(input, dim), largest=bool(largest))
    return values, indices
