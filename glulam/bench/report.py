"""A run as tables: with every contender's time, or with only ours and the best peer's."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from glulam.bench.cases import FLOAT
from glulam.bench.decode.cases import Case as DecodeCase
from glulam.bench.decode.contenders import PEER
from glulam.bench.measure import Cell
from glulam.bench.run import Run

K = TypeVar("K")


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def facts_of(run: Run) -> dict[str, str]:
    if not run.card:
        return run.versions
    bandwidth, wide, narrow = (rate / 1e6 for rate in run.card)
    rates = f"{wide:.0f} TFLOP/s in bfloat16, {narrow:.0f} in 8 bits"
    return run.versions | {"bandwidth": f"{bandwidth:.2f} TB/s", "matrix rate": rates}


def tables_of(run: Run, brief: bool = False) -> Iterator[Table]:
    """Blocks are in microseconds, and decoding is in milliseconds."""
    for case, cells in grouped(run.cells, lambda cell: cell.case).items():
        title = f"{case}: geometric mean {mean_ratio(cells)}"
        yield Table(title, *(_best_times if brief else _all_times)(cells))
    if experts := grouped((cell for cell in run.cells if cell.experts), _scheme_and_routing):
        rows = [
            [*key, mean_ratio(cells, ".3f"), _lowest_ratio(cells)] for key, cells in experts.items()
        ]
        yield Table(
            "Experts of all shapes", ["scheme", "routing", "geometric mean", "lowest"], rows
        )
    yield from _decoding(run)
    failures = [f"{x.name} failed in {x.case}: {x.failure}" for x in run.results if x.failure]
    if notes := run.notes + failures:
        yield Table("Notes", ["who is missing, and why"], [[note] for note in notes])


def grouped(cells: Iterable[Cell], key: Callable[[Cell], K]) -> dict[K, list[Cell]]:
    groups: dict[K, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(key(cell), []).append(cell)
    return groups


def mean_ratio(cells: list[Cell], style: str = ".2f") -> str:
    ratios = [cell.ratio for cell in cells if cell.ratio]
    return format(statistics.geometric_mean(ratios), style) if ratios else "unknown"


def _lowest_ratio(cells: list[Cell]) -> str:
    return _shown(min((cell.ratio for cell in cells if cell.ratio), default=None), ".2f")


def _scheme_and_routing(cell: Cell) -> tuple[str, str]:
    return cell.scheme, "skewed" if cell.skewed else "uniform"


def _shown(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _over(above: float | None, below: float | None, style: str = ".2f") -> str:
    return format(above / below, style) if above and below else ""


def _all_times(cells: list[Cell]) -> tuple[list[str], list[list[str]]]:
    names = list(dict.fromkeys(name for cell in cells for name in cell.times))
    return ["tokens", *names, "peer / ours", "of floor", "error / peer's"], [
        [
            str(cell.tokens),
            *(_shown(cell.times.get(name), ".1f") for name in names),
            _shown(cell.ratio, ".2f"),
            _over(cell.floor, cell.times["triton"], ".0%"),
            _over(cell.errors["triton"], cell.errors.get(cell.best_peer or "")),
        ]
        for cell in cells
    ]


def _best_times(cells: list[Cell]) -> tuple[list[str], list[list[str]]]:
    return ["tokens", "ours", "best peer", "its name", "peer / ours"], [
        [
            str(cell.tokens),
            _shown(cell.times["triton"], ".1f"),
            _shown(cell.times.get(cell.best_peer or ""), ".1f"),
            cell.best_peer or "",
            _shown(cell.ratio, ".2f"),
        ]
        for cell in cells
    ]


def _decoding(run: Run) -> Iterator[Table]:
    """One for each model. A scheme is compared with the peer in bfloat16."""
    times = {(x.case, x.name): x.milliseconds for x in run.results}
    shown = {key: _shown(time, ".3f") or "failed" for key, time in times.items()}
    names = list(dict.fromkeys([run.ours, *sorted(name for _, name in times)]))

    def row(case: DecodeCase) -> list[str]:
        ours, floor = times.get((case, run.ours)), case.floor(run.card) if run.card else None
        greedy = case.kind == "top-p" and times.get((replace(case, kind="step"), run.ours))
        return [
            case.scheme,
            case.work,
            *(shown.get((case, name), "") for name in names),
            _shown(floor, ".3f"),
            _over(floor, ours, ".0%"),
            _over(times.get((replace(case, scheme=FLOAT), PEER)), ours),
            f"{ours / greedy - 1:+.1%}" if ours and greedy else "",
        ]

    header = ["scheme", "work", *names, "floor", "of floor", "peer / ours", "over greedy"]
    cases = dict.fromkeys(case for case, _ in times)
    for model in dict.fromkeys(case.model for case in cases):
        rows = [row(case) for case in cases if case.model == model]
        yield Table(f"{model}, in milliseconds", header, rows)
