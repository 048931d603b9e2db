"""A checkpoint's JSON files, the numbers in them, and the limits on both."""

from __future__ import annotations

import json
import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from glulam.errors import CheckpointError, GlulamError
from glulam.models.config import MOST_LAYERS as MOST_LAYERS

Config: TypeAlias = dict[str, Any]

MOST_BYTES, MOST_DEPTH = 256 << 20, 64
MOST_RANKS, MOST_CHANNELS = 4096, 1 << 24


def parse_json(name: str, text: bytes, nulls: bool = False) -> Config:
    """A JSON object in any Unicode encoding. A key that is null is left out, unless `nulls`."""
    too_deep = CheckpointError(f"{name} is nested more than {MOST_DEPTH} levels deep")
    try:
        config = json.loads(text, object_hook=None if nulls else _set_keys)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise CheckpointError(f"{name} cannot be read as JSON ({error})") from error
    if not isinstance(config, dict):
        raise CheckpointError(f"{name} must hold a JSON object, not a {type(config).__name__}")
    level: list[Any] = [config]
    for _ in range(MOST_DEPTH):
        children = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for values in children for x in values if isinstance(x, dict | list)]
    if level:
        raise too_deep
    return config


def _set_keys(config: Config) -> Config:
    """The keys that are not null. A null `norm_topk_prob` is false, as it is to transformers."""
    unset = {"norm_topk_prob": False} if "norm_topk_prob" in config else {}
    return unset | {key: value for key, value in config.items() if value is not None}


def without_nulls(config: Config) -> Config:
    """A config as `parse_json` gives it by default."""
    return json.loads(json.dumps(config), object_hook=_set_keys)


def section(config: Config, key: str) -> Config:
    """An object inside a config; empty if it is unset."""
    found = config.get(key, {})
    if not isinstance(found, dict):
        raise CheckpointError(f"{key} must be an object, not {found!r:.80}")
    return found


def flag_in(config: Config, key: str) -> bool:
    """A config's truth value; false if it is unset."""
    if (flag := config.get(key, False)) not in (True, False):
        raise CheckpointError(f"{key} must be true or false, not {flag!r:.80}")
    return bool(flag)


def number_in(config: Config, key: str) -> float:
    """A config's positive number, which must be set."""
    number = config.get(key)
    if not isinstance(number, int | float) or isinstance(number, bool) or not 0 < number < math.inf:
        raise CheckpointError(f"{key} must be a positive number, not {number!r:.80}")
    return float(number)


def size_in(config: Config, key: str, most: int = MOST_CHANNELS) -> int | None:
    """A config's positive whole number, if it is set."""
    return as_size(key, config[key], most) if key in config else None


def as_size(name: str, size: Any, most: int, kind: type[GlulamError] = CheckpointError) -> int:
    """A whole number from 1 to `most`, of whatever type."""
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    if not is_number or size < 1 or size % 1:
        raise kind(f"{name} must be a positive whole number, not {size!r:.80}")
    if size > most:
        raise kind(f"{name} is {size!s:.80}, and the limit is {most:,}")
    return int(size)


def refuse_others(config: Config, fixed: Config) -> None:
    """Refuse a key of `fixed` that has another value than the one that we implement."""
    for key, value in fixed.items():
        if config.get(key) not in (None, value):
            raise CheckpointError(f"{key} is {config[key]!r:.80}, which glulam does not implement")


@contextmanager
def describing(what: str) -> Iterator[None]:
    """While layers are made from a config, whatever they refuse is the config's fault."""
    try:
        yield
    except CheckpointError:
        raise
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CheckpointError(f"config.json describes no {what} of ours: {error}") from error
