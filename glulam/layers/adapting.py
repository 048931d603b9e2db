"""Changing a layer as an adapter says, on whichever part of it this rank holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch

from glulam.distributed.split import Run, Split
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError
from glulam.layers.branch import AdaptableLinear, Factors, LoraBranch, Share
from glulam.layers.embedding import Embedding
from glulam.layers.linear import ColumnLinear
from glulam.layers.mlp import GatedMLP
from glulam.layers.probes import is_plain, is_stock
from glulam.parameter import Parameter

_ROWS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to a whole layer's `parameter`, or to one `expert`'s, in the rows from `first` on.

    `data` takes the place of those rows, or is added to them if it `adds`. With `a`, it is `data`
    times `a` that is added, and each row is then scaled to its entry of `norms`, if there are any.
    `source` is the adapter's name for it.
    """

    source: str
    parameter: str
    data: torch.Tensor
    adds: bool = False
    a: torch.Tensor | None = None
    norms: torch.Tensor | None = None
    first: int = 0
    expert: int | None = None

    @property
    def replaces_weight(self) -> bool:
        return self.parameter == "weight" and not self.adds


Edits: TypeAlias = dict[Any, list[Edit]]
"""By layer."""


def edit_layers_(model: torch.nn.Module, edits: Edits) -> None:
    """Make each layer's edits in their order. A quantized weight keeps its factors as a branch."""
    _refuse_shared(model, edits)
    kept = Edits()
    for layer, own in edits.items():
        if getattr(layer, "scheme", None) and any(x.replaces_weight for x in own):
            _make_room_for_floats(layer, [x for x in own if x.replaces_weight])
        for edit in own:
            if edit.a is not None and getattr(layer, "scheme", None):
                kept.setdefault(layer, []).append(edit)
            else:
                _merge(layer, edit)
    for block in (x for x in model.modules() if isinstance(x, GatedMLP)):
        pair = [block.named_linears().get(name) for name in ("fc", "gate")]
        if all(x in kept for x in pair) and len({x and x.whole_shape for x in pair}) == 1:
            _branch({linear: kept.pop(linear) for linear in dict.fromkeys(pair)})
    for linear, own in kept.items():
        _branch({linear: own})


