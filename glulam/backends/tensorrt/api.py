"""TensorRT itself, and every difference between `tensorrt` and `tensorrt_rtx`."""

from __future__ import annotations

import collections
import functools
import importlib
import logging
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from glulam import logger
from glulam.dtypes import TENSORRT_NAMES, DTypeLike, as_dtype, dtype_name
from glulam.errors import ArgumentError, DependencyError, EngineError, installed

_PACKAGES = {"tensorrt": (10, 13), "tensorrt_rtx": (1, 0)}
"""Each with the oldest version that has our calls."""

_errors: collections.deque[str] = collections.deque(maxlen=4)
_filtering = threading.RLock()  # all threads share the warning filters


@functools.cache
def installed_name() -> str | None:
    """The package in use. Of two, that is the data-centre TensorRT unless it is broken."""
    names = list(filter(installed, _PACKAGES))
    if len(names) > 1:
        try:
            _import(names[0])
        except DependencyError as error:
            logger.warning("using %s, as %s", names[1], error)
            return names[1]
    return next(iter(names), None)


def _import(name: str) -> Any:
    try:
        package = importlib.import_module(name)
        found = tuple(map(int, re.findall(r"\d+", package.__version__)))
    except Exception as error:  # a library that is missing gives an OSError
        raise DependencyError(f"{name} cannot be imported ({error}); install it again") from error
    if found < _PACKAGES[name]:
        oldest = ".".join(map(str, _PACKAGES[name]))
        raise DependencyError(f"{name} {package.__version__} is older than {oldest}; upgrade it")
    return package


def is_rtx() -> bool:
    return installed_name() == "tensorrt_rtx"


@functools.cache
def library() -> Any:
    name = installed_name()
    if name is None:
        raise DependencyError(
            "the TensorRT backend needs tensorrt or tensorrt_rtx; run `pip install tensorrt` or "
            '`pip install tensorrt-rtx==1.6.1.120`, or choose backend="triton" or "torch"'
        )
    return _import(name)


def version() -> str:
    """Such as "tensorrt_rtx 1.6.1.120". An engine loads only in the version that built it."""
    return f"{library().__name__} {library().__version__}"


def str_dtype_to_trt(dtype: DTypeLike) -> Any:
    """The TensorRT dtype of this name."""
    torch_dtype = as_dtype(dtype)
    if torch_dtype not in TENSORRT_NAMES:
        raise ArgumentError(f"TensorRT has no {dtype_name(torch_dtype)}; use float32")
    return getattr(library().DataType, TENSORRT_NAMES[torch_dtype])


@functools.cache
def trt_logger() -> Any:
    """Passes TensorRT's messages to our log, and keeps its errors for `failure`."""
    trt = library()
    levels = {trt.ILogger.WARNING: logging.WARNING, trt.ILogger.INFO: logging.DEBUG}

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                _errors.append(message)
            level = logging.INFO if "default stream" in message else levels.get(severity)
            logging.getLogger("glulam").log(level or logging.DEBUG, "TensorRT: %s", message)

    return Logger()


def failure(what: str, remedy: str = "") -> EngineError:
    """The error for a call that returned None or False, with the reasons that TensorRT logged."""
    reasons = " ".join(dict.fromkeys(_errors)) or "it gave no reason"
    _errors.clear()
    return EngineError(f"{version()} could not {what}: {reasons}{remedy and '; '}{remedy}")


def start(kind: str) -> Any:
    """A "Builder" or a "Runtime". The bindings raise a TypeError where TensorRT makes none."""
    make, log = getattr(library(), kind), trt_logger()
    try:
        return make(log)
    except TypeError as error:
        remedy = "install its build for a CUDA version that the driver supports"
        raise failure("start CUDA", remedy) from error


def create_builder() -> Any:
    if not is_rtx() and installed_name() and not torch.cuda.is_available():
        raise EngineError(f"{version()} needs a GPU to build; tensorrt-rtx builds without one")
    return start("Builder")


