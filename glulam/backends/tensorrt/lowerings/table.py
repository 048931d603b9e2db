"""The table of lowerings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}
"""For each op, `function(translator, node, *operands, **attributes)`, which gives an `ITensor`.

The operands are nodes. An op with several results gives a list.
"""


def lowering(op: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS[op] = function
        return function

    return register
