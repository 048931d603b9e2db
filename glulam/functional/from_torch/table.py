"""The table: for each of torch's functions, one of ours with its arguments and its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from glulam.errors import ArgumentError


class Row(NamedTuple):
    """`function` takes only the arguments that it honours, and a `Tensor` for each torch tensor."""

    function: Callable[..., Any]
    gives_view: bool
    in_place: bool


TABLE: dict[Any, Row] = {}

_OWNERS = {"torch": torch, "F": torch.nn.functional, "Tensor": torch.Tensor, "linalg": torch.linalg}


def define(rows: dict[str, Callable[..., Any]], *, views: bool = False) -> None:
    """Each key lists names, which `views` says may give the first argument or a view of it.

    "add" stands for `torch.add`, `F.add`, `Tensor.add` and their `add_`, as far as those exist.
    Where they differ, a name says whose it is, as in "F.embedding".
    """
    for names, function in rows.items():
        for owner, _, name in (each.rpartition(".") for each in names.split()):
            for space in [owner] if owner else ("torch", "F", "Tensor"):
                for ending in ("",) if views else ("", "_"):
                    if callable(found := getattr(_OWNERS[space], name + ending, None)):
                        TABLE[found] = Row(function, views, bool(ending))


def refuse(**given: Any) -> None:
    """For a row's arguments that are honoured only when they are off."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise ArgumentError(f"{name}={value} cannot be part of a network")
