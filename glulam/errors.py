"""The errors that glulam raises. Each is also the built-in error of its kind."""

from __future__ import annotations

import importlib
import importlib.util
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "DependencyError",
    "EngineError",
    "GlulamError",
    "ParallelError",
]


class GlulamError(Exception):
    """The base of all our errors. `layer` is the path of the layer that raised it, if any."""

    layer: str = ""
    raised_in: object = None

    def __str__(self) -> str:
        message = super().__str__()
        return f"{self.layer}: {message}" if self.layer else message


class ArgumentError(GlulamError, ValueError):
    """A name, shape, dtype, device or value that cannot be used."""


class CheckpointError(GlulamError, ValueError):
    """A checkpoint that is missing, damaged, or of a kind that glulam does not read."""


class DependencyError(GlulamError, ImportError):
    """An optional package that is needed and cannot be imported."""


class EngineError(GlulamError, RuntimeError):
    """An engine that cannot be built, saved, loaded or run."""


class ParallelError(GlulamError, RuntimeError):
    """A job whose ranks cannot work together."""


def unknown(kind: str, value: object, known: Iterable[str]) -> ArgumentError:
    """The error for a name that is not in a table."""
    return ArgumentError(f"unknown {kind} {value!r}; choose from {', '.join(sorted(known))}")


def whole_number(name: str, value: Any, most: int = 2**31 - 1, least: int = 1) -> int:
    """`value` as an int within bounds. It may be any kind of number that is whole, but no bool."""
    fits = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (fits and least <= value <= most and value % 1 == 0):
        kind = "a positive integer" if least == 1 else "an integer"
        bounds = f"at least {least} and at most {most:,}"
        raise ArgumentError(f"{name} must be {kind}, not {value!r}; {bounds}")
    return int(value)


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional module, or say what needs it and what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"pip install {package or module.partition('.')[0]}"
        raise DependencyError(f"{purpose} needs {module} ({error}); run `{remedy}`") from error


def installed(package: str) -> bool:
    """Whether an optional package is there, without importing it."""
    return importlib.util.find_spec(package) is not None
