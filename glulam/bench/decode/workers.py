"""A contender in a process of its own, so that all compile at once and a crash ends only one."""

from __future__ import annotations

import gc
import multiprocessing
import os
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from glulam import logger
from glulam.bench.decode.cases import FEW_TOKENS, MODELS, Case, capacity_of
from glulam.bench.decode.contenders import PEER, TRANSFORMERS, Generate, contender
from glulam.errors import EngineError

_PROMPTS = 8
"""A prompt's case gives one token, so it is checked and timed on several."""

_SPARE_BYTES = 3 * 2**30
_TURN_SECONDS = 120


class Job(NamedTuple):
    """One contender's cases, all of one model and one scheme."""

    name: str
    cases: tuple[Case, ...]

    @property
    def peak_bytes(self) -> int:
        """An estimate. Our build holds the model and the engine's copy of it."""
        model, (slots, positions) = MODELS[self.cases[0].model], capacity_of(self.cases[0].model)
        if self.name in (PEER, TRANSFORMERS):
            return model.weight_bytes + _SPARE_BYTES
        cache = slots * positions * model.cache_bytes_a_token
        return model.weight_bytes + max(model.weight_bytes, cache) + _SPARE_BYTES


def prompts_of(case: Case) -> list[list[list[int]]]:
    """Those of each call."""
    return [case.prompts(seed) for seed in range(_PROMPTS if case.kind == "prompt" else 1)]


def milliseconds(case: Case, generate: Generate) -> float:
    """The wall time of one step, or of one prompt."""
    calls = prompts_of(case)

    def taken(count: int) -> float:
        start = time.perf_counter()
        for prompts in calls:
            generate(prompts, count)
        return (time.perf_counter() - start) * 1000 / len(calls)

    if case.kind == "prompt":
        return taken(1)
    return (taken(case.new) - taken(FEW_TOKENS)) / (case.new - FEW_TOKENS)


def _serve(pipe: Connection, job: Job, device: torch.device) -> None:
    """Send each case's tokens or the cause of its failure, and then time the cases asked for."""
    os.dup2(2, 1)  # the command's stdout is for its results
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    multiprocessing.set_start_method("fork", force=True)  # whose locks a kill does not leak
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    ready: dict[Case, Generate] = {}
    results: dict[Case, Any] = {}
    try:
        made = contender(job.name, job.cases[0], device)
    except Exception as error:
        pipe.send(dict.fromkeys(job.cases, _cause(job, error)))
        return
    gc.collect()
    for case in job.cases:
        try:
            generate = ready[case] = made.prepare(case)
            generate(case.prompts(), min(case.new, FEW_TOKENS))  # so that replays are checked
            results[case] = [row for each in prompts_of(case) for row in generate(each, case.new)]
        except Exception as error:
            results[case] = _cause(job, error)
    torch.cuda.empty_cache()
    gc.freeze()  # or a collection of the compiler's objects might fall into a timing
    pipe.send(results)
    while case := pipe.recv():
        pipe.send(milliseconds(case, ready[case]))


def _cause(job: Job, error: Exception) -> str:
    logger.warning("%s failed", job.name, exc_info=error)
    return f"{type(error).__name__}: {error}"[:300]


class Worker:
    """`pipe` has something to read once the job is prepared, or has crashed."""

    def __init__(self, job: Job, device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")
        self.job, (self.pipe, other_end) = job, context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, job, device))
        self._process.start()
        other_end.close()

    def answer(self, request: Case | None = None) -> Any:
        try:
            if request:
                self.pipe.send(request)
            if self.pipe.poll(_TURN_SECONDS):
                return self.pipe.recv()
            cause = f"it gave no answer in {_TURN_SECONDS} s"
        except (EOFError, OSError):
            self._process.join(5)
            cause = f"its process ended with status {self._process.exitcode}"
        self.stop()
        raise EngineError(cause)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
