"""What every backend gives: a program that can be described and run."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from glulam.backends.room import check_room
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError
from glulam.graph.node import Graph, Node
from glulam.graph.ports import Port
from glulam.graph.shapes import Spec, unnamed


class Step(NamedTuple):
    """One row of `Engine.explain`."""

    layer: str
    operation: str
    kernel: str
    precision: str

    @staticmethod
    def of(nodes: Sequence[Node], kernel: str) -> Step:
        """The step in which `kernel` computes these nodes."""
        linears = [node for node in nodes if node.op == "linear"]
        layer = ", ".join(dict.fromkeys(node.path for node in linears or nodes))
        names = [_OPERATIONS.get(node.op, node.op) for node in nodes if node.op != "part"]
        precision = dtype_name(nodes[-1].dtype)
        if "format" in nodes[-1].attrs and nodes[-1].op != "dequantize":
            precision = str(nodes[-1].attrs["format"])
        if linears and linears[0].attrs["weight_format"]:
            attrs = linears[0].attrs
            x = attrs["x_format"] or dtype_name(linears[0].dtype)
            precision = f"{x} x {attrs['weight_format']} -> {precision}"
        return Step(layer, " + ".join(dict.fromkeys(names)) or "part", kernel, precision)


_OPERATIONS = {"pointwise": "elementwise", "scale": "quantize"}


@dataclass(frozen=True)
class Description:
    """All that is known of a program without a GPU.

    `groups` are the groups of ranks that its collectives need, and `state` is what it keeps from
    one call to the next. It is not `replayable` from a CUDA graph if a length depends on the data.
    """

    backend: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    groups: tuple[tuple[int, ...], ...] = ()
    steps: tuple[Step, ...] = ()
    state: tuple[Port, ...] = ()
    replayable: bool = True

    @property
    def state_bytes(self) -> int:
        return sum(port.dtype.itemsize * math.prod(port.shape) for port in self.state)

    @staticmethod
    def of(
        backend: str, graph: Graph, inputs: Sequence[Port], steps: Sequence[Step]
    ) -> Description:
        outputs, state = ports_of(graph.outputs), ports_of(graph.state)
        replayable = all(node.effect != "counts" for node in graph.effects)
        groups = tuple(graph.groups)
        return Description(backend, tuple(inputs), outputs, groups, tuple(steps), state, replayable)


def ports_of(nodes: Mapping[str, Node]) -> tuple[Port, ...]:
    return tuple(Port(name, node.dtype, unnamed(node.shape)) for name, node in nodes.items())


class Program(ABC):
    """A built network on one backend."""

    description: Description

    def __init__(self) -> None:
        self._state: dict[str, torch.Tensor] = {}

    @property
    def compiles_each_shape(self) -> bool:
        """Whether every new input shape costs time and memory, so that padding pays."""
        return False

    def state_on(self, device: torch.device) -> dict[str, torch.Tensor]:
        """The state, which starts as zeros on the device of the first call and stays there."""
        if not self._state and (ports := self.description.state):
            check_room(device, self.description.state_bytes)
            with torch.inference_mode(False), device:
                self._state = {p.name: torch.zeros(p.shape, dtype=p.dtype) for p in ports}
        return self._state

    def reset(self) -> None:
        for tensor in self._state.values():
            tensor.zero_()

    @abstractmethod
    def device(self) -> torch.device | None:
        """The device that inputs must be on; None if any will do."""

    @abstractmethod
    def output_specs(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
        """The outputs for inputs of these shapes, which a profile must hold."""

    @abstractmethod
    def run(
        self, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor] | None = None
    ) -> dict[str, torch.Tensor]:
        """Compute on the current stream, into `outputs` if given. The caller checks the tensors."""

    def check(self, ports: Sequence[Port], tensors: Mapping[str, object]) -> None:
        """Refuse tensors that are not of their ports' dtypes, or not on this program's device."""
        device, devices = self.device(), {}
        for port in ports:
            name, x = port.name, tensors[port.name]
            if not isinstance(x, torch.Tensor):
                raise ArgumentError(f"{name} must be a torch tensor, not {type(x).__name__}")
            if x.dtype != port.dtype:
                raise ArgumentError(
                    f"{name} is {dtype_name(x.dtype)}, but the engine was built for "
                    f"{dtype_name(port.dtype)}; cast it, or build again"
                )
            if device is not None and x.device != device:
                raise ArgumentError(
                    f"{name} is on {x.device}, but this {self.description.backend} engine "
                    f"runs on {device}; move it with .to({str(device)!r})"
                )
            devices[name] = x.device
        if len(set(devices.values())) > 1:
            places = ", ".join(f"{name} on {device}" for name, device in devices.items())
            raise ArgumentError(f"all tensors must be on one device, not {places}")
