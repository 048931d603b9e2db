"""State that lasts from one call to the next."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, whole_number
from glulam.functional.tensor import Tensor, Value, apply
from glulam.graph.network import current, default_net
from glulam.graph.node import Node
from glulam.graph.shapes import Spec, spec_of
from glulam.layers.sharded import MOST_FEATURES, MOST_WEIGHTS
from glulam.module import Module


class Cache(Module):
    """A tensor [batch, heads, positions, size] that starts as zeros and is updated in place.

    An engine has one of its own, which also starts as zeros, and writes to it once in a call.
    """

    contents: torch.Tensor

    def __init__(
        self, batch: int, heads: int, positions: int, size: int, dtype: DTypeLike = None
    ) -> None:
        super().__init__()
        sizes = {"batch": batch, "heads": heads, "positions": positions, "size": size}
        shape = [whole_number(name, value, MOST_FEATURES) for name, value in sizes.items()]
        if math.prod(shape) > MOST_WEIGHTS:
            raise ArgumentError(f"a cache of {shape} is above 2**36 values")
        zeros = torch.zeros(shape, dtype=as_float_dtype(dtype))
        self.register_buffer("contents", zeros, persistent=False)

    @contextmanager
    def writing_to_a_copy(self) -> Iterator[None]:
        """Forget the updates of this block at its end."""
        kept, self.contents = self.contents, self.contents.clone()
        try:
            yield
        finally:
            self.contents = kept

    def forward(self, update: Value, starts: Value) -> Any:
        """The whole cache, with `update` [batch, heads, length, size] at each row's int32 start."""
        state = engine_state(spec_of(self.contents)) if current.network else self.contents
        return apply("write", state, update, starts)


def engine_state(spec: Spec) -> Tensor:
    """A tensor that the engine keeps for the layer which is being recorded."""
    network = default_net()
    return Tensor._of(Node("state", (), {"name": network._path}, spec, network._path), network)
