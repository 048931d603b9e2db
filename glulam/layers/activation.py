"""The activation that TensorRT-LLM has only as a layer."""

from __future__ import annotations

from typing import Any

from glulam.functional.activations import softplus
from glulam.functional.elementwise import pointwise
from glulam.functional.tensor import Value
from glulam.module import Module


class Mish(Module):
    """x * tanh(softplus(x)). It is not in `ACT2FN`, where programs register a "mish" themselves."""

    def forward(self, input: Value) -> Any:
        return pointwise(lambda x: x * softplus.function(x).tanh(), input)
