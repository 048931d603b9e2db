"""Attributes of a package that are imported when they are first used."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def attributes(package: str, source: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A `__getattr__` and a `__dir__` that give a package its submodules and `source`'s names."""

    def find(name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if name.isidentifier() and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        module = importlib.import_module(source)
        if name not in ("__all__", *module.__all__):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        setattr(sys.modules[package], name, value := getattr(module, name))
        return value

    return find, lambda: sorted({*vars(sys.modules[package]), *sys.modules[package].__all__})
