"""Every name, signature and flag of commit 8d316cb is still there."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import api

from glulam import cli

ROOT = Path(__file__).parents[2]
PINNED = json.loads((ROOT / "tests" / "fixtures" / "8d316cb" / "api.json").read_text())
FLAGS = PINNED.pop("flags")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def breaks(old, new):
    """The parameters for which a call that `old` took would fail, or mean something else."""
    named, kinds = {row[0]: row for row in new}, {row[1] for row in new}
    found = [n for n, kind, default in new if not default and "VAR" not in kind]
    found = [name for name in found if name not in [row[0] for row in old]]
    for position, (name, kind, default) in enumerate(old):
        if "VAR" in kind:
            kept = kind in kinds
        elif name not in named:
            kept = {"VAR_POSITIONAL", "VAR_KEYWORD"} <= kinds
        else:
            moved = kind in POSITIONAL and new[position][:2] != [name, kind]
            kept = not moved and default in (None, named[name][2])
        found += [] if kept else [name]
    return found


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, c=2: 0, []),
        (lambda *args, **kwargs: 0, []),
        (lambda a, c=2, b=1: 0, ["b"]),
        (lambda a, b=2: 0, ["b"]),
        (lambda a, b=1, *, c: 0, ["c"]),
    ],
)
def test_a_break_is_recognised(new, broken):
    assert breaks(api.parameters(lambda a, b=1: 0), api.parameters(new)) == broken


def test_every_name_and_signature_holds():
    today = api.describe()
    assert not PINNED.keys() - today.keys()
    faults = {name: breaks(old, today[name]) for name, old in PINNED.items() if old}
    assert not {name: fault for name, fault in faults.items() if fault}


def test_every_flag_holds():
    today = api.flags(cli.application())
    assert not [(name, x) for name, flags in FLAGS.items() for x in flags if x not in today[name]]


def test_every_path_is_reached_from_a_bare_import():
    paths = sorted({name.partition(":")[0] for name in PINNED} - {"glulam.cli"})
    subprocess.run(
        [sys.executable, "-c", "; ".join(["import glulam", *paths])], cwd=ROOT, check=True
    )
