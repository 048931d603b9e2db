"""`glulam bench --suite decode`: finding the contenders, and reporting each result as it comes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path

import torch

from glulam._version import __version__
from glulam.backends.tensorrt import api
from glulam.bench.decode.cases import CASES, KINDS
from glulam.bench.decode.contenders import PEER, TRANSFORMERS
from glulam.bench.decode.race import race
from glulam.bench.decode.report import DecodeRun
from glulam.bench.report import save_json, version_of
from glulam.bench.timing import measure_card
from glulam.cli import output
from glulam.distributed.launch import exiting_on_signals
from glulam.errors import ArgumentError, installed
from glulam.generation.sources import usual_device


def run_decode(
    models: Sequence[str] | None,
    kinds: Sequence[str] | None,
    schemes: Sequence[str] | None,
    skip: Collection[str],
    patience: int,
    save: Path | None,
) -> DecodeRun:
    """On a CPU only the tiny model runs, and the torch backend stands in for Triton."""
    gpu, models = torch.cuda.is_available(), models or ("1b", "8b")
    cases = [case for case in CASES if case.model in models and case.kind in (kinds or KINDS)]
    if not (cases := [case for case in cases if not schemes or case.scheme in schemes]):
        raise ArgumentError("no case of decode has that model, kind and scheme")
    if not gpu and set(models) != {"tiny"}:
        raise ArgumentError("the benchmark needs a CUDA GPU, except for --model tiny")
    ours = "triton" if gpu else "torch"
    packages = {ours: ours} | _others(skip, gpu)
    versions = {"GPU": torch.cuda.get_device_name() if gpu else "none", "glulam": __version__}
    versions |= {package: version_of(package) for package in packages.values()}
    run = DecodeRun(versions, measure_card() if gpu else None, ours)
    torch.cuda.empty_cache()
    save_json(run, save)
    results = race(cases, list(packages), usual_device(), patience, output.note)
    with exiting_on_signals(), closing(results):
        for result in results:
            run.results.append(result)
            save_json(run, save)
            outcome = result.failure or f"{result.milliseconds:.3f} ms"
            output.note(f"{result.case}: {result.name}: {outcome}")
    return run


def _others(skip: Collection[str], gpu: bool) -> dict[str, str]:
    """The other contenders that can run here, each with its package."""
    tensorrt, found = api.installed_name() if gpu else None, {}
    for name, package in {PEER: "torch", TRANSFORMERS: TRANSFORMERS, "tensorrt": tensorrt}.items():
        if name in skip:
            continue
        if package and installed(package):
            found[name] = package
        else:
            output.note(f"{name} is left out, as it cannot run here.")
    return found
