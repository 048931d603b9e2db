"""The torch backend: runs a frozen graph call by call. The Triton backend swaps in kernels."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import torch

from glulam.backends.cpu_decoder import shortcuts
from glulam.backends.program import Description, Program, Step
from glulam.graph.node import Graph, Node
from glulam.graph.ports import Port
from glulam.graph.shapes import Spec, bind, dims_in

_SETTING = Node("setting", (), {}, [])
"""An input of the calls that need the device, or the lengths of the named axes."""


class Call(NamedTuple):
    """`function(*inputs)` computes `nodes` and gives `outputs`: one, or a tuple of several."""

    function: Callable[..., Any]
    inputs: tuple[Node | None, ...]
    outputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    kernel: str

    @staticmethod
    def in_torch(node: Node) -> Call:
        kernel = "MPI on the CPU, NCCL on a GPU" if "group" in node.attrs else "torch"
        if node.inputs and not dims_in(node.attrs) and node.effect != "counts":
            return Call(partial(node.compute, **node.attrs), node.inputs, (node,), (node,), kernel)

        @lru_cache(maxsize=1)  # one step of a decoder has the lengths of the last
        def attrs_at(*axes: tuple[str, int]) -> Any:
            return bind(dict(node.attrs), dict(axes))

        def function(setting: tuple[torch.device, dict[str, int]], *operands: Any) -> Any:
            # A default device slows each operation, which shows on a CPU.
            with nullcontext() if operands and setting[0].type == "cpu" else setting[0]:
                y = node.compute(*operands, **attrs_at(*setting[1].items()))
            if node.effect == "counts":
                setting[1][node.shape[0].name] = len(y)
            return y

        return Call(function, (_SETTING, *node.inputs), (node,), (node,), kernel)


def _with_spent(calls: Sequence[Call], kept: Container[Node]) -> list[tuple[Call, list[Node]]]:
    """Each call, with the values that it is the last to read."""
    last_use = {x: index for index, call in enumerate(calls) for x in call.inputs if x}
    spent: list[list[Node]] = [[] for _ in calls]
    for node, index in last_use.items():
        if node not in kept:
            spent[index].append(node)
    return list(zip(calls, spent, strict=True))


class Interpreter(Program):
    """Takes inputs on any device, and copies its weights there on first use."""

    backend: ClassVar[str] = "torch"

    def __init__(self, graph: Graph, inputs: Sequence[Port]) -> None:
        """`graph` has been through `arrange`."""
        super().__init__()
        self.graph = graph
        self._calls = self._schedule()
        self._constants: dict[torch.device, dict[Node | None, Any]] = {}
        self._needs_setting = any(_SETTING in call.inputs for call in self._calls)
        self._on_gpu = self._on_cpu = _with_spent(self._calls, graph.outputs.values())
        if self.backend == "torch" and any(node.op == "recall" for node in graph.nodes):
            self._on_cpu = _with_spent(self._with_shortcuts(), graph.outputs.values())
        shown = (call for call in self._calls if call.nodes[0].op != "result")
        steps = [Step.of(call.nodes, call.kernel) for call in shown]
        self.description = Description.of(self.backend, graph, inputs, steps)

    @staticmethod
    def arrange(graph: Graph) -> Graph:
        """The graph in the form that this backend runs best. A second call changes nothing."""
        return graph

    def _schedule(self) -> list[Call]:
        return [Call.in_torch(node) for node in self.graph.nodes if node.is_computed]

    def _with_shortcuts(self) -> list[Call]:
        """A decoder's calls on a CPU, less the scales that a shortcut now finds for itself."""
        found = shortcuts(self.graph)
        calls = [
            call._replace(**shortcut._asdict()) if (shortcut := found.get(call.nodes[0])) else call
            for call in self._calls
        ]
        read = {*self.graph.outputs.values(), *(x for call in calls for x in call.inputs)}
        return [call for call in calls if call.nodes[0].op != "scale" or call.nodes[0] in read]

    def device(self) -> torch.device | None:
        return next((x.device for x in self._state.values()), None)

    def output_specs(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
        return self.graph.output_specs(shapes)

    def _place(self, value: torch.Tensor, device: torch.device) -> torch.Tensor:
        return value.to(device)

    def _held_on(self, device: torch.device) -> dict[Node | None, Any]:
        """The constants and the state."""
        if device not in self._constants:
            nodes = [node for node in self.graph.nodes if node.op == "constant"]
            held = {node: self._place(node.attrs["value"], device) for node in nodes}
            held |= {self.graph.state[name]: x for name, x in self.state_on(device).items()}
            self._constants[device] = {None: None} | held
        return self._constants[device]

    def run(
        self, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor] | None = None
    ) -> dict[str, torch.Tensor]:
        tensors = [*inputs.values(), *(outputs or {}).values()]
        device = tensors[0].device if tensors else torch.device("cpu")
        given = self._held_on(device) | {self.graph.inputs[k]: x for k, x in inputs.items()}
        values = dict(given)
        if self._needs_setting:
            values[_SETTING] = device, self.graph.axes({k: x.shape for k, x in inputs.items()})
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for call, spent in self._on_cpu if device.type == "cpu" else self._on_gpu:
                result = call.function(*[values[x] for x in call.inputs])
                if len(call.outputs) > 1:
                    values.update(zip(call.outputs, result, strict=True))
                else:
                    values[call.outputs[0]] = result
                for node in spent:
                    del values[node]
            results = _owned({k: values[node] for k, node in self.graph.outputs.items()}, given)
            if outputs is None:
                return results
            return {name: outputs[name].copy_(y) for name, y in results.items()}


def _owned(results: dict[str, torch.Tensor], given: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """The results, with a copy of each that is a view of an input, a weight or another result."""
    taken = {x.untyped_storage() for x in given.values() if x is not None}
    for name, y in results.items():
        if y.untyped_storage() in taken or y.untyped_storage().nbytes() != y.nbytes:
            results[name] = y.clone(memory_format=torch.contiguous_format)
        taken.add(y.untyped_storage())
    return results
