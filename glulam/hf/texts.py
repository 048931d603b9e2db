"""The default texts: two parts of the Python Language Reference that have no paragraph in common.

It ships with Python as `pydoc_data.topics`. Copyright Python Software Foundation, PSF License.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

CALIBRATION_TOKENS = 2048

WINDOW = 512
"""The tokens in one batch, which every family's positions can hold."""


class Text(NamedTuple):
    name: str
    content: str


@functools.cache
def _topics() -> dict[str, list[str]]:
    from pydoc_data.topics import topics

    return {name: text.split("\n\n") for name, text in topics.items()}


def checking_text() -> Text:
    """The text on which errors and perplexity are measured."""
    return Text(
        'the Python Language Reference, "Special method names"',
        "\n\n".join(_topics()["specialnames"]),
    )


def calibration_text() -> Text:
    """The text from which static scales are taken."""
    checked = set(_topics()["specialnames"])
    return Text(
        'the Python Language Reference, "Compound statements"',
        "\n\n".join(part for part in _topics()["compound"] if part not in checked),
    )
