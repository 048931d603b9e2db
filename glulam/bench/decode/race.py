"""Running the cases: contenders prepare side by side, are checked, and take turns to be timed."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch

from glulam.bench.decode.cases import MODELS, Case
from glulam.bench.decode.contenders import takes_part
from glulam.bench.decode.reference import checked_shortfall
from glulam.bench.decode.workers import Job, Worker, prompts_of
from glulam.errors import EngineError

_ROUNDS = 3
_REFERENCE_BYTES = 8 * 2**30
_SMALL_BYTES = range(2**30, 2**32)
"""Weights that are worth a process for each input shape, and of which a card holds many copies."""


class Result(NamedTuple):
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
        for case in (case for case in cases if takes_part(name, case)):
            divided = name != "tensorrt" and MODELS[case.model].weight_bytes in _SMALL_BYTES
            shape = (case.batch, case.prompt) if divided else None
            groups.setdefault((name, case.model, case.scheme, shape), []).append(case)
    return [Job(name, tuple(own)) for (name, *_), own in groups.items()]


def waves_of(jobs: Sequence[Job], room: float) -> list[list[Job]]:
    """The jobs that run together. Each joins the first wave of its model that has room for it."""
    waves: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: (job.cases[0].model, job.cases[0].scheme)):
        own = (wave for wave in waves if wave[0].cases[0].model == job.cases[0].model)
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
) -> Generator[Result, None, None]:
    """Each result as soon as it is known. A wave has `patience` seconds to get ready."""
    room = torch.cuda.mem_get_info()[0] - _REFERENCE_BYTES if device.type == "cuda" else torch.inf
    for wave in waves_of(jobs_for(cases, names), room):
        with ExitStack() as running:
            workers = []
            for job in wave:
                workers.append(Worker(job, device))
                running.callback(workers[-1].stop)
            prepared = dict(_prepared(workers, patience, say))
            for case in cases:
                tokens = {worker: own[case] for worker, own in prepared.items() if case in own}
                yield from _time(case, tokens, device)


def _prepared(
    workers: Sequence[Worker], patience: float, say: Callable[[str], None]
) -> Iterator[tuple[Worker, dict[Case, Any]]]:
    """Each worker with its tokens for each case, or the cause of a failure in their place."""
    start, waiting = time.monotonic(), {worker.pipe: worker for worker in workers}
    while waiting and (pipes := wait(waiting, max(0, start + patience - time.monotonic()))):
        for worker in [waiting.pop(pipe) for pipe in list(waiting) if pipe in pipes]:
            try:
                yield worker, worker.answer()
            except EngineError as error:
                yield worker, dict.fromkeys(worker.job.cases, str(error))
            job, seconds = worker.job, time.monotonic() - start
            say(f"{job.cases[0]}: {job.name} reports after {seconds:.0f} s")
    for worker in waiting.values():
        worker.stop()
        yield worker, dict.fromkeys(worker.job.cases, f"it was not ready after {patience:g} s")


def _time(case: Case, tokens: dict[Worker, Any], device: torch.device) -> Iterator[Result]:
    """The order of the turns is shuffled, as one's heat slows the next."""
    prompts, shortfalls = [row for each in prompts_of(case) for row in each], {}
    for worker, given in tokens.items():
        try:
            if isinstance(given, str):
                raise EngineError(given)
            shortfalls[worker] = checked_shortfall(case, prompts, given, device)
        except (EngineError, torch.OutOfMemoryError) as error:
            yield Result(case, worker.job.name, failure=str(error))
    torch.cuda.empty_cache()
    times: dict[Worker, list[float]] = {worker: [] for worker in shortfalls}
    order = random.Random(0)
    for _ in range(_ROUNDS):
        for worker in order.sample(list(times), len(times)):
            try:
                times[worker].append(worker.answer(case))
            except EngineError as error:
                del times[worker]
                yield Result(case, worker.job.name, failure=str(error))
    for worker, own in times.items():
        yield Result(case, worker.job.name, statistics.median(own), shortfalls[worker])
