"""`shard`: one rank's part of a model."""

from __future__ import annotations

import torch

from glulam import logger
from glulam.errors import ArgumentError
from glulam.mapping import Mapping
from glulam.transforms.copying import M, copied, layers_with
from glulam.transforms.stock import with_our_linears


def shard(model: M, mapping: Mapping) -> M:
    """A copy of `model` that holds `mapping.rank`'s part of it. No job needs to be running.

    Each module that has a method `shard_(mapping)` divides itself, outermost first. Sizes that do
    not divide are padded with zeros. A linear that no block has divided stays whole, unless it is
    the whole model or gathers its output, since dividing it would change what its neighbours see.
    In a model that has no linear of ours, each `nn.Linear` becomes a `ColumnLinear` that gathers.
    """
    if not isinstance(mapping, Mapping):
        raise ArgumentError(f"shard takes a glulam.Mapping, not {mapping!r}")
    model = with_our_linears(model)
    for path, layer in layers_with("shard_", model, "shard").items():
        if getattr(layer, "tp_size", 1) > 1:
            raise ArgumentError(
                f"{path or type(model).__name__} is already one of {layer.tp_size} shards; "
                "shard the whole layer"
            )
    with copied(model) as part:
        divide(part, mapping)
    return part


def divide(model: torch.nn.Module, mapping: Mapping) -> None:
    """`shard` in place, which leaves alone the layers that were made as one rank's part."""
    for path, layer in layers_with("shard_", model, "shard").items():
        if getattr(layer, "mapping", None) is mapping or getattr(layer, "tp_size", 1) > 1:
            continue
        if layer is model or getattr(layer, "divides_alone", True):
            layer.shard_(mapping)
        else:
            logger.warning(
                "%s stays whole on every rank, as nothing shows that the code around it keeps "
                "its channels apart; if it does, give the block a shard_ method that calls "
                "divide_ (in an MLP or an attention) or glulam.layers.shard_together",
                path,
            )
