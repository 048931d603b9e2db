"""A benchmark run as tables, as JSON and as a chart."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import statistics
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from glulam.bench.cases import Case
from glulam.bench.measure import Cell
from glulam.bench.timing import Card
from glulam.errors import require

Table = tuple[list[str], list[list[str]]]


@dataclass
class Run:
    """`versions` holds the GPU's name and those of the packages that took part."""

    versions: dict[str, str]
    card: Card
    cells: list[Cell] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        cells = [asdict(cell) for cell in self.cells]
        return {"versions": self.versions, "card": self.card._asdict(), "cells": cells}

    @staticmethod
    def from_json(data: Any) -> Run:
        return Run(data["versions"], Card(**data["card"]), [Cell(**c) for c in data["cells"]])

    def by_case(self) -> dict[Case, list[Cell]]:
        cases: dict[Case, list[Cell]] = {}
        for cell in self.cells:
            cases.setdefault(cell.case, []).append(cell)
        return cases

    def facts(self) -> dict[str, str]:
        return self.versions | card_facts(self.card)

    def tables(self) -> Iterator[tuple[str, Table]]:
        """For each case, a title and a row for each token count. Times are in microseconds."""
        for case, cells in self.by_case().items():
            names = list(dict.fromkeys(name for cell in cells for name in cell.times))
            rows = [
                [
                    str(cell.tokens),
                    *(f"{cell.times[name]:.1f}" if name in cell.times else "" for name in names),
                    f"{cell.ratio:.2f}",
                    f"{cell.floor / cell.times['triton']:.0%}",
                    f"{cell.errors['triton'] / cell.errors[cell.best_peer]:.2f}",
                ]
                for cell in cells
            ]
            header = ["tokens", *names, "peer / ours", "of floor", "error / peer's"]
            yield f"{case}: geometric mean {mean_ratio(cells):.2f}", (header, rows)


def save_json(run: Any, path: Path | None) -> None:
    """Called after each cell, so that a run that is cut short leaves its results."""
    if path:
        path.write_text(json.dumps(run.to_json(), indent=1) + "\n")


@functools.cache
def version_of(package: str) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):  # the search below is slow
        return importlib.metadata.version(package)
    if distributions := importlib.metadata.packages_distributions().get(package):
        return importlib.metadata.version(distributions[0])
    return str(getattr(sys.modules.get(package), "__version__", "unknown"))


def card_facts(card: Card) -> dict[str, str]:
    rates = (f"{rate / 1e6:.0f}" for rate in (card.rate_16_bit, card.rate_8_bit))
    return {
        "bandwidth": f"{card.bandwidth / 1e6:.2f} TB/s",
        "matrix rate": "{} TFLOP/s in bfloat16, {} in 8 bits".format(*rates),
    }


def mean_ratio(cells: list[Cell]) -> float:
    return statistics.geometric_mean(cell.ratio for cell in cells)


def draw_chart(run: Run, path: Path) -> None:
    """Bars of the best peer's time over ours, for the cases that have the first one's tokens."""
    figure = require("matplotlib.figure", "the chart").Figure((9, 3.4), layout="constrained")
    cases = run.by_case()
    tokens = [cell.tokens for cell in next(iter(cases.values()))]
    cases = {case: cells for case, cells in cases.items() if [c.tokens for c in cells] == tokens}
    axes, width = figure.subplots(), 0.85 / len(tokens)
    colours = require("matplotlib", "the chart").colormaps["Blues"]
    for index, count in enumerate(tokens):
        places = [place + (index + 0.5) * width - 0.425 for place in range(len(cases))]
        ratios = [cells[index].ratio for cells in cases.values()]
        colour = colours(0.35 + 0.6 * index / len(tokens))
        axes.bar(places, ratios, width, label=f"{count} token{'s' * (count > 1)}", color=colour)
    axes.axhline(1, color="black", linewidth=0.8)
    labels = [f"{case.scheme}\nF={case.ffn}\nmean {mean_ratio(c):.2f}" for case, c in cases.items()]
    axes.set_xticks(range(len(cases)), labels)
    axes.set_ylabel("best peer's time / glulam's")
    subject = "Experts" if all(case.experts for case in cases) else "A gated MLP"
    axes.set_title(f"{subject} on the Triton backend, {run.versions['GPU']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(tokens), frameon=False)
    figure.savefig(path, dpi=110)
