"""What every reader needs to distrust a file: limits, and checks of type and keys."""

from __future__ import annotations

from typing import Any, TypeVar

from glulam.errors import EngineError
from glulam.graph.shapes import LONGEST_AXIS

T = TypeVar("T")

MOST_BYTES = 16 << 20
"""Of a config.json, and of the graph in a plan."""

MOST_NODES, MOST_STEPS, MOST_AXES = 50_000, 1_000, 16

MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What a reader raises for data that is not of its format."""


def within(count: int, limit: int, what: str) -> None:
    """Refuse an engine beyond one of the format's limits."""
    if count > limit:
        raise EngineError(
            f"the engine has {count:,} {what}, and the limit is {limit:,}; "
            "build the model as several engines"
        )


def typed(value: Any, kind: type[T]) -> T:
    """`value`, which must be of just this type."""
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is not of type {kind.__name__}")
    return value


def integer(value: Any, least: int = 0, most: int = LONGEST_AXIS) -> int:
    if not least <= typed(value, int) <= most:
        raise ValueError(f"{value!r:.40} is not in {least}..{most}")
    return value


def fields(data: Any, names: str) -> list[Any]:
    """The values of an object that has these keys. Any other could change its meaning."""
    if odd := typed(data, dict).keys() ^ set(names.split()):
        raise ValueError(f"the keys {sorted(odd)!r:.80} are missing or unknown")
    return [data[name] for name in names.split()]
