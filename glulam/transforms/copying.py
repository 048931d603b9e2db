"""Finding the layers of a model that a transform changes, and the copy on which it does so."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from glulam.errors import ArgumentError
from glulam.parameter import Parameter

M = TypeVar("M", bound=torch.nn.Module)


def layers_with(method: str, model: torch.nn.Module, purpose: str) -> dict[str, Any]:
    """The modules that have `method`, by path and outermost first. There must be some."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    found = {path: module for path, module in modules if hasattr(module, method)}
    if not found:
        raise ArgumentError(
            f"{type(model).__name__} has no glulam layer to {purpose}; "
            "for a transformers model use glulam.accelerate"
        )
    return found


@contextmanager
def copied(model: M) -> Iterator[M]:
    """A deep copy of `model`, to be changed inside the `with` block.

    Until the block ends, the copy's linears share their weights' memory with `model`, so replace a
    weight and do not write into it. Only those that were not replaced are then cloned.
    """
    layers = (module for module in model.modules() if hasattr(module, "quantize_"))
    weights = {p for layer in layers for p in layer.parameters() if isinstance(p, Parameter)}
    borrowed = {weight: copy.copy(weight) for weight in weights}
    result = copy.deepcopy(model, {id(weight): alias for weight, alias in borrowed.items()})
    yield result
    kept = set(result.parameters())
    for weight, alias in borrowed.items():
        if alias in kept and alias.data_ptr() == weight.data_ptr():
            alias.data = weight.data.clone()
