"""`Session`: runs a plan on buffers that the caller owns."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import torch

from glulam.backends.program import Program
from glulam.backends.tensorrt import context as contexts
from glulam.backends.tensorrt.program import TensorRTProgram
from glulam.dtypes import DTypeLike, as_dtype, dtype_name
from glulam.errors import ArgumentError, EngineError
from glulam.graph.ports import Port, choose_profile
from glulam.graph.shapes import DYNAMIC, Spec
from glulam.runtime.pointers import tensor_at
from glulam.runtime.storage.plan import load_program

Buffers: TypeAlias = Mapping[str, torch.Tensor | int]
"""Tensors by name. An int is the address of contiguous data."""


@dataclass
class TensorInfo:
    """The name, dtype and shape of an input or an output."""

    name: str
    dtype: DTypeLike
    shape: Sequence[int]


class Session:
    """Make one with `from_serialized_engine`. `engine`, `runtime` and `context` are TensorRT's."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._inputs, self._outputs = program.description.inputs, program.description.outputs
        self._shapes = {port.name: port.shape for port in self._inputs}

    @staticmethod
    def from_serialized_engine(engine: Any) -> Session:
        """A session for the plan that `Builder.build_engine` gave, on whichever backend."""
        try:
            plan = engine if isinstance(engine, bytes) else bytes(memoryview(engine))
        except TypeError:
            raise ArgumentError(
                f"a session needs the bytes of a plan, not {type(engine).__name__}"
            ) from None
        return Session(load_program(plan))

    @staticmethod
    def from_engine(engine: Any) -> Session:
        """A session for an `ICudaEngine`."""
        if not hasattr(engine, "create_execution_context"):
            raise ArgumentError(
                f"from_engine takes an ICudaEngine, not {type(engine).__name__}; "
                "give a plan to from_serialized_engine"
            )
        program = TensorRTProgram(b"")
        program.engine = engine
        return Session(program)

    @property
    def _tensorrt(self) -> TensorRTProgram:
        if not isinstance(self._program, TensorRTProgram):
            raise EngineError(
                f"a plan of the {self._program.description.backend} backend has no TensorRT "
                'engine or context; build it with backend="tensorrt"'
            )
        return self._program

    @property
    def engine(self) -> Any:
        return self._tensorrt.engine

    @property
    def runtime(self) -> Any:
        return self._tensorrt.runtime

    @cached_property
    def context(self) -> Any:
        """The `IExecutionContext` on which this session runs from now on."""
        context = contexts.create_context(self._tensorrt)
        if all(DYNAMIC not in shape for shape in self._shapes.values()):
            contexts.set_shapes(self._tensorrt, context, self._shapes)
        return context

    def _chosen(self, context: Any) -> Any:
        return vars(self).get("context") if context is None else context

    def _set_shapes(self, shapes: dict[str, tuple[int, ...]], context: Any) -> dict[str, Spec]:
        """Check and remember the inputs' shapes, and give the outputs'."""
        if not self._program.description.replayable:
            raise ArgumentError(
                "a length in this plan depends on the data, so no buffer can be made for it "
                "beforehand; make the engine with glulam.build"
            )
        choose_profile(self._inputs, shapes)
        self._shapes = shapes
        if context is None:
            return self._program.output_specs(shapes)
        contexts.set_shapes(self._tensorrt, context, shapes)
        return self._tensorrt._specs(context)

    def set_shapes(self, tensor_dict: Mapping[str, torch.Tensor], context: Any = None) -> None:
        """Take the shapes of these inputs for later runs on addresses."""
        self.infer_shapes(_infos(tensor_dict), context)

    def infer_shapes(self, inputs: Sequence[TensorInfo], context: Any = None) -> list[TensorInfo]:
        """The outputs for these inputs, with torch dtypes. Later runs on addresses use them."""
        dtypes = {port.name: port.dtype for port in self._inputs}
        for info in inputs:
            if info.name in dtypes and as_dtype(info.dtype) != dtypes[info.name]:
                raise ArgumentError(
                    f"{info.name} is {dtype_name(dtypes[info.name])} in this engine, "
                    f"not {dtype_name(as_dtype(info.dtype))}"
                )
        specs = self._set_shapes({i.name: tuple(i.shape) for i in inputs}, self._chosen(context))
        return [TensorInfo(name, *spec) for name, spec in specs.items()]

    def run(self, inputs: Buffers, outputs: Buffers, stream: Any, context: Any = None) -> bool:
        """Queue the engine on `stream`: a torch stream or a CUDA handle, and 0 on the CPU."""
        context = self._chosen(context)
        known = self._shapes
        if context is not None:
            known = {name: tuple(context.get_tensor_shape(name)) for name in known}
        xs = self._tensors(self._inputs, inputs, known)
        specs = self._set_shapes({name: tuple(x.shape) for name, x in xs.items()}, context)
        ys = self._tensors(self._outputs, outputs, {n: spec.shape for n, spec in specs.items()})
        for name, spec in specs.items():
            if tuple(ys[name].shape) != spec.shape:
                raise ArgumentError(
                    f"the buffer for {name} must be {spec}, not {list(ys[name].shape)}; "
                    "take its shape from infer_shapes"
                )
        devices = {name: str(x.device) for name, x in (xs | ys).items()}
        if len(set(devices.values())) > 1:
            raise ArgumentError(f"all buffers must be on one device, not {devices}")
        for a, b in itertools.combinations(ys, 2):
            if ys[a].is_contiguous() and ys[b].is_contiguous() and _overlap(ys[a], ys[b]):
                raise ArgumentError(f"the buffers for {a} and {b} overlap; give each its own")
        with _on_stream(stream, next(iter(ys.values())).device):
            for name, x in xs.items():  # an output may be written before the input is last read
                xs[name] = x.clone() if any(_overlap(x, y) for y in ys.values()) else x
            if context is None:
                self._program.run(xs, ys)
            else:
                contexts.execute(context, xs | ys | self._tensorrt.state_buffers())
        return True

    def _tensors(
        self, ports: Sequence[Port], buffers: Buffers, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, torch.Tensor]:
        """A checked tensor for each port. An address has the shape that `shapes` gives it."""
        if set(buffers) != {port.name for port in ports}:
            raise ArgumentError(
                f"the engine needs buffers for {[port.name for port in ports]}, not {list(buffers)}"
            )
        tensors = {}
        for port in ports:
            buffer, shape = buffers[port.name], shapes[port.name]
            if isinstance(buffer, int):
                if DYNAMIC in shape:
                    raise ArgumentError(
                        f"{port.name} is an address, which has no shape; call infer_shapes first"
                    )
                buffer = tensor_at(port.name, buffer, Spec(port.dtype, shape))
            tensors[port.name] = buffer
        self._program.check(ports, tensors)
        return tensors

    def _debug_run(
        self, inputs: Mapping[str, torch.Tensor], context: Any = None
    ) -> dict[str, torch.Tensor]:
        """Run into new tensors, and wait for the result."""
        device = self._program.device() or next((x.device for x in inputs.values()), None)
        outputs = {
            info.name: torch.empty(tuple(info.shape), dtype=info.dtype, device=device)
            for info in self.infer_shapes(_infos(inputs), context)
        }
        stream = torch.cuda.current_stream(device) if device and device.type == "cuda" else None
        self.run(inputs, outputs, stream, context)
        if stream is not None:
            stream.synchronize()
        return outputs


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two contiguous buffers share a byte, or two others may."""

    def end(x: torch.Tensor) -> int:
        last = sum((length - 1) * step for length, step in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.itemsize

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _infos(tensors: Mapping[str, torch.Tensor]) -> list[TensorInfo]:
    return [TensorInfo(name, x.dtype, x.shape) for name, x in tensors.items()]


def _on_stream(stream: Any, device: torch.device) -> AbstractContextManager[Any]:
    if device.type != "cuda":
        return nullcontext()
    if not isinstance(stream, torch.cuda.Stream):
        handle = int(stream or 0)
        external = torch.cuda.ExternalStream
        stream = external(handle, device) if handle else torch.cuda.default_stream(device)
    return torch.cuda.stream(stream)
