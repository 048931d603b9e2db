"""The manual's table of model families says what the code does."""

import re
from pathlib import Path

from glulam.checkpoint.decoders import DECODERS
from glulam.checkpoint.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs" / "checkpoints.md"


def test_each_family_is_listed_once_with_what_it_works_as():
    section = PAGE.read_text().partition("\n## Model families\n")[2]
    rows = re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()[2:]
    listed = [
        (name, re.match(r"\w+", block)[0], "experts" in block, re.match(r"\w+", whole)[0])
        for names, block, whole in (row.strip("| ").split(" | ") for row in rows)
        for name in re.findall(r"`(.+?)`", names)
    ]
    assert sorted(listed) == [
        (name, "Yes", bool(family.experts), "Yes" if name in DECODERS else "No")
        for name, family in sorted(FAMILIES.items())
        if not family.is_registered
    ]