def create_network(builder: Any) -> Any:
    """A strongly typed network. From TensorRT 11 there is no other kind."""
    flag = getattr(library().NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    return builder.create_network(0 if flag is None else 1 << int(flag))


def need_strong_types(network: Any) -> None:
    """Refuse a network in which TensorRT would choose the precisions."""
    if not hasattr(network, "add_input"):
        raise ArgumentError(f"expected an INetworkDefinition, not {type(network).__name__}")
    flag = getattr(library().NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    weak_types_exist = hasattr(library().BuilderFlag, "FP16")
    if weak_types_exist and not network.get_flag(flag):
        raise ArgumentError("the TensorRT network must be created with the flag STRONGLY_TYPED")


def create_config(builder: Any) -> Any:
    """A build configuration in which float32 means float32."""
    flags, config = library().BuilderFlag, builder.create_builder_config()
    if hasattr(flags, "TF32"):
        config.clear_flag(flags.TF32)
    return config


def refit_obstacle() -> str:
    """Why an engine is not to be built for TensorRT's refitter here; empty if nothing is known."""
    if not torch.cuda.is_available():
        return "it needs a GPU for that"
    if not is_rtx() and library().__version__.startswith("11.3."):  # from its release notes
        return "this version may drop a bias from such an engine"
    return ""


def allow_collectives(config: Any) -> None:
    """They are a preview feature in TensorRT 10.16."""
    preview = getattr(getattr(library(), "PreviewFeature", None), "MULTIDEVICE_RUNTIME_10_16", None)
    if preview is not None and not is_rtx():
        config.set_preview_feature(preview, True)


@contextmanager
def timing_cache_calls() -> Iterator[None]:
    """TensorRT-RTX times nothing. It accepts a timing cache, with a warning at each call."""
    with _filtering, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        yield


def rounds_float32() -> bool:
    """Whether float32 is multiplied in TF32, whatever the builder's flags say."""
    return is_rtx() and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


@functools.cache
def warn_of_tf32() -> None:
    if rounds_float32():
        logger.warning(
            "TensorRT-RTX multiplies float32 in TF32, with an error near 3e-4, "
            "unless NVIDIA_TF32_OVERRIDE=0 is in the environment"
        )


def normalization(network: Any) -> str:
    """The method that adds a layer norm. Its first form is deprecated where there is a second."""
    return (
        "add_normalization_v2" if hasattr(network, "add_normalization_v2") else "add_normalization"
    )


def need_layer(network: Any, method: str, purpose: str) -> None:
    """Refuse a TensorRT that is too old for a layer."""
    if not hasattr(network, method):
        raise EngineError(f'{version()} has no {purpose}; upgrade it, or use backend="triton"')


class Contexts:
    """Makes an engine's execution contexts, whose scratch memory the caller supplies.

    TensorRT-RTX has generic kernels, and far faster ones that it compiles for one shape. Left to
    itself it does that in the background, and results change between calls. Here a `specialized`
    context compiles before it runs, and another never does. They share what was compiled.
    """

    def __init__(self, engine: Any) -> None:
        self._engine, self._cache = engine, None
        self._options = {specialized: self._option(specialized) for specialized in (False, True)}

    def _option(self, specialized: bool) -> Any:
        allocation = library().ExecutionContextAllocationStrategy.USER_MANAGED
        if not is_rtx():
            return allocation
        config = self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(allocation)
        when = library().DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = (
            when.EAGER if specialized else when.NONE
        )
        if self._cache is None:
            self._cache = config.create_runtime_cache()
        config.set_runtime_cache(self._cache)
        return config

    def create(self, specialized: bool) -> Any:
        return create_context(self._engine, self._options[specialized])


def create_context(engine: Any, *option: Any) -> Any:
    context = engine.create_execution_context(*option)
    if context is None:
        remedy = "NVIDIA_TF32_OVERRIDE must be as it was when the engine was built"
        raise failure("create an execution context", remedy if is_rtx() else "")
    return context


def refusal_remedy() -> str:
    """What to try when an engine does not load."""
    gpu = torch.cuda.get_device_name()
    if is_rtx() and torch.cuda.get_device_capability() == (9, 0):
        return (
            f"on {gpu} use tensorrt-rtx 1.6.1.120 (1.7 refuses Hopper) and build the engine "
            'with it, or use backend="triton"'
        )
    return f'build the engine again with this version on {gpu}, or use backend="triton"'
