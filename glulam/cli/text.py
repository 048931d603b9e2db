"""Text from a file, on its way to a terminal."""

from __future__ import annotations

IN_PROSE = "\n\t\xa0\u2009\u202f\u3000\u200c\u200d"
"""Line ends, tabs, other spaces and joiners, which Python does not count as printable."""


def inert(value: object, kept: str = "") -> str:
    """`value` as text, with Python's escape for each character that a terminal might obey."""
    return "".join(c if c.isprintable() or c in kept else repr(c)[1:-1] for c in str(value))
