"""Whether a model computes what a new one of its config would, given the same weights."""

from __future__ import annotations

import re
from types import SimpleNamespace
from typing import Any

import torch

from glulam.dtypes import FLOATS
from glulam.layers.probes import only_observes

_SETTING = re.compile(r"top_?k|group|scal|eps|alpha|limit|window|multiplier")
"""Attributes that transformers' modules copy from the config, and that change their results."""


def first_change(model: torch.nn.Module, fresh: torch.nn.Module, width: int) -> str | None:
    """A module that was replaced, patched or set otherwise, or whose hook does more than observe.

    Hooks are tried on inputs and outputs of `width`, unless their module tells its own.
    """
    mine, stock = (dict(x.named_modules(remove_duplicate=False)) for x in (model, fresh))
    for path, layer in mine.items():
        name, other = path or "the model", stock.get(path)
        if path and type(layer) is not type(other):
            made = f"a {type(other).__name__}" if path in stock else "nothing"
            return f"{name} is a {type(layer).__name__}, where the config makes {made}"
        if "forward" in vars(layer).keys() - vars(other).keys():
            return f"{name} has a forward of its own"
        for key, value in vars(other).items():
            own = vars(layer).get(key, value)
            if isinstance(value, int | float) and _SETTING.search(key) and own != value:
                return f"{name}.{key} is {own}, where the config makes {value}"
    if removed := stock.keys() - mine.keys():
        return f"{min(removed)} has been removed"
    weight = next((x for x in model.parameters() if x.dtype in FLOATS), torch.empty(0))
    like: Any = SimpleNamespace(weight=weight, dtype=weight.dtype)
    for path, layer in mine.items():
        widths = getattr(layer, "in_features", width), getattr(layer, "out_features", width)
        if not _same_hooks(layer, stock[path]) and not only_observes(layer, widths, like):
            return f"{path or 'the model'} has a hook that may change its result"
    return None


def _same_hooks(layer: torch.nn.Module, other: torch.nn.Module) -> bool:
    """Whether the hooks are those that the model's own constructor adds, and there are some."""
    counts = [(len(x._forward_pre_hooks), len(x._forward_hooks)) for x in (layer, other)]
    return any(counts[0]) and counts[0] == counts[1]
