"""Running a TensorRT plan on torch tensors."""

from __future__ import annotations

import re
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from glulam import logger
from glulam.backends.program import Description, Program, Step
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.translate import COUNT, NEXT
from glulam.distributed import mpi, nccl, watchdog
from glulam.dtypes import as_dtype
from glulam.errors import EngineError
from glulam.graph.ports import Port, ShapeRange, choose_profile
from glulam.graph.shapes import Spec

_ALIGNMENT = 256
_RECENT_SHAPES = 4
_SPECIALIZED_SHAPES = 32
"""TensorRT-RTX keeps about 30 MiB of host memory for each shape that it compiles in FP8."""


def engine_name(groups: Iterable[Sequence[int]]) -> str:
    """The name under which a bare plan remembers the ranks of its collectives."""
    return " ".join(["glulam", *(f"ranks={','.join(map(str, group))}" for group in groups)])


def describe(
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    groups: Iterable[tuple[int, ...]],
    steps: Iterable[Step] = (),
) -> Description:
    """The description of an engine with these ports, some pairs of which may be its state."""
    names = {port.name for port in outputs}
    state = tuple(Port(x.name, x.dtype, x.shape) for x in inputs if x.name + NEXT in names)
    counts = {name for name in names if name.endswith(COUNT)}
    hidden = counts | {port.name + end for port in state for end in ("", NEXT)}
    given, taken = (tuple(p for p in ports if p.name not in hidden) for ports in (inputs, outputs))
    return Description("tensorrt", given, taken, tuple(groups), tuple(steps), state, not counts)


