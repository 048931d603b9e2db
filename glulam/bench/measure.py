"""Timing an MLP or experts: each contender is checked, then all are timed in turns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from glulam.bench.cases import FLOAT, Block, Case, bits_of
from glulam.bench.contenders import OURS, UNQUANTIZED, absence, contenders_in, functions_of
from glulam.bench.experts import Experts
from glulam.bench.rehearsal import Trial
from glulam.bench.timing import Card, Replay, copies_past_l2, time_in_turns
from glulam.bench.workers import cause_of
from glulam.errors import EngineError

_ERROR_LIMITS = {FLOAT: 0.01, "int8": 0.05, "int8_weight_only": 0.025}
_FP8_ERROR_LIMIT = 0.08
_PEERS_ALLOWANCE = 0.01
"""A peer that rounds more often than we do is not wrong, and must not be lost for it."""

_MANY_TOKENS = 512
"""Above this a call reads every expert, so more than two routings would only take longer."""


@dataclass(frozen=True)
class Cell:
    """One case at one token count: each contender's microseconds and its relative error."""

    scheme: str
    hidden: int
    ffn: int
    tokens: int
    floor: float
    times: dict[str, float]
    errors: dict[str, float]
    experts: int = 0
    top_k: int = 1
    skewed: bool = False

    @property
    def case(self) -> Case:
        return Case(self.scheme, self.ffn, self.hidden, (), self.experts, self.top_k, self.skewed)

    @property
    def best_peer(self) -> str | None:
        peers = (name for name in self.times if name not in OURS)
        return min(peers, key=lambda name: (name == UNQUANTIZED, self.times[name]), default=None)

    @property
    def ratio(self) -> float | None:
        """The best peer's time over the Triton backend's."""
        return self.times[self.best_peer] / self.times["triton"] if self.best_peer else None


def measure(
    block: Block | Experts,
    card: Card,
    skip: Collection[str],
    fatal: Mapping[Trial, str],
    note: Callable[[str], None],
) -> Iterator[Cell]:
    """Time a case at each token count. A peer that is absent, fails or is wrong gets a note."""

    @contextmanager
    def or_left_out(name: str, where: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name in OURS:
                raise
            note(f"{name} is left out of {where}: {cause_of(name, error)}")

    case, contenders = block.case, {}
    for name in contenders_in(case, skip):
        deaths = [fatal.get(Trial.of(case, name, tokens)) for tokens in case.tokens]
        if cause := absence(name, block):
            note(f"{name} is left out: {cause}")
        elif name not in OURS and (cause := next(filter(None, deaths), None)):
            note(f"{name} is left out of {case}: {cause}")
        else:
            with or_left_out(name, str(case)):
                contenders[name] = functions_of(name, block, copies_past_l2(case.weight_bytes))
    for tokens in case.tokens:
        x, first = block.x[:tokens].clone(), -2 if case.experts and tokens > _MANY_TOKENS else 0
        expected, replays, errors = block.reference(x), {}, {}
        for name, functions in contenders.items():
            with or_left_out(name, f"{case} at {tokens} tokens"):
                replay = Replay([partial(function, x) for function in functions[first:]])
                allowance = _PEERS_ALLOWANCE * (name not in OURS)
                errors[name] = checked_error(case, replay.result, expected, allowance)
                replays[name] = replay
        times, floor = time_in_turns(replays, outclassed=5), _floor(block, tokens, card)
        routing = case.experts, case.top_k, case.skewed
        yield Cell(case.scheme, case.hidden, case.ffn, tokens, floor, times, errors, *routing)
        del replays, replay
        torch.cuda.empty_cache()


def _floor(block: Block | Experts, tokens: int, card: Card) -> float:
    """The microseconds of reading the weights, or of the products."""
    case = block.case
    wide = case.scheme in (FLOAT, "mxfp8") or case.scheme.endswith("weight_only")
    rate = card.rate_16_bit if wide else card.rate_8_bit
    read = case.weight_bytes * (block.experts_used(tokens) if isinstance(block, Experts) else 1)
    return max(read / card.bandwidth, 2 * tokens * case.top_k * case.weight_count / rate)


def checked_error(
    case: Case, result: torch.Tensor, expected: torch.Tensor, allowance: float = 0.0
) -> float:
    """The relative error of a result, unless it is more than the scheme explains."""
    error = float((result - expected).norm() / expected.norm())
    scheme = case.scheme if bits_of(case.scheme) == 8 else FLOAT
    if not error <= _ERROR_LIMITS.get(scheme, _FP8_ERROR_LIMIT) + allowance:
        raise EngineError(f"the result is wrong by {error:.3g} in {case}")
    return error
