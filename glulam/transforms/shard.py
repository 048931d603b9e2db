"""`shard`: one rank's part of a model."""

from __future__ import annotations

import torch

from glulam import logger
from glulam.errors import ArgumentError
from glulam.layers.mlp import MLP
from glulam.mapping import Mapping
from glulam.transforms import parts
from glulam.transforms.rebuild import M, copy_with, units


def shard(model: M, mapping: Mapping) -> M:
    """A copy of `model` that holds `mapping.rank`'s part of every MLP. No job needs to be running.

    Sizes that do not divide are padded with zeros. A linear outside an MLP is divided if it is
    the whole model or gathers its output; any other stays whole, since dividing it would change
    what its neighbours see.
    """
    if not isinstance(mapping, Mapping):
        raise ArgumentError(f"shard takes a glulam.Mapping, not {mapping!r}")
    replacements: dict[torch.nn.Module, torch.nn.Module] = {}
    for unit in units(model, "shard"):
        if unit.module.tp_size > 1:
            raise ArgumentError(
                f"{unit.path or type(model).__name__} is already one of {unit.module.tp_size} "
                "shards; shard the whole layer"
            )
        alone = unit.module is model or getattr(unit.module, "gather_output", False)
        if not isinstance(unit.module, MLP) and not alone:
            logger.warning("%s stays whole on every rank, as it is not part of an MLP", unit.path)
            continue
        schemes = {path: linear.scheme for path, linear in unit.linears.items()}
        for path, variant in unit.variants(schemes, mapping).items():
            parts.take(variant, parts.gather(unit.linears[path]), mapping.tp_rank)
            replacements[unit.linears[path]] = variant
    return copy_with(model, replacements)
