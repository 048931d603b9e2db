"""`glulam bench`: our backends against their peers, on this GPU."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from glulam.bench.cases import EXPERTS, FLOAT, SUITES
from glulam.bench.chart import draw_chart
from glulam.bench.contenders import FAMILIES
from glulam.bench.decode.cases import CASES, KINDS, MODELS
from glulam.bench.decode.contenders import TRANSFORMERS
from glulam.bench.report import facts_of, tables_of
from glulam.bench.run import Plan, Run
from glulam.cli import options, output
from glulam.cli.text import inert
from glulam.distributed.launch import exiting_on_signals
from glulam.errors import ArgumentError, EngineError, unknown
from glulam.quantization import SCHEMES

_DECODE = "decode"
_BLOCKS = SUITES | {"experts": EXPERTS}
_SUITES = (*_BLOCKS, _DECODE)
_OPTIONAL = (*(name for name in FAMILIES if name not in ("triton", "eager")), TRANSFORMERS)
_LONGEST = 2**18
_OF_BAD_DATA = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError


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
        list[str] | None, typer.Option(help=f"In {_DECODE}, of {', '.join(MODELS)}.")
    ] = None,
    kind: Annotated[
        list[str] | None, typer.Option("--case", help=f"In {_DECODE}, of {', '.join(KINDS)}.")
    ] = None,
    patience: Annotated[
        int, options.count(most=_LONGEST, help="The seconds to wait for a process to compile.")
    ] = 900,
    save: Annotated[Path | None, options.path("--output", help="Write the run as JSON.")] = None,
    show: Annotated[Path | None, options.path(help="Show a saved run, and time nothing.")] = None,
    chart: Annotated[Path | None, options.path(help="Draw it, as .png or .svg.")] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown, with only the best peer.")
    ] = False,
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
    if as_json and markdown:
        raise ArgumentError("choose one of --json and --markdown")
    if show:
        run = _read(show)
    else:
        suites, schemes = suite or ("main", "widened"), scheme or (FLOAT, *SCHEMES)
        if _DECODE not in suites and (model or kind):
            raise ArgumentError(f"--model and --case are for --suite {_DECODE}")
        if set(suites) == {_DECODE} and (hidden or ffn or tokens or chart):
            raise ArgumentError(f"--hidden, --ffn, --tokens and --chart are not for {_DECODE}")
        blocks = dict.fromkeys(
            replace(
                c, hidden=hidden or c.hidden, ffn=ffn or c.ffn, tokens=tuple(tokens or c.tokens)
            )
            for name in suites
            for c in _BLOCKS.get(name, ())
            if c.scheme in schemes
        )
        models, kinds = model or ("1b", "8b"), kind or KINDS
        decoding = [c for c in CASES if _DECODE in suites and c.scheme in schemes]
        decoding = [c for c in decoding if c.model in models and c.kind in kinds]
        workers = min(workers, os.cpu_count() or 1)
        run = _run(Plan(list(blocks), decoding, skip or (), workers, patience, output.note), save)
    if as_json:
        output.print_json(run.to_json())
    else:
        _print(run, markdown)
    if chart:
        if not run.cells:
            raise ArgumentError("--chart draws MLPs or experts, and this run has neither")
        draw_chart(run, chart)
    for result in (x for x in run.results if x.failure and x.name == run.ours and not show):
        raise EngineError(f"{run.ours} failed in {result.case}: {result.failure}")


def _read(path: Path) -> Run:
    try:
        run = Run.from_json(json.loads(path.read_text(encoding="utf-8-sig")))
        facts_of(run), list(tables_of(run))  # which use every field
    except _OF_BAD_DATA as error:
        raise ArgumentError(f"{path} is not what `glulam bench --output` writes") from error
    return run


def _run(plan: Plan, save: Path | None) -> Run:
    if not plan.blocks and not plan.decoding:
        raise ArgumentError("no case of these suites fits --scheme, --model and --case")
    needs_gpu = plan.blocks or any(case.model != "tiny" for case in plan.decoding)
    if needs_gpu and not torch.cuda.is_available():
        raise ArgumentError(
            f"the benchmark needs a CUDA GPU, except for --suite {_DECODE} --model tiny; "
            "--show FILE prints a saved run"
        )
    run = Run.on_this_machine()
    with exiting_on_signals(), closing(plan.fill(run)) as lines:
        for line in lines:
            output.note(line)
            if save:  # after each figure, so that a run that is cut short leaves its results
                save.write_text(json.dumps(run.to_json(), indent=1) + "\n")
    return run


def _print(run: Run, markdown: bool) -> None:
    if markdown:
        _print_markdown(["of this run", ""], facts_of(run).items())
    else:
        output.print_facts(facts_of(run))
    for title, header, rows in tables_of(run, brief=markdown):
        typer.echo(f"\n{inert(title)}" + "\n" * markdown)
        (_print_markdown if markdown else output.print_table)(header, rows)


def _print_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        typer.echo("| " + " | ".join(inert(text).replace("|", r"\|") for text in row) + " |")
