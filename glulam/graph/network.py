"""The network under construction, and `net_guard`, which makes it the current one."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.graph.node import Graph, Node
from glulam.graph.plugin_config import PluginConfig
from glulam.graph.ports import Port
from glulam.graph.shapes import Dim


class Network:
    """Collects the inputs and outputs of one engine. `Builder.create_network` makes one."""

    def __init__(self, translate: Callable[[Network], Any]) -> None:
        self.plugin_config = PluginConfig()
        self._translate = translate
        self._translator: Any = None
        self._own_layers = 0
        self._inputs: dict[str, Node] = {}
        self._outputs: dict[str, Node] = {}
        self._effects: list[Node] = []
        self._axes: set[str] = set()
        self._ports: list[Port] = []
        self._named_parameters: dict[str, torch.Tensor] = {}
        self._paths: dict[torch.nn.Module, str] = {}
        self._path = ""
        # Set by `build`, so that `/`, `+=` and their like act as in torch, not as in TensorRT-LLM.
        self._follows_torch = False
        self._device = torch.device("cpu")
        self._names_made = 0
        self._overwritten: set[torch.UntypedStorage] = set()

    @property
    def trt_network(self) -> Any:
        """The TensorRT network, with every input and marked output so far."""
        if self._translator is not None and current.network is not self:
            self._translator.refresh()  # the caller may build it directly, so update its weights
        return self._tensorrt().network

    @property
    def named_parameters(self) -> list[tuple[str, torch.Tensor]]:
        return list(self._named_parameters.items())

    def set_named_parameters(self, named_parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Name the weights, so that `Builder.refit_engine` can replace them."""
        self._named_parameters = dict(named_parameters)

    def __str__(self) -> str:
        return str(self._graph())

    def _graph(self) -> Graph:
        return Graph(dict(self._inputs), dict(self._outputs), tuple(self._effects))

    def _tensorrt(self) -> Any:
        """The translator behind `trt_network` and `trt_tensor`, made on first use."""
        if self._translator is None:
            self._translator = self._translate(self)
        self._counted(self._translator.catch_up)
        return self._translator

    def _trt_tensor(self, node: Node) -> Any:
        return self._counted(self._tensorrt().tensor, node)

    def _counted(self, translate: Callable[..., Any], *nodes: Node) -> Any:
        """Translate, and count the layers that this adds, to tell them from the user's."""
        network = self._translator.network
        before = network.num_layers
        try:
            return translate(*nodes)
        finally:
            self._own_layers += network.num_layers - before

    def _has_raw_parts(self) -> bool:
        """Whether some of the network exists only on TensorRT's side."""
        if self._translator is None:
            return False
        network = self._tensorrt().network
        ours = (
            self._own_layers,
            len(self._inputs) + len(self._graph().state),
            len(self._translator.marked),
        )
        added = (network.num_layers, network.num_inputs, network.num_outputs) != ours
        return added or any(node.op == "foreign" for node in self._graph().nodes)

    def _mark_output(self, tensor: Any, name: str, dtype: Any = None) -> None:
        """What TensorRT-LLM's own tests call in place of `tensor.mark_output`."""
        tensor.mark_output(name, dtype)

    def _new_axis(self, name: str) -> str:
        """`name`, with primes added until it is new: axes of one name would have to be equal."""
        while name in self._axes:
            name += "'"
        self._axes.add(name)
        return name

    def _bounds(self, axis: str) -> set[int]:
        """The least and the greatest length of a named axis in each profile."""
        return {
            length
            for port in self._ports
            for bounds in port.ranges
            for shape in (bounds.min, bounds.max)
            for length, dim in zip(shape, port.spec.shape, strict=True)
            if dim == Dim.of(axis)
        }

    def _add_input(self, port: Port) -> Node:
        node = Node("input", (), {"name": port.name}, port.spec)
        self._axes.update(port.axes)
        self._add(self._inputs, port.name, node)
        self._ports.append(port)
        return node

    def _drop_unused_inputs(self) -> None:
        users = self._graph().users
        self._inputs = {name: node for name, node in self._inputs.items() if users[node]}
        self._ports = [port for port in self._ports if port.name in self._inputs]

    def _add_output(self, name: str, node: Node) -> None:
        self._add(self._outputs, name, node)

    def _add_effect(self, node: Node) -> None:
        if node.effect == "writes" and node.operands[0].attrs["name"] in self._graph().writes:
            raise ArgumentError("an engine writes to a cache once in a call; give each use its own")
        self._effects.append(node)

    def _add(self, table: dict[str, Node], name: str, node: Node) -> None:
        self._check_free(name)
        table[name] = node
        if self._translator is not None:
            self._tensorrt()

    def _check_free(self, name: str) -> None:
        taken = self._inputs, self._outputs, self._graph().writes
        if not isinstance(name, str) or not name or any(name in names for names in taken):
            raise ArgumentError(f"each input and output needs a name of its own, not {name!r}")

    def _new_name(self, node: Node) -> str:
        """A name for a tensor that was given none."""
        self._names_made += 1
        return node.attrs.get("name") or f"{node.path}/{node.op}_{self._names_made}".lstrip("/")

    def _rename(self, old: str, new: str) -> None:
        """Give an input or an output another name, on TensorRT's side too."""

        def renamed(name: str) -> str:
            belongs = re.fullmatch(rf"{re.escape(old)}(:\d+:count)?", name)  # or its axis's count
            return new + name.removeprefix(old) if belongs else name

        self._check_free(new)
        if self._translator is not None:
            network = self._tensorrt().network
            ends = [*map(network.get_input, range(network.num_inputs))]
            for tensor in (*ends, *map(network.get_output, range(network.num_outputs))):
                tensor.name = renamed(tensor.name)
            self._translator.marked = set(map(renamed, self._translator.marked))
        if old in self._inputs:
            self._inputs[old].attrs["name"] = new  # type: ignore[index]
        self._inputs = {new if k == old else k: node for k, node in self._inputs.items()}
        self._outputs = {new if k == old else k: node for k, node in self._outputs.items()}
        self._ports = [replace(p, name=new) if p.name == old else p for p in self._ports]

    @contextmanager
    def _inside(self, module: torch.nn.Module) -> Iterator[None]:
        """Give the nodes made in this block the path of `module`."""
        if module not in self._paths:
            root = ".".join(filter(None, (self._path, type(module).__name__)))
            self._paths = {m: path for path, m in module.named_modules(prefix=root)} | self._paths
        outer, self._path = self._path, self._paths[module]
        try:
            yield
        finally:
            self._path = outer


class _Current(threading.local):  # a ContextVar would break torch.compile(fullgraph=True)
    network: Network | None = None


current = _Current()


@contextmanager
def net_guard(network: Network) -> Iterator[Network]:
    """Record into `network` on this thread, inside the `with` block."""
    if not isinstance(network, Network):
        raise ArgumentError(f"net_guard takes the result of create_network(), not {network!r}")
    outer, current.network = current.network, network
    try:
        yield network
    finally:
        current.network = outer


def default_net() -> Network:
    """The network of the enclosing `net_guard`."""
    if current.network is None:
        raise ArgumentError("there is no current network; do this inside `with net_guard(net):`")
    return current.network


def default_trtnet() -> Any:
    """The TensorRT network of the enclosing `net_guard`."""
    return default_net().trt_network
