"""The torch backend: runs a frozen graph call by call. The Triton backend swaps in kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch

from glulam.backends.plan import write_plan
from glulam.backends.program import Description, Program, Step
from glulam.graph.compute import COMPUTE
from glulam.graph.node import COLLECTIVES, Graph, Node
from glulam.graph.ports import Port
from glulam.graph.rules import Spec


class Call(NamedTuple):
    """`function(*inputs)` gives `outputs`: one tensor, or a tuple where there are several."""

    function: Callable[..., Any]
    inputs: tuple[Node | None, ...]
    outputs: tuple[Node, ...]
    step: Step

    @staticmethod
    def in_torch(node: Node) -> Call:
        kernel = "MPI on the CPU, NCCL on a GPU" if node.op in COLLECTIVES else "torch"
        function = partial(COMPUTE[node.op], **node.attrs)
        return Call(function, node.inputs, (node,), Step.of([node], kernel))


class Interpreter(Program):
    """Takes inputs on any device, and copies its weights there on first use."""

    backend: ClassVar[str] = "torch"

    def __init__(self, graph: Graph, inputs: Sequence[Port]) -> None:
        self._graph = graph
        self._calls = self._schedule()
        self._constants: dict[torch.device, dict[Node | None, Any]] = {}
        last_use = {x: index for index, call in enumerate(self._calls) for x in call.inputs if x}
        self._spent: list[list[Node]] = [[] for _ in self._calls]
        for node, index in last_use.items():
            if node not in graph.outputs.values():
                self._spent[index].append(node)
        steps = [call.step for call in self._calls]
        self.description = Description.of(self.backend, graph, inputs, steps)

    def _schedule(self) -> list[Call]:
        return [Call.in_torch(node) for node in self._graph.nodes if node.inputs]

    def serialize(self) -> bytes:
        return write_plan(self.backend, self._graph, self.description.inputs)

    def device(self) -> torch.device | None:
        return None

    def output_specs(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
        return self._graph.output_specs(shapes)

    def _constants_on(self, device: torch.device) -> dict[Node | None, Any]:
        if device not in self._constants:
            nodes = [node for node in self._graph.nodes if node.op == "constant"]
            self._constants[device] = {None: None} | {n: n.attrs["value"].to(device) for n in nodes}
        return self._constants[device]

    def run(
        self, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor] | None = None
    ) -> dict[str, torch.Tensor]:
        tensors = [*inputs.values(), *(outputs or {}).values()]
        device = tensors[0].device if tensors else torch.device("cpu")
        values = self._constants_on(device) | {self._graph.inputs[k]: x for k, x in inputs.items()}
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for call, spent in zip(self._calls, self._spent, strict=True):
                result = call.function(*(values[x] for x in call.inputs))
                values.update(zip(call.outputs, _as_tuple(result), strict=True))
                for node in spent:
                    del values[node]
            results = {name: (node, values[node]) for name, node in self._graph.outputs.items()}
            if outputs is not None:
                return {name: outputs[name].copy_(y) for name, (_, y) in results.items()}
            return {
                name: y if node.op in _FRESH else y.clone() for name, (node, y) in results.items()
            }


_FRESH = ("linear", "matmul", "allreduce")
"""Ops whose result never shares memory with an input or a weight."""


def _as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)
