"""Running an engine on an execution context that the user can see and adjust."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.program import TensorRTProgram
from glulam.distributed import nccl
from glulam.errors import ArgumentError
from glulam.graph.ports import choose_profile

_groups: WeakKeyDictionary[Any, tuple[tuple[int, ...], ...]] = WeakKeyDictionary()
"""Of the contexts that were made here. Any other has a communicator of the user's own."""


def create_context(program: TensorRTProgram) -> Any:
    """A context with scratch memory of its own, so that it also runs by hand."""
    with torch.cuda.device(program.device()):
        context = api.create_context(program.engine)
    program.join(context)
    _groups[context] = program.description.groups
    return context


def set_shapes(program: TensorRTProgram, context: Any, shapes: Mapping[str, Sequence[int]]) -> None:
    """The context keeps its profile if that holds the shapes."""
    ports, active = program.description.inputs, context.active_optimization_profile
    first = choose_profile(ports, shapes)
    if active < 0 or not all(port.range(active).holds(shapes[port.name]) for port in ports):
        stream = torch.cuda.current_stream(program.device())
        context.set_optimization_profile_async(first, stream.cuda_stream)
        stream.synchronize()  # the next run may be on another stream
    for name, shape in shapes.items():
        if not context.set_input_shape(name, tuple(shape)):
            raise api.failure(f"take {name} of shape {list(shape)}")


def execute(context: Any, buffers: Mapping[str, torch.Tensor]) -> None:
    """Queue the engine on the current stream, for the shapes that were set."""
    spare = max(tensor.data_ptr() for tensor in buffers.values())  # an empty one needs an address
    for name, tensor in buffers.items():
        if not tensor.is_contiguous():
            raise ArgumentError(f"on a context of your own, {name} must be contiguous")
        if not context.set_tensor_address(name, tensor.data_ptr() or spare):
            raise api.failure(f"take the buffer for {name}")
    stream = torch.cuda.current_stream()
    with nccl.watched(_groups.get(context, ()), stream.device):
        if not context.execute_async_v3(stream.cuda_stream):
            raise api.failure("run the engine")
