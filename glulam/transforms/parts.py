"""Moving a linear's tensors between the whole layer and one rank's part of it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from glulam.distributed import collectives
from glulam.errors import ArgumentError
from glulam.layers.sharded import WEIGHT_SCALE, ShardedLinear

_CHUNK = 1 << 19
"""The values of a weight that are read from its file at once."""


def division(linear: ShardedLinear, name: str) -> tuple[int, int] | None:
    """The divided axis of a parameter and the channels that one entry covers; None if whole."""
    axis, format = linear._axis, linear._format
    if name == "weight" or (name == "bias" and axis == 0):
        return axis, 1
    if name == WEIGHT_SCALE and format and (block := (format.rows, format.columns)[axis]):
        return axis, block
    return None


def _rows_per_scale(linear: ShardedLinear) -> int:
    """Above 1 where the scheme's blocks are spread over their rows, to be divided row by row."""
    if linear.scheme is None or linear.scheme.weight == linear._format:
        return 1
    return linear.scheme.weight.rows or 1


def take(linear: ShardedLinear, whole: Mapping[str, Any], rank: int) -> None:
    """Set `linear`'s parameters to copies of `rank`'s part of the whole layer's tensors.

    `whole` maps parameter names to anything that gives a tensor when it is sliced, so a tensor
    may still be in its file. Padding gets zero weights and scales of 1.
    """
    for name, parameter in linear._parameters.items():
        if parameter is None:
            continue
        source = whole[name]
        if name == WEIGHT_SCALE and (rows := _rows_per_scale(linear)) > 1:
            source = source[:].repeat_interleave(rows, 0)[: linear._split.size]
        if name == "weight" and not isinstance(source, torch.Tensor):
            part = _read_weight(linear, source, rank)
        elif divided := division(linear, name):
            one = 127 if parameter.dtype == torch.uint8 else 1
            axis, block = divided
            part = linear._split.take(source, axis, rank, block, one if name == WEIGHT_SCALE else 0)
        else:
            part = source[:].detach().clone()
        getattr(linear, name)._adopt(part)


def runs(places: torch.Tensor, period: int) -> list[tuple[int, int, int]]:
    """Each stretch of consecutive `places` within one period: its index, first place and length."""
    if len(places) == 0:
        return []
    breaks = ((places.diff() != 1) | (places[1:] % period == 0)).nonzero().flatten() + 1
    edges = [0, *breaks.tolist(), len(places)]
    return [(at, int(places[at]), end - at) for at, end in itertools.pairwise(edges)]


def _read_weight(linear: ShardedLinear, source: Any, rank: int) -> torch.Tensor:
    """`rank`'s part of a weight in a file, read a few rows at a time.

    Buffers as large as a part would double peak memory: the allocator keeps those that are freed.
    """
    split, weight = linear._split, linear.weight
    dtype = source[0:0, 0:0].dtype if linear.scheme else weight.dtype
    part = torch.zeros(weight.shape, dtype=dtype, device="cpu")
    places = split.take(torch.arange(split.size, device="cpu"), 0, rank, fill=-1)
    (real,) = (places >= 0).nonzero(as_tuple=True)
    step = max(1, _CHUNK // part.shape[1])
    for at, first, length in runs(places[real], split.size // (2 if split.halves else 1)):
        target = part.narrow(linear._axis, int(real[at]), length)
        top, columns = (0, slice(first, first + length)) if linear._axis else (first, slice(None))
        for row in range(0, len(target), step):
            rows = target[row : row + step]
            rows.copy_(source[top + row : top + row + len(rows), columns])
    return part


def join(
    linear: ShardedLinear, parts: Sequence[Mapping[str, torch.Tensor]]
) -> dict[str, torch.Tensor]:
    """The inverse of `take`: the whole layer's tensors, from those of each rank in order."""
    whole = {}
    for name, first in parts[0].items():
        whole[name] = first
        if linear.tp_size > 1 and (divided := division(linear, name)):
            whole[name] = linear._split.join([part[name] for part in parts], *divided)
        elif not all(torch.equal(part[name], first) for part in parts[1:]):
            raise ArgumentError(
                f"the ranks disagree on {name}, so their parts are not of one layer; "
                f"it can only be used at tp_size={linear.tp_size}"
            )
    if (rows := _rows_per_scale(linear)) > 1:
        whole[WEIGHT_SCALE] = whole[WEIGHT_SCALE][::rows]
    return whole


def gather(linear: ShardedLinear) -> dict[str, torch.Tensor]:
    """The whole layer's tensors. For a sharded layer, every rank of its group must call this."""
    mine = {name: p.detach() for name, p in linear.named_parameters(recurse=False)}
    if linear.tp_size == 1:
        return mine
    group = tuple(linear.tp_group or ())
    stacked = {n: collectives.all_gather(x, group) for n, x in mine.items() if division(linear, n)}
    everyone = [{name: x[rank] for name, x in stacked.items()} for rank in range(len(group))]
    return mine | join(linear, everyone)
