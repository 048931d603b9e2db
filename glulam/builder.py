"""`Builder`: turns a network into a plan, as in TensorRT-LLM."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from glulam.backends.choice import choose_backend, interpret
from glulam.backends.program import Program
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.build import build_program
from glulam.backends.tensorrt.translate import Translator
from glulam.dtypes import DTypeLike, as_float_dtype, dtype_name
from glulam.errors import ArgumentError
from glulam.graph.network import Network
from glulam.graph.ports import count_profiles

__all__ = ["Builder", "BuilderConfig"]


class BuilderConfig:
    """The options of one build. `Builder.create_builder_config` makes one."""

    def __init__(self, precision: str, backend: str) -> None:
        self.precision, self.backend = precision, backend


class Builder:
    """Creates networks and builds them. TensorRT is imported only if it is asked for."""

    @cached_property
    def trt_builder(self) -> Any:
        return api.create_builder()

    def create_network(self) -> Network:
        return Network(lambda network: Translator(network, api.create_network(self.trt_builder)))

    def create_builder_config(
        self, precision: DTypeLike = "float32", *, backend: str = "auto"
    ) -> BuilderConfig:
        """`precision` is only recorded: networks are strongly typed, so layers' dtypes rule."""
        return BuilderConfig(dtype_name(as_float_dtype(precision)), backend)

    def build_engine(self, network: Network, builder_config: BuilderConfig) -> bytes:
        """The plan, for `Session.from_serialized_engine`. A failed build raises."""
        return self._program(network, builder_config).serialize()

    def _program(self, network: Network, config: BuilderConfig) -> Program:
        raw = _has_raw_parts(network)
        backend = "tensorrt" if raw and config.backend == "auto" else choose_backend(config.backend)
        if backend == "tensorrt":
            return build_program(self.trt_builder, network)
        if raw:
            raise ArgumentError(
                f"the network has TensorRT layers or outputs that were added by hand, which the "
                f'{backend} backend cannot run; use backend="tensorrt"'
            )
        if not network._outputs:
            raise ArgumentError("the network has no output; call mark_output on a tensor")
        for port in network._ports:
            port.range(count_profiles(network._ports) - 1)
        return interpret(backend, network._graph(), network._ports)


def _has_raw_parts(network: Network) -> bool:
    """Whether some of the network exists only on TensorRT's side."""
    foreign = any(node.op == "foreign" for node in network._graph().nodes)
    exposed = network._translator is not None
    return foreign or (exposed and network.trt_network.num_outputs > len(network._outputs))
