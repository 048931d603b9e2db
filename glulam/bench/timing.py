"""Timing from CUDA graphs, and the card's own limits."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from glulam.runtime.replay import without_collection

K = TypeVar("K")

_LEAST_CALLS = 8
_LEAST_MICROSECONDS = 3000.0


def copies_past_l2(weight_bytes: int) -> int:
    """How many copies of the weights a graph must walk, so that none is ever found in L2."""
    return max(2, -(-6 * torch.cuda.get_device_properties().L2_cache_size // weight_bytes))


class Replay:
    """Calls, one after another, as a CUDA graph. `result` is what the last one returns."""

    def __init__(self, calls: Sequence[Callable[[], torch.Tensor]]) -> None:
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), torch.no_grad(), without_collection():
            for call in calls:
                call()
            stream.synchronize()
            start = time.perf_counter()
            calls[0]()
            stream.synchronize()
            short = time.perf_counter() - start < 1e-3  # then a graph's own launch would show
            self._calls = list(calls) * (-(-_LEAST_CALLS // len(calls)) if short else 1)
            self._graph.capture_begin(capture_error_mode="thread_local")
            try:
                for call in self._calls:
                    self.result = call()
            finally:
                self._graph.capture_end()
        self.result.fill_(torch.nan)  # so that a kernel that writes nothing cannot pass the check
        self._replays = 1
        self._replays = max(1, round(_LEAST_MICROSECONDS / (self.time() * len(self._calls))))

    def time(self) -> float:
        """Microseconds a call. An untimed replay first fills the queue."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._graph.replay()
        start.record()
        for _ in range(self._replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / (self._replays * len(self._calls))


def time_in_turns(
    replays: Mapping[K, Replay], rounds: int = 15, outclassed: float = math.inf
) -> dict[K, float]:
    """The median of each one's rounds. The order is shuffled, as one's heat slows the next.

    One that takes over `outclassed` times as long as the fastest has only three rounds.
    """
    names, order = list(replays), random.Random(0)
    times: dict[K, list[float]] = {name: [] for name in names}
    for done in range(rounds):
        if done == 3 and outclassed < math.inf:
            fastest = min(map(min, times.values()))
            names = [name for name in names if min(times[name]) <= outclassed * fastest]
        for name in order.sample(names, len(names)):
            times[name].append(replays[name].time())
    return {name: statistics.median(values) for name, values in times.items()}


class Card(NamedTuple):
    """Measured rates, each for a microsecond: bytes moved, and 16- and 8-bit operations."""

    bandwidth: float
    rate_16_bit: float
    rate_8_bit: float


def measure_card() -> Card:
    """The rates of a plain elementwise pass, and of cuBLAS on large random matrices."""
    size = 8192
    a, b = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    stream = torch.randn(4 * size * size, device="cuda", dtype=torch.bfloat16)
    calls: dict[str, Callable[[], torch.Tensor]] = {"pass": stream.neg, "16": lambda: a @ b.T}
    if torch.cuda.get_device_capability() >= (8, 9):
        c, d, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), a.new_ones(()).float()
        calls["8"] = lambda: torch._scaled_mm(c, d.T, one, one, None, None, a.dtype, True)
    times = time_in_turns({name: Replay([call]) for name, call in calls.items()}, rounds=3)
    rates = (2 * size**3 / taken for taken in (times["16"], times.get("8", times["16"] / 2)))
    return Card(2 * stream.nbytes / times["pass"], *rates)