class TensorRTProgram(Program):
    """The plan is loaded onto the GPU on first use, so that it can be built and saved with none.

    A CUDA graph depends on the context that it was captured from staying as it was. So each of
    the last few shapes has a context, and a capture takes that context for good.
    """

    def __init__(self, plan: bytes, description: Description | None = None) -> None:
        super().__init__()
        self.plan = plan
        self._lock = threading.RLock()
        self._specialized: set[Hashable] = set()
        self._warned = False
        self._recent: dict[bool, dict[Hashable, Any]] = {False: {}, True: {}}
        self._captured: dict[Hashable, list[Any]] = {}
        self._stream: torch.cuda.Stream | None = None
        if description is not None:
            self.description = description

    @cached_property
    def description(self) -> Description:  # type: ignore[override]
        engine, inputs, outputs = self.engine, [], []
        for name in engine:
            port = (
                name,
                as_dtype(engine.get_tensor_dtype(name)),
                tuple(engine.get_tensor_shape(name)),
            )
            if engine.get_tensor_mode(name) == api.library().TensorIOMode.OUTPUT:
                outputs.append(Port(*port))
                continue
            profiles = range(engine.num_optimization_profiles)
            bounds = (engine.get_tensor_profile_shape(name, index) for index in profiles)
            inputs.append(Port(*port, tuple(ShapeRange(*map(tuple, shapes)) for shapes in bounds)))
        groups = re.findall(r"^glulam ranks=([\d,]+)", engine.name)
        ranks = tuple(tuple(map(int, group.split(","))) for group in groups)
        return describe(inputs, outputs, ranks)

    @property
    def compiles_each_shape(self) -> bool:
        return api.is_rtx()

    def device(self) -> torch.device:
        return self._device

    @cached_property
    def _device(self) -> torch.device:
        if not torch.cuda.is_available():
            raise EngineError(
                "a TensorRT engine runs on a CUDA GPU, and torch finds none here; save it and run "
                'it on a GPU, or build with backend="torch"'
            )
        if torch.version.hip:
            raise EngineError('TensorRT does not run under ROCm; build with backend="torch"')
        return mpi.rank_device()

    @cached_property
    def runtime(self) -> Any:
        return api.start("Runtime")

    @cached_property
    def engine(self) -> Any:
        with torch.cuda.device(self.device()):
            engine = self.runtime.deserialize_cuda_engine(self.plan)
        if engine is None:
            raise api.failure("load the engine", api.refusal_remedy())
        return engine

    @cached_property
    def _contexts(self) -> api.Contexts:
        return api.Contexts(self.engine)

    def join(self, context: Any) -> None:
        """Give a context the communicator that its collectives need."""
        for group in self.description.groups:
            capsule = nccl.communicator(group, self.device()).capsule()
            # TensorRT may wait for the other ranks here, and does not say that it frees the GIL.
            with watchdog.waiting("TensorRT's set_communicator", group), watchdog.deadline():
                if not context.set_communicator(capsule):
                    raise api.failure(f"join the ranks {list(group)}")

    @cached_property
    def _counts(self) -> list[str]:
        return [name for name in self.engine if name.endswith(COUNT)]

    def state_buffers(self) -> dict[str, torch.Tensor]:
        """The state, under the names of both the inputs and the outputs that it is bound to."""
        state = self.state_on(self.device())
        return {name + end: x for name, x in state.items() for end in ("", NEXT)}

    def _specializes(self, key: Hashable) -> bool:
        """Whether these shapes are among the first, which get kernels of their own."""
        if self.compiles_each_shape and len(self._specialized) < _SPECIALIZED_SHAPES:
            self._specialized.add(key)
        elif self._specialized and key not in self._specialized and not self._warned:
            self._warned = True
            logger.warning(
                "TensorRT-RTX has compiled this engine for %d input shapes, and others will run on "
                "its slower generic kernels; pad the inputs to fewer shapes",
                len(self._specialized),
            )
        return key in self._specialized

    def _context_for(self, shapes: Mapping[str, Sequence[int]]) -> Any:
        """A context that is set to these input shapes."""
        key = _key(shapes)
        context = self._recent[key in self._specialized].pop(key, None)
        if context is None:
            profile = choose_profile(self.description.inputs, shapes)
            specialized = self._specializes(key)
            recent = self._recent[specialized]
            if len(recent) < _RECENT_SHAPES:
                context = self._contexts.create(specialized)
                self.join(context)
            else:
                context = recent.pop(next(iter(recent)))
            if profile != context.active_optimization_profile:
                stream = torch.cuda.current_stream().cuda_stream
                context.set_optimization_profile_async(profile, stream)
            for name, shape in shapes.items():
                if not context.set_input_shape(name, tuple(shape)):
                    raise api.failure(f"take {name} of shape {list(shape)}")
        self._recent[key in self._specialized][key] = context
        return context

    def _context_to_capture(self, shapes: Mapping[str, Sequence[int]]) -> Any:
        """The context that last ran these shapes, which from now on belongs to CUDA graphs."""
        key = _key(shapes)
        recent = self._recent[key in self._specialized]
        if key in recent:
            self._captured.setdefault(key, []).append(recent.pop(key))
        if key not in self._captured:
            raise EngineError(
                "call a TensorRT engine once with these shapes just before you capture it"
            )
        return self._captured[key][-1]

    def _ready_context(self, shapes: Mapping[str, Sequence[int]]) -> Any:
        capturing = torch.cuda.is_current_stream_capturing()
        return self._context_to_capture(shapes) if capturing else self._context_for(shapes)

    def _specs(self, context: Any) -> dict[str, Spec]:
        ports = self.description.outputs
        try:
            return {p.name: Spec(p.dtype, tuple(context.get_tensor_shape(p.name))) for p in ports}
        except ValueError:  # the length of an invalid shape is negative
            raise api.failure("work out the outputs' shapes") from None

    def output_specs(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
        with self._lock, torch.cuda.device(self.device()):
            return self._specs(self._ready_context(shapes))

    def run(
        self, inputs: Mapping[str, torch.Tensor], outputs: Mapping[str, torch.Tensor] | None = None
    ) -> dict[str, torch.Tensor]:
        device = self.device()
        with self._lock, torch.cuda.device(device):
            stream, capture = torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()
            if not capture:  # one context must not run on two streams at once
                if self._stream is not None and self._stream != stream:
                    stream.wait_stream(self._stream)
                self._stream = stream
            context = self._ready_context({name: x.shape for name, x in inputs.items()})
            results = {}
            for name, spec in self._specs(context).items():
                if outputs and _is_bindable(outputs[name]):
                    results[name] = outputs[name]
                else:
                    results[name] = torch.empty(spec.shape, dtype=spec.dtype, device=device)
            size = max(context.update_device_memory_size_for_shapes(), _ALIGNMENT)
            scratch = torch.empty(size, dtype=torch.uint8, device=device)
            context.set_device_memory(scratch.data_ptr(), size)
            bound = {name: _bindable(x) for name, x in inputs.items()} | results
            counts = {name: scratch.new_empty(1, dtype=torch.int64) for name in self._counts}
            bound |= self.state_buffers() | counts
            for name, tensor in bound.items():  # an empty tensor has no address, but needs one
                context.set_tensor_address(name, tensor.data_ptr() or scratch.data_ptr())
            with nccl.watched(self.description.groups, device):
                if not context.execute_async_v3(stream.cuda_stream):
                    raise api.failure("run the engine")
            for name, count in counts.items():
                output, _, axis = name.removesuffix(COUNT).rpartition(":")
                results[output] = results[output].narrow(int(axis), 0, int(count)).clone()
            if outputs is None:
                return results
            return {k: y if y is outputs[k] else outputs[k].copy_(y) for k, y in results.items()}


def _key(shapes: Mapping[str, Sequence[int]]) -> Hashable:
    return frozenset((name, *shape) for name, shape in shapes.items())


def _is_bindable(x: torch.Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % _ALIGNMENT == 0


def _bindable(x: torch.Tensor) -> torch.Tensor:
    return x if _is_bindable(x) else x.clone(memory_format=torch.contiguous_format)
