"""Copying a model with some of its linears in another scheme, or divided another way."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

from glulam.distributed.split import Split
from glulam.errors import ArgumentError
from glulam.layers.linear import stock_class
from glulam.layers.mlp import MLP
from glulam.layers.sharded import ShardedLinear
from glulam.mapping import Mapping as RankMapping
from glulam.quantization.schemes import Scheme

M = TypeVar("M", bound=torch.nn.Module)


@dataclass(frozen=True)
class Unit:
    """An MLP or a lone linear: layers that are divided together. `linears` are keyed by path."""

    path: str
    module: MLP | ShardedLinear
    linears: dict[str, ShardedLinear]

    @staticmethod
    def of(mlp: MLP, path: str = "") -> Unit:
        prefix = f"{path}." if path else ""
        return Unit(path, mlp, {prefix + name: linear for name, linear in mlp._linears().items()})

    def variants(
        self, schemes: Mapping[str, Scheme | None], mapping: RankMapping | None = None
    ) -> dict[str, ShardedLinear]:
        """Linears like these, on the meta device, in `schemes` and for `mapping` if given."""
        ranks = mapping.tp_size if mapping else self.module.tp_size
        if isinstance(self.module, MLP):
            by_name = {path.rpartition(".")[2]: scheme for path, scheme in schemes.items()}
            splits = list(self.module._splits(by_name, ranks).values())
        else:
            scheme = schemes[self.path]
            splits = [Split(self.module._split.channels, ranks, scheme.granule if scheme else 1)]
        return {
            path: _variant(self.linears[path], split, scheme, mapping)
            for (path, scheme), split in zip(schemes.items(), splits, strict=True)
        }


def _variant(
    linear: ShardedLinear, split: Split, scheme: Scheme | None, mapping: RankMapping | None
) -> ShardedLinear:
    own = linear.parameters(recurse=False)
    variant = copy.deepcopy(linear, dict.fromkeys(map(id, own)))
    variant._dtype = linear.dtype
    if mapping is not None:
        variant.mapping, variant.tp_group = mapping, mapping.tp_group
    with torch.device("meta"):
        variant._allocate(split, scheme, linear.bias is not None)
    if not linear.weight.requires_grad:
        variant.requires_grad_(False)
    variant.__class__ = stock_class(variant)
    return variant


def units(model: torch.nn.Module, purpose: str) -> list[Unit]:
    """Every MLP of `model`, and every linear that is not part of one. There must be some."""
    found = []
    claimed: set[torch.nn.Module] = set()
    for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, MLP):
            found.append(Unit.of(module, path))
            claimed.update(found[-1].linears.values())
        elif isinstance(module, ShardedLinear) and module not in claimed:
            found.append(Unit(path, module, {path: module}))
    if not found:
        raise ArgumentError(
            f"{type(model).__name__} has no glulam layer to {purpose}; "
            "for a transformers model use glulam.accelerate"
        )
    return found


def copy_with(model: M, replacements: Mapping[torch.nn.Module, torch.nn.Module]) -> M:
    """A copy of `model` with these linears replaced. The replaced weights are never copied."""
    return copy.deepcopy(model, {id(old): new for old, new in replacements.items()})
