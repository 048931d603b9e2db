"""Calling each contender once in another process, before any is timed.

That fills the compilers' caches on disk with all cores, and finds a peer that would crash or hang.
"""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

import torch

from glulam.bench.cases import FLOAT, Case
from glulam.bench.contenders import (
    COMPILED,
    FAMILIES,
    UNQUANTIZED,
    block_of,
    contenders_in,
    family_of,
    functions_of,
)
from glulam.bench.workers import Worker, first_done
from glulam.errors import EngineError, installed
from glulam.generation.sources import usual_device

_CONTEXT_BYTES = 700 * 2**20


class Trial(NamedTuple):
    """One contender at one token count of a case."""

    case: Case
    name: str
    tokens: int

    @staticmethod
    def of(case: Case, name: str, tokens: int) -> Trial:
        """Cells that run the same kernels share a trial."""
        if name == UNQUANTIZED:
            case, name = replace(case, scheme=FLOAT), COMPILED
        return Trial(replace(case, skewed=False), name, tokens)

    @property
    def peak_bytes(self) -> int:
        """An estimate: the seeded weights, the contender's copy, and what passes through them."""
        case = self.case
        if not case.experts:  # quantizing an MLP runs all of its input, in float32
            return 4 * case.weight_count + 16 * max(case.tokens) * (case.hidden + case.ffn)
        rows = self.tokens * case.top_k
        return 4 * case.experts * case.weight_count + 6 * rows * (case.hidden + case.ffn)

    def run(self) -> None:
        torch._inductor.config.compile_threads = 1
        with suppress(Exception):  # it is tried again, and reported, where it is timed
            self._call()
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.synchronize()  # after a kernel's fault this raises, and ends the worker
            torch.cuda.empty_cache()

    def _call(self) -> None:
        block = block_of(self.case, usual_device())
        functions_of(self.name, block)[0](block.x[: self.tokens].clone())


def trials_for(cases: Iterable[Case], skip: Collection[str]) -> list[Trial]:
    """One of each family leads, so that nvcc starts at once. Those that would wait for it trail."""
    trials = dict.fromkeys(
        Trial.of(case, name, tokens)
        for case in cases
        for name, contender in contenders_in(case, {"tensorrt", "eager", *skip}).items()
        if installed(contender.package)
        for tokens in case.tokens
    )
    ordered = sorted(trials, key=lambda x: (FAMILIES.index(family_of(x.name)), -x.tokens))
    leaders = {family_of(trial.name): trial for trial in reversed(ordered)}
    return list(dict.fromkeys([*leaders.values(), *ordered]))


def rehearse(trials: Sequence[Trial], workers: int, patience: float) -> dict[Trial, str]:
    """Run as many at once as the GPU has room for. It gives those that crashed or hung, and how."""
    free = torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else torch.inf
    room, waiting, fatal = free - workers * _CONTEXT_BYTES, list(trials), {}
    idle: list[Worker] = []
    busy: dict[Worker, Trial] = {}
    with ExitStack() as running:
        while waiting or busy:
            for trial in list(waiting):
                wanted = sum(each.peak_bytes for each in (trial, *busy.values()))
                if not busy or (len(busy) < workers and wanted <= room):
                    if not idle:
                        idle.append(Worker())
                        running.callback(idle[0].stop)
                    busy[idle.pop().ask(trial.run, patience)] = trial
                    waiting.remove(trial)
            trial = busy.pop(worker := first_done(busy))
            try:
                worker.answer()
                idle.append(worker)
            except EngineError as error:
                fatal[trial] = str(error)
    return fatal
