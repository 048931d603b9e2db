"""Refusing those of TensorRT-LLM's arguments that would change a result and are not implemented."""

from __future__ import annotations

from typing import Any

from glulam.errors import ArgumentError


def _is_empty(value: Any) -> bool:
    """Model code passes None for what it does not use, or a list with a None for each layer."""
    return all(map(_is_empty, value)) if isinstance(value, list | tuple) else value is None


def refuse(missing: str, /, **arguments: Any) -> None:
    """Each of `arguments`, which would need the `missing` feature, must be empty or off."""
    for name, value in arguments.items():
        if bool(value) if isinstance(value, int) else not _is_empty(value):
            raise ArgumentError(f"{name} cannot be honoured, as glulam has no {missing}")


def refuse_unknown(arguments: dict[str, Any]) -> None:
    """Refuse keywords that are unknown, unless they are None. Even False might mean something."""
    refuse("such argument", **{name: not _is_empty(value) for name, value in arguments.items()})
