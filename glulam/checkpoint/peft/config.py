"""PEFT's adapter_config.json. A path here is a module's in the model that was trained."""

from __future__ import annotations

import math
import re
from typing import Any

from glulam.checkpoint.config import MOST_CHANNELS, Config, as_size, flag_in, section
from glulam.errors import CheckpointError

_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
"""PEFT names its variants of LoRA like this, so one that it adds later is refused too."""

_KNOWN = re.compile(r"use_(rslora|dora)|(runtime|eva|loftq|corda|astra|lora_ga)_config")
"""Of those, what is honoured, and what only serves an `init_lora_weights`."""

_PLAIN_STARTS = "gaussian", "eva", "orthogonal", "mica", "nora"
"""The `init_lora_weights` that leave the model's own weights as they are."""


class AdapterConfig:
    """What it cannot honour is refused when it is made, before any tensor is fetched."""

    def __init__(self, config: Config) -> None:
        numbers = "r", "lora_alpha"  # of which a null is a fault, and does not mean the default
        config = {key: x for key, x in config.items() if x is not None or key in numbers}
        if (kind := config.get("peft_type")) != "LORA":
            raise CheckpointError(f"peft_type is {kind!r:.80}, and glulam implements only 'LORA'")
        for key, value in config.items():
            is_set = value not in (False, []) and (value != {} or key != "megatron_config")
            if is_set and _VARIANT.fullmatch(key) and not _KNOWN.fullmatch(key):
                raise CheckpointError(f"{key} is set, and glulam does not implement that variant")
        start = config.get("init_lora_weights", True)
        if not isinstance(start, bool) and str(start).lower() not in _PLAIN_STARTS:
            raise CheckpointError(
                f"init_lora_weights is {start!r:.80}, so it may have been trained beside altered "
                "weights; have PEFT convert it to a plain LoRA, or merge it there"
            )
        self._config = config
        self.use_dora, self.lora_bias = flag_in(config, "use_dora"), flag_in(config, "lora_bias")
        self.ties_weights = flag_in(config, "ensure_weight_tying")
        self._use_rslora = flag_in(config, "use_rslora")
        self.version = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version")))[:3]))

    def rank(self, path: str) -> int:
        return as_size(*self._setting("r", "rank_pattern", path), MOST_CHANNELS)

    def scaling(self, path: str) -> float:
        key, alpha = self._setting("lora_alpha", "alpha_pattern", path)
        if type(alpha) not in (int, float) or not -1e30 < alpha < 1e30:
            raise CheckpointError(f"{key} must be a finite number, not {alpha!r:.80}")
        return alpha / (math.sqrt(self.rank(path)) if self._use_rslora else self.rank(path))

    def _setting(self, key: str, patterns: str, path: str) -> tuple[str, Any]:
        for pattern, value in section(self._config, patterns).items():
            if _match(patterns, rf"(.*\.)?({pattern})$", path):
                return f"{pattern!r} in {patterns}", value
        return key, self._config.get(key, 8)

    def targets_parameter(self, path: str) -> bool:
        return _ends_with(path, self._names("target_parameters"))

    def targets_module(self, path: str) -> bool | None:
        """None if the config leaves the choice to PEFT's table of families."""
        targets = self._config.get("target_modules")
        if self._selects("exclude_modules", path):
            return False
        if targets == "all-linear" or (targets is None and not self._names("target_parameters")):
            return None
        if isinstance(targets, str) or path in self._names("target_modules"):
            return self._selects("target_modules", path)
        layers = self._config.get("layers_to_transform", [])
        layers = layers if isinstance(layers, list) else [layers]
        number = re.search(r"\.(\d+)\.", path)
        is_chosen = not layers or bool(number and int(number[1]) in layers)
        return is_chosen and self._selects("target_modules", path)

    def token_indices(self, path: str) -> list[int]:
        """The rows of an embedding or a head that were trained."""
        given = self._config.get("trainable_token_indices")
        if isinstance(given, dict):  # a tied head may go by the embedding's entry
            own = [x for name, x in given.items() if path.endswith(name)] or [*given.values()]
            given = own[0] if len(own) == 1 else None
        if not isinstance(given, list) or not all(type(x) is int and x >= 0 for x in given):
            raise CheckpointError(f"trainable_token_indices must list the trained rows of {path}")
        return given

    def _selects(self, key: str, path: str) -> bool:
        if isinstance(pattern := self._config.get(key), str):
            return bool(pattern) and _match(key, pattern, path)
        return _ends_with(path, self._names(key))

    def _names(self, key: str) -> list[str]:
        names = self._config.get(key, [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise CheckpointError(f"{key} must be a list of names, not {names!r:.80}")
        return names


def _ends_with(path: str, names: list[str]) -> bool:
    return any(f".{path}".endswith(f".{name}") for name in names)


def _match(key: str, pattern: str, path: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, path))
    except re.error as error:
        raise CheckpointError(f"{key} has a pattern that is no regex ({error})") from error
