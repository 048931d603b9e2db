"""`Builder`: turns a network into a plan, as in TensorRT-LLM."""

from __future__ import annotations

import json
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from glulam.backends.choice import CHOICES, choose_backend, interpreter_for
from glulam.backends.program import Program
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.build import build_program, refit_plan, translator_into
from glulam.backends.tensorrt.options import Options
from glulam.dtypes import DTypeLike, as_float_dtype, dtype_name
from glulam.errors import ArgumentError, unknown
from glulam.graph.network import Network
from glulam.graph.passes.freeze import freeze
from glulam.graph.plugin_config import PluginConfig
from glulam.graph.ports import count_profiles
from glulam.runtime.storage.plan import MARKER, load_program, serialize

__all__ = ["Builder", "BuilderConfig"]


class BuilderConfig:
    """The options of a build, as attributes. `Builder.create_builder_config` makes one."""

    backend: str

    def __init__(self, options: Options, **attributes: Any) -> None:
        vars(self).update(attributes)
        self._options, self.plugin_config = options, PluginConfig()

    @property
    def trt_builder_config(self) -> Any:
        """The `IBuilderConfig`, for flags, memory limits and profiles of your own."""
        return self._options.config


class Builder:
    """Creates networks and builds them. TensorRT is imported only if it is asked for."""

    @cached_property
    def trt_builder(self) -> Any:
        return api.create_builder()

    def create_network(self, trt_network: Any = None) -> Network:
        """An empty network, or one that adds its layers to a strongly typed TensorRT network."""
        if trt_network is None:
            return Network(lambda net: translator_into(net, api.create_network(self.trt_builder)))
        api.need_strong_types(trt_network)
        network = Network(lambda net: translator_into(net, trt_network))
        network._tensorrt()
        return network

    def create_builder_config(
        self,
        precision: DTypeLike = "float32",
        timing_cache: Any = None,
        tensor_parallel: int = 1,
        use_refit: bool = False,
        int8: bool = False,
        strongly_typed: bool = True,
        opt_level: int | None = None,
        *,
        backend: str = "auto",
        **kwargs: Any,
    ) -> BuilderConfig:
        """The options for `build_engine`.

        `timing_cache` (a path or an `ITimingCache`), `use_refit` and `opt_level` go to TensorRT.
        All else but `backend` is only kept: networks are strongly typed, so layers' dtypes rule.
        """
        if backend not in CHOICES:
            raise unknown("backend", backend, CHOICES)
        if opt_level not in (None, *range(6)):
            raise ArgumentError(f"opt_level must be from 0 to 5, not {opt_level!r}")
        return BuilderConfig(
            Options(lambda: self.trt_builder, timing_cache, opt_level, use_refit),
            precision=dtype_name(as_float_dtype(precision)),
            tensor_parallel=tensor_parallel,
            use_refit=use_refit,
            int8=int8,
            strongly_typed=strongly_typed,
            opt_level=opt_level,
            backend=backend,
            **kwargs,
        )

    def build_engine(self, network: Network, builder_config: BuilderConfig) -> bytes:
        """The plan, for `Session.from_serialized_engine`. A failed build raises."""
        builder_config.plugin_config = network.plugin_config
        return serialize(self._program(network, builder_config))

    def refit_engine(self, network: Network, engine_buffer: Any) -> bytes:
        """The plan with the weights of `network`, which is otherwise like the one it was built of.

        A TensorRT plan must have been built with `use_refit=True`.
        """
        plan = bytes(engine_buffer)
        if not plan.startswith(MARKER):
            return refit_plan(plan, network, self.trt_builder)
        old = load_program(plan).description
        new = self._program(network, self.create_builder_config(backend=old.backend))
        if (new.description.inputs, new.description.outputs) != (old.inputs, old.outputs):
            raise ArgumentError(
                "the network's inputs or outputs differ from the engine's; build a new engine"
            )
        return serialize(new)

    @staticmethod
    def save_timing_cache(builder_config: BuilderConfig, out_path: str | PathLike[str]) -> bool:
        """Write what TensorRT has timed, for `timing_cache=`. False if TensorRT is not in use."""
        if builder_config.backend not in ("auto", "tensorrt") or not api.installed_name():
            return False
        with api.timing_cache_calls():
            data = bytes(builder_config._options.cache.serialize())
        Path(out_path).expanduser().write_bytes(data)
        return True

    @staticmethod
    def save_config(builder_config: BuilderConfig, config_path: str | PathLike[str]) -> None:
        """Write the attributes, and the plugin options of the last network built, as JSON."""
        attributes = {k: v for k, v in vars(builder_config).items() if k != "_options"}
        plugins = vars(attributes.pop("plugin_config"))
        config = {"builder_config": attributes, "plugin_config": plugins}
        Path(config_path).expanduser().write_text(json.dumps(config, indent=2, default=str) + "\n")

    def _program(self, network: Network, config: BuilderConfig) -> Program:
        raw = network._has_raw_parts()
        name = "tensorrt" if raw and config.backend in ("auto", "fastest") else config.backend
        backend = choose_backend(name, (node.dtype for node in network._graph().nodes))
        if backend == "tensorrt":
            return build_program(network, config._options)
        if raw:
            raise ArgumentError(
                f"the network has TensorRT layers, inputs or outputs that were added by hand, "
                f'which the {backend} backend cannot run; use backend="tensorrt"'
            )
        if not network._outputs:
            raise ArgumentError("the network has no output; call mark_output on a tensor")
        for port in network._ports:  # raises for a dynamic axis that has no range
            port.range(count_profiles(network._ports) - 1)
        interpreter = interpreter_for(backend)
        return interpreter(freeze(network._graph(), interpreter.arrange), network._ports)
