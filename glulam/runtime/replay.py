"""A call as a CUDA graph, for calls where launching the kernels takes longer than running them."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch

from glulam.runtime.graph_copy import GraphCopy

Function: TypeAlias = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]

_MOST_GRAPHS, _MOST_BYTES = 64, 1 << 29
"""What `Replays` may hold: graphs, and the bytes of their inputs and outputs."""


@contextmanager
def without_collection() -> Iterator[None]:
    """Hold off the garbage collector: freeing an old CUDA graph would spoil a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class _Scratch:
    """The memory that all graphs replayed on one stream share, since they never overlap."""

    _all: ClassVar[MutableMapping[Any, _Scratch]] = weakref.WeakValueDictionary()
    making = threading.RLock()

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.Lock()
        self.pool, self.side_stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None  # a pool lives only as long as a graph of it
        self._buffers: MutableMapping[Any, torch.Tensor] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, device: torch.device) -> _Scratch:
        key = device, stream_of(device.index)
        scratch = cls._all[key] = cls._all.get(key) or cls(device)
        return scratch

    @contextmanager
    def capturing(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(self.side_stream), without_collection():
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()
        graph.instantiate()
        self.graph = self.graph or graph

    def holding(self, position: int, x: torch.Tensor) -> torch.Tensor:
        """A copy of the input at this position, in a buffer that other graphs may share."""
        key = position, x.shape, x.dtype
        if (buffer := self._buffers.get(key)) is None:
            buffer = self._buffers[key] = torch.empty(x.shape, dtype=x.dtype, device=self.device)
        return buffer.copy_(x)


def stream_of(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


class Replay(NamedTuple):
    """A graph, with each of its inputs and outputs and the copy that fills or empties it.

    A call copies in and out while it holds the stream's lock, so graphs may share memory, and
    threads may share an engine.
    """

    graph: torch.cuda.CUDAGraph
    inputs: tuple[tuple[torch.Tensor, GraphCopy], ...]
    outputs: tuple[tuple[torch.Tensor, GraphCopy], ...]
    scratch: _Scratch

    def run(self, xs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        graph, inputs, outputs, scratch = self
        xs, ys, missed = list(map(_plain, xs)), [], []
        with scratch.lock:
            for x, (static, copy) in zip(xs, inputs, strict=True):
                if not copy.aim(static, x):
                    static.copy_(x)
            for static, copy in outputs:
                ys.append(y := torch.empty_like(static))
                if not copy.aim(y, static):
                    missed.append((y, static))
            graph.replay()
            for y, static in missed:
                y.copy_(static)
        return ys

    def first_rows(self, count: int) -> Replay:
        """The same graph, for inputs and results that are this long."""
        with torch.inference_mode(False):
            inputs = tuple((x[:count], copy) for x, copy in self.inputs)
            outputs = tuple((y[:count], copy) for y, copy in self.outputs)
        return self._replace(inputs=inputs, outputs=outputs)


def _plain(x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy of it if its memory does not simply list its values."""
    if type(x) is torch.Tensor and x.is_contiguous() and not x.is_neg():
        return x
    return torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


def capture(function: Function, xs: Sequence[torch.Tensor]) -> tuple[Replay | None, list[Any]]:
    """The graph of `function` on the current stream, and its results for `xs`.

    The function runs once, since that compiles kernels and starts NCCL, which cannot be captured.
    There is no graph if a result is empty, as CUDA has no empty copy.
    """
    device = xs[0].device
    with _Scratch.making, torch.inference_mode(False), torch.cuda.device(device):
        scratch = _Scratch.of(device)
        with scratch.lock:
            statics = [scratch.holding(position, x) for position, x in enumerate(xs)]
            ys = list(function(statics))
            if not all(y.numel() for y in ys):
                return None, ys
            spare = [[t.new_empty(t.shape) for t in end] for end in (statics, ys)]  # until aimed
            graph = torch.cuda.CUDAGraph(keep_graph=True)
            with scratch.capturing(graph):
                pairs = zip(statics, spare[0], strict=True)
                inputs = tuple((x, GraphCopy(graph, x, source)) for x, source in pairs)
                pairs = zip([y.contiguous() for y in function(statics)], spare[1], strict=True)
                outputs = tuple((y, GraphCopy(graph, target, y)) for y, target in pairs)
        return Replay(graph, inputs, outputs, scratch), ys


class Replays:
    """Runs any `function` from one graph for each stream and set of shapes, while there is room."""

    def __init__(self) -> None:
        self._graphs: dict[Any, Replay | None] = {}
        self._bytes = 0

    def run(self, function: Function, xs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not all(x.is_cuda and x.numel() for x in xs) or torch.cuda.is_current_stream_capturing():
            return function(xs)
        key = xs[0].device, stream_of(xs[0].get_device()), *(x.shape for x in xs)
        if replay := self._graphs.get(key):
            return replay.run(xs)
        if key in self._graphs or len(self._graphs) >= _MOST_GRAPHS or self._bytes > _MOST_BYTES:
            return function(xs)
        self._graphs[key], ys = capture(function, xs)
        self._bytes += sum(tensor.nbytes for tensor in (*xs, *ys))
        return ys


class Repeats:
    """Runs functions that work in place on tensors of their own, from a graph for each `key`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, _Scratch]] = {}

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        if self._device.type != "cuda":
            function()
        elif found := self._graphs.get(key := (key, stream_of(self._device.index))):
            with found[1].lock:
                found[0].replay()
        else:
            with _Scratch.making, torch.inference_mode(False), torch.cuda.device(self._device):
                function()  # a capture runs nothing
                scratch, graph = _Scratch.of(self._device), torch.cuda.CUDAGraph(keep_graph=True)
                with scratch.lock, scratch.capturing(graph):
                    function()
            self._graphs[key] = graph, scratch
