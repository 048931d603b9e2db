"""Which of a network's tensors would share their memory in eager mode.

In eager mode, writing to one in place changes the others. A recording cannot follow that, so it
marks the others as spoiled, and reading a spoiled tensor raises.
"""

from __future__ import annotations

import weakref
from typing import Any

VIEWS = ("view", "permute", "slice", "expand")
"""The ops whose result torch may give as a view of their operand."""


class Aliases:
    """The tensors that are views of one base. Each has its `_region`: the slices that led to it."""

    def __init__(self, base: Any) -> None:
        self._members = weakref.WeakValueDictionary({id(base): base})
        self.of_data: bool = base._is_data

    def add(self, view: Any, source: Any) -> None:
        node, region = view._node, source._region
        cut = [(source._node, node.attrs)] if node.op == "slice" else []
        view._aliases, view._region = self, (*region, *cut)
        self._members[id(view)] = view

    def spoil_all_but(self, written: Any) -> None:
        for member in self._members.values():
            if member is not written and not _apart(member._region, written._region):
                member._spoiled = True


def _apart(first: Any, second: Any) -> bool:
    """Whether two regions come from slices of one tensor that do not overlap, as a split's."""
    for (a, one), (b, other) in zip(first, second, strict=False):
        bounds = [cut[key] for cut in (one, other) for key in ("start", "length")]
        plain = all(type(n) is int for n in bounds) and "step" not in {*one, *other}
        if plain and a is b and one["axis"] == other["axis"]:
            start, length, other_start, other_length = bounds
            if start + length <= other_start or other_start + other_length <= start:
                return True
    return False