def _refuse_shared(model: torch.nn.Module, edits: Edits) -> None:
    owners: dict[Any, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners.setdefault(parameter, []).append(name)
    for held in (getattr(layer, x.parameter) for layer, own in edits.items() for x in own):
        if len(names := owners.get(held, [])) > 1:
            raise ArgumentError(
                f"{names[0]} is also {names[1]}, and the adapter changes it for one of them"
            )


def _share(layer: Any, edit: Edit) -> Share:
    if hasattr(layer, "division"):
        return Share.of(layer)
    return Share(0, Split(len(edit.data)))


def _merge(layer: Any, edit: Edit) -> None:
    share, held = _share(layer, edit), _parameter(layer, edit.parameter)
    if edit.expert is not None and share.experts:
        rank, index = divmod(edit.expert, share.experts.local_size)
        if rank != share.expert_rank:
            return
        held = held[index]
    divides_columns = share.axis == 1 and share.split.ranks > 1 and edit.parameter == "weight"
    if edit.norms is not None and divides_columns:
        raise ArgumentError(
            f"use_dora needs whole rows of {edit.source}, and each rank holds a part of them; "
            "apply the adapter before shard, or give it to load_model"
        )

    def own(x: torch.Tensor) -> torch.Tensor:
        x = share.split.take(x, 1, share.rank) if divides_columns else x
        return x.to(held.device, torch.float32)

    a = None if edit.a is None else own(edit.a)
    for mine, theirs in _rows(share, edit):
        new = own(edit.data[theirs]) if a is None else edit.data[theirs].to(a) @ a
        new = new + held[mine] if edit.adds else new
        if edit.norms is not None:
            new = new * (edit.norms[theirs].to(new) / new.norm(dim=1))[:, None]
        held[mine] = new
        _check_finite(edit, held[mine])


def _parameter(layer: Any, name: str) -> torch.Tensor:
    """Its data. An adapter may add a bias where there was none."""
    if getattr(layer, name) is None:
        weight, is_linear = layer.weight, isinstance(layer, AdaptableLinear)
        shape = (*layer._leading, layer.out_features) if is_linear else weight.shape[:1]
        zeros = weight.new_zeros(shape, dtype=layer.dtype if is_linear else None)
        kind = Parameter if is_linear else type(weight)
        setattr(layer, name, kind._around(zeros.detach(), weight.requires_grad))
    return getattr(layer, name).detach()


def _rows(share: Share, edit: Edit) -> Iterator[tuple[slice, slice]]:
    """The edited rows that this rank holds, a few at a time: as its own, and as the edit's."""
    end = edit.first + len(edit.data)
    for at, first, length in [Run(0, 0, end)] if share.axis else share.split.runs(share.rank):
        last = min(first + length, end)
        for start in range(max(first, edit.first), last, _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, last)
            mine = slice(at + start - first, at + stop - first)
            yield mine, slice(start - edit.first, stop - edit.first)


def _check_finite(edit: Edit, values: torch.Tensor) -> None:
    if not values.isfinite().all():
        raise ArgumentError(
            f"{edit.source} gives values that are not finite in {dtype_name(values.dtype)}"
        )


def _branch(edits: Edits) -> None:
    """Give these linears one branch, which also holds what their earlier ones did."""
    factors = [_factors(linear, own) for linear, own in edits.items()]
    branch = LoraBranch(factors, next(iter(edits)).dtype)
    for place, (linear, own) in enumerate(edits.items()):
        for values in branch.factors(place):
            _check_finite(own[0], values.to(linear.dtype))
        linear.lora, linear._lora_place = branch.train(linear.training), place


def _factors(linear: Any, edits: Sequence[Edit]) -> Factors:
    """The edits' ranks one after another, for each expert."""
    (rows, columns), count = linear.whole_shape, getattr(linear, "num_experts", None)
    if not (is_stock(linear) or is_plain(linear)):
        raise ArgumentError(
            f"{edits[0].source} is quantized and has a forward of its own, which may pass by a "
            "branch; apply the adapter to the float model, and quantize that"
        )
    used, starts = [0] * (count or 1), []
    for edit in edits:
        if edit.norms is not None:
            raise ArgumentError(
                f"use_dora rescales the rows of {edit.source}, which are in {linear.scheme.name}; "
                "apply the adapter to the float model, and quantize that"
            )
        starts.append(used[edit.expert or 0])
        used[edit.expert or 0] += edit.data.shape[1]
    shapes = (len(used), max(used), columns), (len(used), rows, max(used))
    a, b = (torch.zeros(x, dtype=torch.float32, device=linear.weight.device) for x in shapes)
    for edit, start in zip(edits, starts, strict=True):
        ranks, expert = slice(start, start + edit.data.shape[1]), edit.expert or 0
        a[expert, ranks] = torch.as_tensor(edit.a)
        b[expert, edit.first : edit.first + len(edit.data), ranks] = edit.data
    new = Factors(a, b) if count else Factors(a[0], b[0])
    if not hasattr(linear, "lora"):
        return new
    old = linear.lora.factors(linear._lora_place)
    return Factors(torch.cat([old.a, new.a], -2), torch.cat([old.b, new.b], -1))


def _make_room_for_floats(linear: Any, edits: Sequence[Edit]) -> None:
    """A quantized weight can be replaced only as a whole."""
    count, rows = getattr(linear, "num_experts", 1), linear.whole_shape[0]
    covered = torch.zeros(count, rows, dtype=torch.bool, device="cpu")
    for edit in edits:
        covered[edit.expert or 0, edit.first : edit.first + len(edit.data)] = True
    if not covered.all():
        raise ArgumentError(
            f"{edits[0].source} replaces only some rows of a weight in {linear.scheme.name}; "
            "apply the adapter to the float model, and quantize that"
        )
    _empty(linear, linear._split)


def _empty(linear: Any, split: Split) -> None:
    """Give it a float weight of zeros and no branch. It keeps its bias."""
    bias = linear.bias
    with torch.device(linear.weight.device):
        linear._reallocate(split, None)
    linear.weight.adopt(linear.weight.detach().zero_())
    linear.bias = bias
    linear._modules.pop("lora", None)


def resize_(embedding: Any, head: Any, rows: int) -> None:
    """Make room for a vocabulary of another size. The weights are zeros until they are replaced."""
    if (
        type(embedding) is not Embedding
        or not isinstance(head, ColumnLinear)
        or head.bias is not None
    ):
        raise ArgumentError(
            "a resized vocabulary needs a plain Embedding, and an lm_head without a bias"
        )
    embedding.num_embeddings, head._whole = rows, (rows, head.in_features)
    shape = list(embedding.whole_shape)
    shape[embedding.sharding_dim] = embedding.division[1].local_size
    old = embedding.weight
    embedding.weight = Parameter._around(old.detach().new_zeros(shape), old.requires_grad)
    _empty(head, replace(head._split, channels=rows, granule=1))
