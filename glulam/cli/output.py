"""What the commands print: results on stdout, all else on stderr, and only from rank 0.

Any name may have come from a file, so all text is made `inert`.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from glulam.backends.tensorrt import api
from glulam.cli.text import IN_PROSE, inert
from glulam.distributed.job import launched, launcher_rank

Json = Annotated[bool, typer.Option("--json", help="Print the results as one line of JSON.")]


def console(stderr: bool = False) -> Console:
    """Text is printed as it is. Into a file or a pipe, lines are never wrapped."""
    screen = Console(
        stderr=stderr,
        markup=False,
        highlight=False,
        emoji=False,
        quiet=launcher_rank() > 0,
        force_terminal=False if launched() else None,  # mpirun fakes one, even into a file
    )
    if not screen.is_terminal:
        screen.width = 1000
    return screen


def note(message: str) -> None:
    """A remark that is not a result."""
    console(stderr=True).print(inert(message), style="yellow", soft_wrap=True)


def print_piece(text: str) -> None:
    """A piece of generated text, at once."""
    if launcher_rank() == 0:
        print(inert(text, IN_PROSE), end="", flush=True)


def print_json(results: Any) -> None:
    """A NaN or an infinity, which JSON cannot hold, is printed as null."""
    plain = json.loads(json.dumps(results), parse_constant=lambda _: None)
    console().print(json.dumps(plain), soft_wrap=True)


def print_facts(facts: Mapping[str, object]) -> None:
    """A name and a value on each line. A value of None is left out."""
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, value in facts.items():
        if value is not None:
            table.add_row(inert(name), inert(value))
    _print(table)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(inert(name), overflow="fold") for name in header)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(inert, row))
    _print(table)


def _print(table: Table) -> None:
    screen = console()
    for line in screen.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        screen.print(text)


@contextmanager
def progress() -> Iterator[Progress]:
    """Bars that show on a terminal while the block runs, and leave nothing behind."""
    screen = console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bars:
        yield bars


@contextmanager
def working(what: str) -> Iterator[None]:
    """A bar for work of unknown length."""
    with progress() as bars:
        bars.add_task(inert(what), total=None)
        yield


def argument(path: object) -> str:
    """A path that a command cannot take for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def backend(name: str) -> str:
    """TensorRT is shown with its package and version."""
    return api.version() if name == "tensorrt" else name


def sizes(counts: Sequence[int]) -> str:
    """The size of each rank's file."""
    texts = [decimal(count) for count in counts]
    if len(texts) > 1 and len(set(texts)) == 1:
        return f"{texts[0]} on each of {len(texts)} ranks"
    return ", ".join(texts)


def duration(seconds: float) -> str:
    """Three digits, in the unit that suits them."""
    seconds = float(f"{seconds:.3g}")
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:g} {unit}"
