"""Text from a file, on its way to a terminal."""

from __future__ import annotations


def inert(value: object) -> str:
    """`value` as text, with Python's escape for each character that a terminal might obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
