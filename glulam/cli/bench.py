"""`glulam bench`: our backends against their peers, on this GPU."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from glulam._version import __version__
from glulam.bench.cases import EXPERTS, FLOAT, SUITES, Case
from glulam.bench.decode.cases import KINDS, MODELS
from glulam.bench.decode.contenders import TRANSFORMERS
from glulam.bench.decode.report import SUITE, DecodeRun
from glulam.bench.measure import measure, warm_caches
from glulam.bench.report import Run, draw_chart, save_json, version_of
from glulam.bench.timing import measure_card
from glulam.cli import options, output
from glulam.cli.bench_decode import run_decode
from glulam.cli.text import inert
from glulam.errors import ArgumentError, EngineError, unknown
from glulam.quantization import SCHEMES

_OPTIONAL = ("tensorrt", "torch.compile", "Liger", "DeepGEMM", TRANSFORMERS)
_BLOCKS = SUITES | {"experts": EXPERTS}
_SUITES = (*_BLOCKS, SUITE)
_PACKAGES = ("torch", "triton", "tensorrt", "tensorrt_rtx", "liger_kernel", "deep_gemm")
_LONGEST = 2**18


def bench(
    suite: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(_SUITES)}.")] = None,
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
    model: Annotated[
        list[str] | None, typer.Option(help=f"In {SUITE}, of {', '.join(MODELS)}.")
    ] = None,
    kind: Annotated[
        list[str] | None, typer.Option("--case", help=f"In {SUITE}, of {', '.join(KINDS)}.")
    ] = None,
    patience: Annotated[
        int, options.count(most=_LONGEST, help=f"In {SUITE}, the seconds to wait for a contender.")
    ] = 900,
    save: Annotated[Path | None, options.path("--output", help="Write the run as JSON.")] = None,
    show: Annotated[Path | None, options.path(help="Show a saved run, and time nothing.")] = None,
    chart: Annotated[Path | None, options.path(help="Draw it, as .png or .svg.")] = None,
    as_json: output.Json = False,
) -> None:
    """Time an MLP, experts or decoding against the peers. Options with lists may be repeated."""
    for what, given, known in (
        ("suite", suite, _SUITES),
        ("scheme", scheme, (FLOAT, *SCHEMES)),
        ("contender", skip, _OPTIONAL),
        ("model", model, MODELS),
        ("case", kind, KINDS),
    ):
        for name in set(given or ()) - set(known):
            raise unknown(what, name, known)
    run: Run | DecodeRun
    if show:
        run = _read(show)
    elif suite and SUITE in suite:
        if set(suite) != {SUITE} or hidden or ffn or tokens or workers or chart:
            raise ArgumentError(
                f"--suite {SUITE} takes no other suite, and none of --hidden, --ffn, --tokens, "
                "--workers and --chart"
            )
        run = run_decode(model, kind, scheme, skip or [], patience, save)
    elif model or kind:
        raise ArgumentError(f"--model and --case are for --suite {SUITE}")
    else:
        cases = [case for name in suite or ("main", "widened") for case in _BLOCKS[name]]
        cases = [
            replace(
                c, hidden=hidden or c.hidden, ffn=ffn or c.ffn, tokens=tuple(tokens or c.tokens)
            )
            for c in cases
            if not scheme or c.scheme in scheme
        ]
        run = _run(list(dict.fromkeys(cases)), skip or [], workers, save)
    if as_json:
        output.print_json(run.to_json())
    else:
        output.print_facts(run.facts())
        for title, table in run.tables():
            typer.echo(f"\n{inert(title)}")
            output.print_table(*table)
    if chart:
        if not isinstance(run, Run):
            raise ArgumentError("--chart does not draw the suite decode")
        draw_chart(run, chart)
    if isinstance(run, DecodeRun) and not show:
        for result in (x for x in run.results if x.failure and x.name == run.ours):
            raise EngineError(f"{run.ours} failed in {result.case}: {result.failure}")


def _read(path: Path) -> Run | DecodeRun:
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
        run = DecodeRun.from_json(data) if "suite" in data else Run.from_json(data)
        run.facts(), list(run.tables())  # which use every field
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        raise ArgumentError(f"{path} is not what `glulam bench --output` writes") from error
    return run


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
                run.versions[name] = version_of(name)
            save_json(run, save)
            bars.advance(task)
    return run
