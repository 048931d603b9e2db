"""SGLang's kernels without its server, which needs some eighty packages and a process group.

The kernels ask the server about the platform and about its options. Here the platform is CUDA and
every option is off, which is their default.
"""

from __future__ import annotations

import functools
import importlib
import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

EXPERTS = "sglang.srt.layers.moe.moe_runner.triton_utils"

_SERVER = ("sglang.srt", "sgl_kernel")
_KEPT = ("sglang.srt.environ", EXPERTS)
_EMPTIED = ("sglang", "sglang.kernels.ops")
"""Packages whose `__init__.py` would import all the rest."""


class _Off:
    """False, and so is whatever is taken from it. As a context it does nothing."""

    def __getattr__(self, _: str) -> _Off:
        return self

    def __call__(self, *_: Any, **__: Any) -> _Off:
        return self

    def __bool__(self, *_: Any) -> bool:
        return False

    __enter__, __exit__ = __call__, __bool__


def _undecorated(target: Any = None, *_: Any, **__: Any) -> Any:
    return target if callable(target) else _undecorated


_ANSWERS = {
    "is_cuda": lambda: True,
    "is_sm90_supported": lambda: torch.cuda.get_device_capability()[0] == 9,
    "get_device_name": lambda *index: torch.cuda.get_device_name(*index),
    "get_moe_padding_size": lambda _: 0,
    "get_exec": lambda: SimpleNamespace(  # this option goes to a kernel, so it must be a bool
        moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False), deterministic=_Off()
    ),
    "register_custom_op": _undecorated,
    "register_fake_if_exists": _undecorated,
}


def _answer(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _ANSWERS.get(name, _Off())


class _StandIn(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(_KEPT) or not (name in _EMPTIED or name.startswith(_SERVER)):
            return None
        spec, real = ModuleSpec(name, self), PathFinder.find_spec(name, path)
        spec.submodule_search_locations = list((real and real.submodule_search_locations) or ())
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ not in _EMPTIED:
            vars(module)["__getattr__"] = _answer


@functools.cache
def _stand_in() -> None:
    sys.meta_path.insert(0, _StandIn())
    importlib.import_module("sglang._logging_once").install_logging_once()
    logging.getLogger("sglang").setLevel(logging.ERROR)


def sglang_module(name: str) -> Any:
    _stand_in()
    return importlib.import_module(name)


def compile_together(*first_calls: Callable[[], Any]) -> None:
    """Each runs nvcc for a quarter of a minute or more. A failure shows again in the real call."""
    with ThreadPoolExecutor(len(first_calls)) as pool:
        for call in first_calls:
            pool.submit(call)
