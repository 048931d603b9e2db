"""`SamplingParams`: how the next token is chosen, and when a text ends."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from glulam.errors import ArgumentError, whole_number
from glulam.layers.arguments import refuse

_RANGES = {
    "temperature": (0, 1e30),
    "top_p": (0, 1),
    "repetition_penalty": (1e-30, 1e30),
    "presence_penalty": (-1e30, 1e30),
    "frequency_penalty": (-1e30, 1e30),
}
_MOST_TEXTS = 2**16


@dataclass(kw_only=True)
class SamplingParams:
    """Greedy, unless `temperature` (above 0), `top_k` or `top_p` is given.

    `stop` holds strings, and `stop_token_ids` tokens, that end a text besides the model's own end
    tokens, whose place `end_id` takes. `pad_id` changes nothing, since no result is padded.
    """

    max_tokens: int = 32
    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    end_id: int | None = None
    pad_id: int | None = None
    ignore_eos: bool = False
    use_beam_search: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        refuse("beam search", use_beam_search=self.use_beam_search)
        self.max_tokens = whole_number("max_tokens", self.max_tokens)
        self.n = whole_number("n", self.n, _MOST_TEXTS)
        for name, least in (("top_k", -1), ("min_tokens", 0), ("end_id", -1), ("seed", -(2**63))):
            if (value := getattr(self, name)) is not None:
                most = 2**64 - 1 if name == "seed" else 2**31 - 1
                setattr(self, name, whole_number(name, value, most, least))
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            number = float(value) if isinstance(value, numbers.Real) else math.nan
            if value is not None and not low <= number <= high:
                raise ArgumentError(f"{name} must be from {low:g} to {high:g}, not {value!r}")
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise ArgumentError(f"stop must hold strings that are not empty, not {self.stop!r}")
        if isinstance(self.stop, set):  # ranks compare these, and each process has its own order
            self.stop = sorted(self.stop)
        if not isinstance(self.stop_token_ids, list | tuple | set | None):
            raise ArgumentError(f"stop_token_ids must be a list, not {self.stop_token_ids!r}")
        for token in self.stop_token_ids or ():
            whole_number("each of stop_token_ids", token, least=0)

    @property
    def stop_strings(self) -> list[str]:
        listed = isinstance(self.stop, list | tuple | set | None)
        return list(self.stop or ()) if listed else [self.stop]  # type: ignore[list-item]

    @property
    def is_greedy(self) -> bool:
        unset = (self.temperature, self.top_k, self.top_p) == (None, None, None)
        return unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0
