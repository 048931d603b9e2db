"""Linears that share their channels, and so must be divided among ranks in the same way."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import torch

from glulam.errors import ArgumentError, whole_number
from glulam.layers.sharded import MOST_FEATURES, ShardedLinear
from glulam.mapping import Mapping


def shard_together(mapping: Mapping, *linears: torch.nn.Module, granule: int = 1) -> None:
    """Give a rank the same channels of each linear: outputs of the columns, inputs of the rows.

    A block calls this from its `shard_`, if all that lies between its linears treats each channel
    alone, or each `granule` of them, such as a head. Channels are padded with zero weights.
    A wrapper around exactly one such linear stands for it.
    """
    granule = whole_number("granule", granule, MOST_FEATURES)
    checked = [linear for linear in map(_unwrapped, linears) if linear is not None]
    alike = len({linear._split.channels for linear in checked}) == 1
    if len(checked) < len(linears) or not alike or any(x.divides_alone for x in checked):
        raise ArgumentError(
            "shard_together takes ColumnLinears with gather_output=False and RowLinears that have "
            f"one number of channels between them, not {list(linears)}"
        )
    granule = math.lcm(granule, *(linear._split.granule for linear in checked))
    tie(checked)
    for linear in checked:
        if linear.mapping is not mapping:
            linear._split = replace(linear._split, granule=granule)
            linear.shard_(mapping)


def _unwrapped(given: object) -> ShardedLinear | None:
    if isinstance(given, ShardedLinear):
        return given
    inside = given.modules() if isinstance(given, torch.nn.Module) else ()
    found = [x for x in inside if isinstance(x, ShardedLinear)]
    return found[0] if len(found) == 1 else None


def tie(linears: Iterable[ShardedLinear]) -> None:
    """Mark these as sharing their channels, so that `realign` pads them alike."""
    mark = object()
    for linear in linears:
        linear._tie = mark


def realign(model: torch.nn.Module) -> None:
    """Where a new scheme has padded a rank's part of a linear, pad those that are tied to it."""
    ties: dict[object, list[ShardedLinear]] = {}
    for linear in model.modules():
        if isinstance(linear, ShardedLinear):
            ties.setdefault(linear._tie or linear, []).append(linear)
    for linears in ties.values():
        granule = math.lcm(*(linear._split.granule for linear in linears))
        for linear in linears:
            linear._pad_to(granule)
