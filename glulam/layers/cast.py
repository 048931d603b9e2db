"""A change of dtype as a layer."""

from __future__ import annotations

from typing import Any

from glulam.dtypes import DTypeLike, as_dtype
from glulam.functional.elementwise import cast
from glulam.functional.tensor import Value
from glulam.module import Module


class Cast(Module):
    def __init__(self, output_dtype: DTypeLike = "float32") -> None:
        super().__init__()
        self.output_dtype = as_dtype(output_dtype)

    def forward(self, x: Value) -> Any:
        return cast(x, self.output_dtype)
