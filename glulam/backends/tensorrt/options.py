"""The options of a build, as TensorRT's `IBuilderConfig`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from glulam import logger
from glulam.backends.tensorrt import api
from glulam.errors import ArgumentError
from glulam.graph.ports import Port, count_profiles


@dataclass
class Options:
    """Each build gets a new `IBuilderConfig`, unless the user has taken `config` to adjust it.

    `builder` gives TensorRT's builder, so that TensorRT is imported only when it is needed.
    A `named` engine carries what `refit_engine` needs, without being built for TensorRT's refitter.
    """

    builder: Callable[[], Any]
    timing_cache: Any = None
    opt_level: int | None = None
    refit: bool = False
    named: bool = False
    _profiled: Sequence[Port] | None = field(default=None, init=False)

    @cached_property
    def config(self) -> Any:
        return self._new_config()

    @cached_property
    def cache(self) -> Any:
        """The `ITimingCache` that all builds with these options share."""
        source = self.timing_cache
        if source is not None and not isinstance(source, str | os.PathLike):
            return source
        data = b""
        if source is not None and (path := Path(source).expanduser()).is_file():
            data = path.read_bytes()
        elif source is not None:
            logger.info("there is no timing cache at %s yet; starting an empty one", source)
        with api.timing_cache_calls():
            return self.builder().create_builder_config().create_timing_cache(data)

    def _new_config(self) -> Any:
        config = api.create_config(self.builder())
        if self.opt_level is not None:
            config.builder_optimization_level = self.opt_level
        with api.timing_cache_calls():
            if not config.set_timing_cache(self.cache, False):
                raise api.failure("use the timing cache", "delete it, if it is of another GPU")
        return config

    @property
    def has_own_profiles(self) -> bool:
        """Whether the user added optimization profiles, which then stand in for `dim_range`."""
        taken = "config" in vars(self)
        return taken and self._profiled is None and self.config.num_optimization_profiles > 0

    def config_for(self, inputs: Sequence[Port]) -> Any:
        """A configuration with the optimization profiles of these inputs."""
        config = vars(self).get("config") or self._new_config()
        if config.num_optimization_profiles:
            if self._profiled not in (None, inputs):
                raise ArgumentError(
                    "trt_builder_config holds the profiles of another network, and TensorRT "
                    "cannot remove them; call create_builder_config again"
                )
            return config
        ranges = [[port.range(index) for port in inputs] for index in range(count_profiles(inputs))]
        for bounds in ranges:
            profile = self.builder().create_optimization_profile()
            for port, shapes in zip(inputs, bounds, strict=True):
                profile.set_shape(port.name, *shapes)
            config.add_optimization_profile(profile)
        if "config" in vars(self):
            self._profiled = inputs
        return config
