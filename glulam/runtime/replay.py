"""CUDA graphs for calls with few tokens, where launching kernels takes longer than running them."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch

from glulam.runtime.graph_copy import GraphCopy

Function = Callable[[torch.Tensor], torch.Tensor]

MOST_TOKENS = 512
"""Above this, a call is long enough to hide its launches, and the copies would cost more."""


def bucket_of(tokens: int) -> int:
    """What `tokens` is padded to. Up to MOST_TOKENS, that leaves Triton's size class as it is."""
    power = 1 << (tokens - 1).bit_length()
    step = power if tokens <= 64 else power // (8 if 256 < tokens <= MOST_TOKENS else 4)
    return tokens + -tokens % step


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
    def of(cls, device: torch.device, stream: int) -> _Scratch:
        scratch = cls._all.get((device, stream)) or cls(device)
        cls._all[device, stream] = scratch
        return scratch

    def input_like(self, x: torch.Tensor, tokens: int) -> torch.Tensor:
        shape = (tokens, *x.shape[1:])
        buffer = self._buffers.get((shape, x.dtype))
        if buffer is None:
            buffer = self._buffers[shape, x.dtype] = x.new_zeros(shape)
        return buffer


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    x: torch.Tensor
    y: torch.Tensor
    copy_in: GraphCopy
    copy_out: GraphCopy
    scratch: _Scratch


class Replays:
    """Runs a tokenwise `function` from one graph for each stream and bucket of token counts.

    A call copies its input in and its result out while it holds the stream's lock, so graphs may
    share memory, and threads may share an engine.
    """

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._views: dict[tuple[int, int], _Graph] = {}

    def run(self, function: Function, x: torch.Tensor) -> torch.Tensor:
        stream, tokens = torch._C._cuda_getCurrentRawStream(x.get_device()), x.shape[0]
        view = self._views.get((stream, tokens)) or self._view(function, x, stream)
        graph, static_x, static_y, copy_in, copy_out, scratch = view
        if type(x) is not torch.Tensor or not x.is_contiguous() or x.is_neg():
            x = torch.empty_like(static_x).copy_(x)  # its memory does not simply list its values
        y = torch.empty_like(static_y)
        with scratch.lock:
            if not copy_in.aim(static_x, x):
                static_x.copy_(x)
            copied = copy_out.aim(y, static_y)
            graph.replay()
            return y if copied else y.copy_(static_y)

    def _view(self, function: Function, x: torch.Tensor, stream: int) -> _Graph:
        """The bucket's graph on its first rows. The rest hold earlier tokens, to no effect."""
        tokens = len(x)
        key = stream, min(bucket_of(tokens), self._max_tokens)
        if key not in self._graphs:
            self._graphs[key] = _capture(function, x, *key)
        whole = self._graphs[key]
        with torch.inference_mode(False):
            self._views[stream, tokens] = whole._replace(x=whole.x[:tokens], y=whole.y[:tokens])
        return self._views[stream, tokens]


def _capture(function: Function, x: torch.Tensor, stream: int, tokens: int) -> _Graph:
    with _Scratch.making, torch.inference_mode(False), torch.cuda.device(x.device):
        scratch = _Scratch.of(x.device, stream)
        with scratch.lock:
            static_x = scratch.input_like(x, tokens)
            y = function(static_x)  # compiles kernels and starts NCCL, which cannot be captured
            unused_x, unused_y = torch.empty_like(static_x), y.new_empty(y.shape)  # until aimed
            graph = torch.cuda.CUDAGraph(keep_graph=True)
            torch.cuda.current_stream().synchronize()
            with torch.cuda.stream(scratch.side_stream), without_collection():
                graph.capture_begin(scratch.pool, capture_error_mode="thread_local")
                try:
                    copy_in = GraphCopy(graph, static_x, unused_x)
                    static_y = function(static_x).contiguous()
                    copy_out = GraphCopy(graph, unused_y, static_y)
                finally:
                    graph.capture_end()
            graph.instantiate()
            scratch.graph = scratch.graph or graph
        return _Graph(graph, static_x, static_y, copy_in, copy_out, scratch)
