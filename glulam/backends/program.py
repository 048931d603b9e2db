"""What every backend gives: a program that can be described, run and stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError
from glulam.graph.node import Graph, Node
from glulam.graph.ports import Port
from glulam.graph.rules import Spec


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

    `groups` are the groups of ranks that its collectives need. In a `tokenwise` program each row
    of the input is computed alone.
    """

    backend: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    groups: tuple[tuple[int, ...], ...] = ()
    tokenwise: bool = False
    steps: tuple[Step, ...] = ()

    @staticmethod
    def of(
        backend: str, graph: Graph, inputs: Sequence[Port], steps: Sequence[Step]
    ) -> Description:
        outputs = tuple(Port(name, x.dtype, x.shape) for name, x in graph.outputs.items())
        return Description(
            backend, tuple(inputs), outputs, tuple(graph.groups), graph.is_tokenwise(), tuple(steps)
        )


class Program(ABC):
    """A built network on one backend."""

    description: Description

    @property
    def compiles_each_shape(self) -> bool:
        """Whether every new input shape costs time and memory, so that padding pays."""
        return False

    @abstractmethod
    def serialize(self) -> bytes:
        """The plan, from which `load_program` makes this program again."""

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

    def check(self, port: Port, tensor: object) -> None:
        """Refuse a tensor that is not of `port`'s dtype, or not on this program's device."""
        if not isinstance(tensor, torch.Tensor):
            raise ArgumentError(f"{port.name} must be a torch tensor, not {type(tensor).__name__}")
        if tensor.dtype != port.dtype:
            raise ArgumentError(
                f"{port.name} is {dtype_name(tensor.dtype)}, but the engine was built for "
                f"{dtype_name(port.dtype)}; cast it, or build again"
            )
        device = self.device()
        if device is not None and tensor.device != device:
            raise ArgumentError(
                f"{port.name} is on {tensor.device}, but this {self.description.backend} engine "
                f"runs on {device}; move it with .to({str(device)!r})"
            )
