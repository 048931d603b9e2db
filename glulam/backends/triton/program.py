"""Scheduling a graph on the Triton kernels."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property

import torch

from glulam.backends.interpreter import Call, Interpreter
from glulam.backends.triton.gates import merge_gates
from glulam.backends.triton.patterns import PATTERNS
from glulam.backends.triton.weaving import weave_weights
from glulam.distributed import mpi
from glulam.dtypes import FP8
from glulam.errors import EngineError
from glulam.graph.node import Graph, Node
from glulam.graph.passes.compose import compose
from glulam.kernels import target


class TritonProgram(Interpreter):
    """Kernels compile on first use, and Triton keeps them on disk."""

    backend = "triton"

    @staticmethod
    def arrange(graph: Graph) -> Graph:
        return weave_weights(merge_gates(compose(graph)))

    def device(self) -> torch.device:
        return self._device

    @cached_property
    def _device(self) -> torch.device:
        if target.runs_on_cpu():
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise EngineError(
                "a Triton engine runs on a CUDA GPU, and torch finds none here; save it and run "
                'it on a GPU, or build with backend="torch"'
            )
        values = [n.attrs["value"] for n in self.graph.nodes if n.op == "constant"]
        return next((value.device for value in values if value.is_cuda), None) or mpi.rank_device()

    def _place(self, value: torch.Tensor, device: torch.device) -> torch.Tensor:
        """There is only this device, so each weight's copy on the host is freed as it moves."""
        with torch.inference_mode(value.is_inference()):
            value.data = value.to(device)
        return value

    def _schedule(self) -> list[Call]:
        """From the last node back, so that a kernel takes in as much as it can."""
        calls: list[Call] = []
        claimed: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node.is_computed and node not in claimed:
                matches = (pattern(self.graph, node) for pattern in PATTERNS)
                free = (
                    c for c in matches if c and claimed.isdisjoint(c.nodes) and self._can_run(c)
                )
                calls.append(next(free, None) or Call.in_torch(node))
                claimed.update(calls[-1].nodes)
        return sorted(calls, key=lambda call: min(map(self.graph.order.__getitem__, call.outputs)))

    def _can_run(self, call: Call | None) -> bool:
        """Triton has FP8 from Ada on. Before Ampere it uses no tensor core, and fails on INT8.

        A file holds the graph and no schedule, so this is asked anew wherever an engine is loaded.
        """
        if call is None:
            return False
        gpu = torch.cuda.is_available() and not torch.version.hip
        capability = target.target_of(self._device if gpu else torch.device("cpu")).capability
        if any(x and x.dtype == FP8 for x in (*call.inputs, *call.nodes)):
            return capability >= target.ADA
        multiplies = any(node.op in ("linear", "grouped_linear", "recall") for node in call.nodes)
        return capability >= target.AMPERE or not multiplies

    def run(
        self, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor] | None = None
    ) -> dict[str, torch.Tensor]:
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            return super().run(inputs, outputs)
