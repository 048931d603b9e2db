"""Running the benchmark: each contender is checked, then all are timed in turns."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from glulam import logger
from glulam.backends.choice import tensorrt_runs
from glulam.bench.cases import FLOAT, Block, Case, bits_of, make_block
from glulam.bench.experts import Experts, make_experts
from glulam.bench.peers import peer_weights, peers_for
from glulam.bench.timing import Card, Replay, copies_past_l2, time_in_turns
from glulam.builder import build
from glulam.errors import EngineError
from glulam.runtime.engine import Engine
from glulam.runtime.storage.plan import load_program, serialize

OURS = ("triton", "tensorrt")

_ERROR_LIMITS = {FLOAT: 0.01, "int8": 0.05, "int8_weight_only": 0.025}
_FP8_ERROR_LIMIT = 0.08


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
    def best_peer(self) -> str:
        return min((name for name in self.times if name not in OURS), key=self.times.__getitem__)

    @property
    def ratio(self) -> float:
        """The best peer's time over the Triton backend's."""
        return self.times[self.best_peer] / self.times["triton"]


def _made(case: Case) -> Block | Experts:
    return (make_experts if case.experts else make_block)(case, torch.device("cuda"))


def _contenders(
    case: Case, block: Block | Experts, skip: Collection[str], copies: int
) -> dict[str, list[Callable[[torch.Tensor], torch.Tensor]]]:
    """For each contender, one function for each copy of the weights, or for each routing."""
    if isinstance(block, Experts):
        return block.contenders(skip)
    found: dict[str, list[Callable[[torch.Tensor], torch.Tensor]]] = {}
    dtypes = {parameter.dtype for parameter in block.layer.parameters()}
    for backend in OURS:
        if backend in skip or (backend == "tensorrt" and not tensorrt_runs(dtypes)):
            continue
        first = build(block.layer, max(case.tokens), backend)
        found[backend] = [first, *(_another(first, block) for _ in range(copies - 1))]
    weights = [peer_weights(case, block) for _ in range(copies)]
    for name, peer in peers_for(case.scheme).items():
        if name not in skip:
            found[name] = [partial(lambda f, w, x: f(x, *w), peer, copy) for copy in weights]
    return found


def _another(engine: Engine, block: Block) -> Engine:
    if engine.backend != "tensorrt":
        return build(block.layer, engine.max_tokens, engine.backend)
    program = engine._program
    copy = load_program(serialize(program), program.description)
    return Engine(copy, engine.mapping, signature=engine._signature)


def _compile(skip: Collection[str], case: Case) -> None:
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    block = _made(case)
    for function, *_ in _contenders(case, block, {"tensorrt", *skip}, copies=1).values():
        with torch.no_grad(), suppress(Exception):  # `measure` reports what does not run
            function(block.x)
    del block
    torch.cuda.empty_cache()


def warm_caches(cases: Sequence[Case], skip: Collection[str], workers: int) -> None:
    """Compile every cell's kernels in other processes, into the caches on disk."""
    cells = [replace(case, tokens=(tokens,)) for case in cases for tokens in case.tokens]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(_compile, skip), cells))


def measure(case: Case, card: Card, skip: Collection[str] = ()) -> Iterator[Cell]:
    """Time one case at each of its token counts. A peer that fails or is wrong is left out."""
    block = _made(case)
    contenders = _contenders(case, block, skip, copies_past_l2(case.weight_bytes))
    wide = case.scheme in (FLOAT, "mxfp8") or case.scheme.endswith("weight_only")
    rate = card.rate_16_bit if wide else card.rate_8_bit
    for tokens in case.tokens:
        x = block.x[:tokens].clone()
        expected, replays, errors = block.reference(x), {}, {}
        for name, functions in contenders.items():
            try:
                replay = Replay([partial(function, x) for function in functions])
                errors[name] = checked_error(case, replay.result, expected)
                replays[name] = replay
            except Exception as error:
                if name in OURS:
                    raise
                logger.warning("%s is left out of %s at %d tokens: %s", name, case, tokens, error)
        read = case.weight_bytes * (block.experts_used(tokens) if isinstance(block, Experts) else 1)
        floor = max(read / card.bandwidth, 2 * tokens * case.top_k * case.weight_count / rate)
        times, routing = time_in_turns(replays), (case.experts, case.top_k, case.skewed)
        yield Cell(case.scheme, case.hidden, case.ffn, tokens, floor, times, errors, *routing)
        del replays, replay
        torch.cuda.empty_cache()


def checked_error(case: Case, result: torch.Tensor, expected: torch.Tensor) -> float:
    """The relative error of a result, unless it is more than the scheme explains."""
    error = float((result - expected).norm() / expected.norm())
    scheme = case.scheme if bits_of(case.scheme) == 8 else FLOAT
    if not error <= _ERROR_LIMITS.get(scheme, _FP8_ERROR_LIMIT):
        raise EngineError(f"the result is wrong by {error:.3g} in {case}")
    return error
