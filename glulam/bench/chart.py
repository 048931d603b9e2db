"""A run's MLPs, or else its experts, as a chart."""

from __future__ import annotations

from pathlib import Path

from glulam.bench.report import grouped, mean_ratio
from glulam.bench.run import Run
from glulam.errors import require


def draw_chart(run: Run, path: Path) -> None:
    """Bars of the best peer's time over ours, for the cases that have the first one's tokens."""
    figure = require("matplotlib.figure", "the chart").Figure((9, 3.4), layout="constrained")
    mlps = [cell for cell in run.cells if not cell.experts]
    cases = grouped(mlps or run.cells, lambda cell: cell.case)
    tokens = [cell.tokens for cell in next(iter(cases.values()))]
    cases = {case: cells for case, cells in cases.items() if [c.tokens for c in cells] == tokens}
    axes, width = figure.subplots(), 0.85 / len(tokens)
    colours = require("matplotlib", "the chart").colormaps["Blues"]
    for index, count in enumerate(tokens):
        places = [place + (index + 0.5) * width - 0.425 for place in range(len(cases))]
        ratios = [cells[index].ratio or 0 for cells in cases.values()]
        colour = colours(0.35 + 0.6 * index / len(tokens))
        axes.bar(places, ratios, width, label=f"{count} token{'s' * (count > 1)}", color=colour)
    axes.axhline(1, color="black", linewidth=0.8)
    labels = [
        f"{case.scheme}\nF={case.ffn}\nmean {mean_ratio(cells)}" + "\nskewed" * case.skewed
        for case, cells in cases.items()
    ]
    axes.set_xticks(range(len(cases)), labels)
    axes.set_ylabel("best peer's time / glulam's")
    subject = "A gated MLP" if mlps else "Experts"
    axes.set_title(f"{subject} on the Triton backend, {run.versions['GPU']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(tokens), frameon=False)
    figure.savefig(path, dpi=110)
