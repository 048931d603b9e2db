"""`Session`: runs a plan on buffers that the caller owns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from glulam.backends.choice import load_program
from glulam.backends.program import Program
from glulam.dtypes import DTypeLike, as_dtype, dtype_name
from glulam.errors import ArgumentError
from glulam.graph.ports import choose_profile


@dataclass
class TensorInfo:
    """The name, dtype and shape of an input or an output."""

    name: str
    dtype: DTypeLike
    shape: Sequence[int]


class Session:
    """Make one with `from_serialized_engine`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._inputs, self._outputs = program.description.inputs, program.description.outputs

    @staticmethod
    def from_serialized_engine(engine: Any) -> Session:
        """A session for the plan that `Builder.build_engine` gave, on whichever backend."""
        return Session(load_program(bytes(engine)))

    def infer_shapes(self, inputs: Sequence[TensorInfo]) -> list[TensorInfo]:
        """The outputs for these inputs, with torch dtypes."""
        shapes = {info.name: tuple(info.shape) for info in inputs}
        choose_profile(self._inputs, shapes)
        dtypes = {port.name: port.dtype for port in self._inputs}
        for info in inputs:
            if as_dtype(info.dtype) != dtypes[info.name]:
                raise ArgumentError(
                    f"{info.name} is {dtype_name(dtypes[info.name])} in this engine, "
                    f"not {dtype_name(as_dtype(info.dtype))}"
                )
        return [TensorInfo(n, *spec) for n, spec in self._program.output_specs(shapes).items()]

    def run(
        self, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor], stream: Any
    ) -> bool:
        """Queue the engine on `stream`: a torch stream or a CUDA handle, and 0 on the CPU."""
        for ports, tensors in ((self._inputs, inputs), (self._outputs, outputs)):
            if set(tensors) != {port.name for port in ports}:
                raise ArgumentError(
                    f"the engine needs buffers for {[p.name for p in ports]}, not {list(tensors)}"
                )
            for port in ports:
                self._program.check(port, tensors[port.name])
        shapes = {name: tuple(x.shape) for name, x in inputs.items()}
        choose_profile(self._inputs, shapes)
        for name, spec in self._program.output_specs(shapes).items():
            if tuple(outputs[name].shape) != spec.shape:
                raise ArgumentError(
                    f"the buffer for {name} must be {spec}, not {list(outputs[name].shape)}; "
                    "take its shape from infer_shapes"
                )
        with _on_stream(stream, next(iter(outputs.values())).device):
            self._program.run(inputs, outputs)
        return True


def _on_stream(stream: Any, device: torch.device) -> AbstractContextManager[Any]:
    if device.type != "cuda":
        return nullcontext()
    if not isinstance(stream, torch.cuda.Stream):
        handle = int(stream or 0)
        external = torch.cuda.ExternalStream
        stream = external(handle, device) if handle else torch.cuda.default_stream(device)
    return torch.cuda.stream(stream)
