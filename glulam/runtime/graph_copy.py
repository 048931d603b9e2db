"""A copy inside a CUDA graph, whose ends can be moved between replays.

That costs the host about half of what a copy before or after the graph does.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from glulam.errors import EngineError


@functools.cache
def _driver() -> Any:
    """NVIDIA's bindings, which torch's CUDA wheels depend on. Other builds may lack them."""
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return None


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise EngineError(f"CUDA refused a copy in the engine's graph: {result[0].name}")
    return result[1:]


class GraphCopy:
    """Made during the capture of a `graph` that has `keep_graph`. Aim it before every replay."""

    def __init__(
        self, graph: torch.cuda.CUDAGraph, target: torch.Tensor, source: torch.Tensor
    ) -> None:
        self._graph, self._driver, self._enabled = graph, _driver(), True
        if driver := self._driver:
            stream = torch.cuda.current_stream().cuda_stream
            ends = target.data_ptr(), source.data_ptr()
            _checked(driver.cuMemcpyDtoDAsync(*ends, source.nbytes, stream))
            (self._node,) = _checked(driver.cuStreamGetCaptureInfo(stream))[3]
            (self._copy,) = _checked(driver.cuGraphMemcpyNodeGetParams(self._node))
            (self._context,) = _checked(driver.cuCtxGetCurrent())

    @functools.cached_property
    def _executable(self) -> Any:
        return self._driver.CUgraphExec(self._graph.raw_cuda_graph_exec())

    def aim(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Whether the next replay copies between these contiguous tensors. If not, it skips this.

        CUDA refuses memory that is mapped in another way than what was captured.
        """
        if not self._driver:
            return False
        copy, node = self._copy, (self._executable, self._node)
        copy.dstDevice, copy.srcDevice = target.data_ptr(), source.data_ptr()
        copy.WidthInBytes = source.nbytes
        aimed = not self._driver.cuGraphExecMemcpyNodeSetParams(*node, copy, self._context)[0]
        if aimed != self._enabled:
            _checked(self._driver.cuCtxPushCurrent(self._context))  # a new thread has none
            result = self._driver.cuGraphNodeSetEnabled(*node, aimed)
            self._driver.cuCtxPopCurrent()
            _checked(result)
            self._enabled = aimed
        return aimed
