"""`glulam bench`: our backends against their peers, on this GPU."""

import functools
import importlib.metadata
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from glulam._version import __version__
from glulam.bench.cases import FLOAT, SUITES, Case
from glulam.bench.measure import measure, warm_caches
from glulam.bench.report import Run, draw_chart
from glulam.bench.timing import measure_card
from glulam.cli import options, output
from glulam.cli.text import inert
from glulam.errors import ArgumentError, unknown
from glulam.quantization import SCHEMES

_OPTIONAL = ("tensorrt", "torch.compile", "Liger", "DeepGEMM")
_PACKAGES = ("torch", "triton", "tensorrt", "tensorrt_rtx", "liger_kernel", "deep_gemm")
_LONGEST = 2**18


def bench(
    suite: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(SUITES)}.")] = None,
    scheme: Annotated[list[str] | None, typer.Option(help="Only these schemes.")] = None,
    hidden: Annotated[int | None, options.count(most=_LONGEST, help="Another hidden size.")] = None,
    ffn: Annotated[int | None, options.count(most=_LONGEST, help="Another FFN size.")] = None,
    tokens: Annotated[
        list[int] | None, options.count(most=_LONGEST, help="Other token counts.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(_OPTIONAL)}.")] = None,
    workers: Annotated[
        int, typer.Option(min=0, max=options.MOST_WORKERS, help="Processes that compile first.")
    ] = 0,
    save: Annotated[Path | None, options.path("--output", help="Write the run as JSON.")] = None,
    show: Annotated[Path | None, options.path(help="Show a saved run, and time nothing.")] = None,
    chart: Annotated[Path | None, options.path(help="Draw it, as .png or .svg.")] = None,
    as_json: output.Json = False,
) -> None:
    """Time a gated MLP on our backends and on their peers. Options with lists may be repeated."""
    for kind, given, known in (
        ("suite", suite, SUITES),
        ("scheme", scheme, (FLOAT, *SCHEMES)),
        ("contender", skip, _OPTIONAL),
    ):
        for name in set(given or ()) - set(known):
            raise unknown(kind, name, known)
    cases = [case for name in suite or ("main", "widened") for case in SUITES[name]]
    cases = [
        replace(c, hidden=hidden or c.hidden, ffn=ffn or c.ffn, tokens=tuple(tokens or c.tokens))
        for c in cases
        if not scheme or c.scheme in scheme
    ]
    run = Run.read(show) if show else _run(list(dict.fromkeys(cases)), skip or [], workers, save)
    if as_json:
        output.print_json(run.to_json())
    else:
        output.print_facts(run.facts())
        for title, table in run.tables():
            typer.echo(f"\n{inert(title)}")
            output.print_table(*table)
    if chart:
        draw_chart(run, chart)


def _run(cases: list[Case], skip: list[str], workers: int, save: Path | None) -> Run:
    if not torch.cuda.is_available():
        raise ArgumentError("the benchmark needs a CUDA GPU; --show FILE prints a saved run")
    if not cases:
        raise ArgumentError("no case of these suites has that scheme; add --suite widened")
    if workers:
        with output.working("compiling"):
            warm_caches(cases, skip, min(workers, os.cpu_count() or 1))
    run = Run({"GPU": torch.cuda.get_device_name(), "glulam": __version__}, measure_card())
    with output.progress() as bars:
        task = bars.add_task("timing", total=sum(len(case.tokens) for case in cases))
        for cell in (cell for case in cases for cell in measure(case, run.card, skip)):
            run.cells.append(cell)
            for name in filter(sys.modules.__contains__, _PACKAGES):
                run.versions[name] = _version(name)
            if save:  # after each cell, so that a run that is cut short leaves its results
                save.write_text(json.dumps(run.to_json(), indent=1) + "\n")
            bars.advance(task)
    return run


@functools.cache
def _version(name: str) -> str:
    distributions = importlib.metadata.packages_distributions().get(name)
    if distributions:
        return importlib.metadata.version(distributions[0])
    return str(getattr(sys.modules[name], "__version__", "unknown"))
