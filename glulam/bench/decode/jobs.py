"""What one contender does in its own process: get ready for its cases, and time them."""

from __future__ import annotations

import gc
import os
import time
from typing import Any, NamedTuple

import torch

from glulam.bench.decode.cases import FEW_TOKENS, MODELS, Case, capacity_of
from glulam.bench.decode.contenders import PEER, TRANSFORMERS, Generate, contender
from glulam.bench.workers import cause_of

_PROMPTS = 8
"""A prompt's case gives one token, so it is checked and timed on several."""

_SPARE_BYTES = 3 * 2**30

_READY: dict[Case, Generate] = {}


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


def milliseconds(case: Case) -> float:
    """The wall time of one step, or of one prompt, in a case that this process has prepared."""
    calls, generate = prompts_of(case), _READY[case]

    def taken(count: int) -> float:
        start = time.perf_counter()
        for prompts in calls:
            generate(prompts, count)
        return (time.perf_counter() - start) * 1000 / len(calls)

    if case.kind == "prompt":
        return taken(1)
    return (taken(case.new) - taken(FEW_TOKENS)) / (case.new - FEW_TOKENS)


def prepare(job: Job, device: torch.device) -> dict[Case, Any]:
    """Each case's tokens, or the cause of its failure."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    results: dict[Case, Any] = {}
    try:
        made = contender(job.name, job.cases[0], device)
    except Exception as error:
        return dict.fromkeys(job.cases, cause_of(job.name, error))
    gc.collect()
    for case in job.cases:
        try:
            generate = _READY[case] = made.prepare(case)
            generate(case.prompts(), min(case.new, FEW_TOKENS))  # so that replays are checked
            results[case] = [row for each in prompts_of(case) for row in generate(each, case.new)]
        except Exception as error:
            results[case] = cause_of(job.name, error)
    torch.cuda.empty_cache()
    gc.freeze()  # or a collection of the compiler's objects might fall into a timing
    return results
