"""Running the cases: contenders prepare side by side, are checked, and take turns to be timed."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from glulam.bench.decode.cases import MODELS, Case
from glulam.bench.decode.contenders import takes_part
from glulam.bench.decode.jobs import Job, milliseconds, prepare, prompts_of
from glulam.bench.decode.reference import checked_shortfall
from glulam.bench.workers import Worker, first_done
from glulam.errors import EngineError

_ROUNDS, _TURN_SECONDS = 3, 120
_REFERENCE_BYTES = 8 * 2**30
_SMALL_BYTES = range(2**30, 2**32)
"""Weights that are worth a process for each input shape, and of which a card holds many copies."""


@dataclass(frozen=True)
class Result:
    """One contender in one case: its median time and how its tokens did, or why it has none."""

    case: Case
    name: str
    milliseconds: float | None = None
    shortfall: float | None = None
    failure: str | None = None


def jobs_for(cases: Sequence[Case], names: Sequence[str]) -> list[Job]:
    """In the order of `names`. TensorRT builds every shape at once, so it is never divided."""
    groups: dict[tuple[Any, ...], list[Case]] = {}
    for name in names:
        for case in filter(partial(takes_part, name), cases):
            divided = name != "tensorrt" and MODELS[case.model].weight_bytes in _SMALL_BYTES
            shape = (case.batch, case.prompt) if divided else None
            groups.setdefault((name, case.model, case.scheme, shape), []).append(case)
    return [Job(name, tuple(own)) for (name, *_), own in groups.items()]


def waves_of(jobs: Sequence[Job], room: float, workers: int = 0) -> list[list[Job]]:
    """The jobs that run together. Each joins the first wave of its model that has room for it."""
    waves: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: (job.cases[0].model, job.cases[0].scheme)):
        own = [wave for wave in waves if wave[0].cases[0].model == job.cases[0].model]
        own = [wave for wave in own if not workers or len(wave) < workers]
        wave = next((x for x in own if sum(j.peak_bytes for j in (*x, job)) <= room), None)
        if wave is None:
            waves.append(wave := [])
        wave.append(job)
    return waves


def race(
    cases: Sequence[Case],
    names: Sequence[str],
    device: torch.device,
    patience: float,
    say: Callable[[str], None],
    workers: int = 0,
) -> Generator[Result, None, None]:
    """Each result as soon as it is known. A wave has `patience` seconds to get ready."""
    room = torch.cuda.mem_get_info()[0] - _REFERENCE_BYTES if device.type == "cuda" else torch.inf
    for wave in waves_of(jobs_for(cases, names), room, workers):
        with ExitStack() as running:
            jobs = {}
            for job in wave:
                running.callback((worker := Worker()).stop)
                jobs[worker.ask(partial(prepare, job, device), patience)] = job
            prepared = dict(_prepared(jobs, say))
            for case in cases:
                tokens = {worker: own[case] for worker, own in prepared.items() if case in own}
                yield from _time(case, jobs, tokens, device)


def _prepared(
    jobs: Mapping[Worker, Job], say: Callable[[str], None]
) -> Iterator[tuple[Worker, dict[Case, Any]]]:
    """Each worker with its tokens for each case, or the cause of a failure in their place."""
    start, waiting = time.monotonic(), dict(jobs)
    while waiting:
        job = waiting.pop(worker := first_done(waiting))
        try:
            yield worker, worker.answer()
        except EngineError as error:
            yield worker, dict.fromkeys(job.cases, str(error))
        say(f"{job.cases[0]}: {job.name} reports after {time.monotonic() - start:.0f} s")


def _time(
    case: Case, jobs: Mapping[Worker, Job], tokens: Mapping[Worker, Any], device: torch.device
) -> Iterator[Result]:
    """The order of the turns is shuffled, as one's heat slows the next."""
    prompts, shortfalls = [row for each in prompts_of(case) for row in each], {}
    for worker, given in tokens.items():
        try:
            if isinstance(given, str):
                raise EngineError(given)
            shortfalls[worker] = checked_shortfall(case, prompts, given, device)
        except (EngineError, torch.OutOfMemoryError) as error:
            yield Result(case, jobs[worker].name, failure=str(error))
    torch.cuda.empty_cache()
    times: dict[Worker, list[float]] = {worker: [] for worker in shortfalls}
    order, turn = random.Random(0), partial(milliseconds, case)
    for _ in range(_ROUNDS):
        for worker in order.sample(list(times), len(times)):
            try:
                times[worker].append(worker.ask(turn, _TURN_SECONDS).answer())
            except EngineError as error:
                del times[worker]
                yield Result(case, jobs[worker].name, failure=str(error))
    for worker, own in times.items():
        yield Result(case, jobs[worker].name, statistics.median(own), shortfalls[worker])
