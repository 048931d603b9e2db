"""The angles of rotary embeddings, and the scalings that stretch them over a longer context."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from glulam.errors import ArgumentError, unknown
from glulam.functional.elementwise import cast, cos, exp, log, maximum, mul, sin, where
from glulam.functional.shapes import expand_dims, unsqueeze
from glulam.functional.tensor import Value


class Scaled(NamedTuple):
    """Each pair's angle a position, and the factor on the cosines and sines.

    A sequence of more than `limit` tokens has the `longer` frequencies, or else a base that grows
    with its length, at the rate `growth`.
    """

    frequencies: torch.Tensor
    gain: float = 1.0
    limit: int = 0
    longer: torch.Tensor | None = None
    growth: float = 0.0


class RotaryTable:
    """For `size` channels of a head. `scaling` is a config's `rope_scaling`.

    Rows are computed when they are asked for, so there is no last position. This is no module,
    since `half` and `to_empty` must leave its frequencies alone.
    """

    def __init__(
        self, size: int, base: float, scaling: Mapping[str, Any] | None = None, longest: int = 1024
    ) -> None:
        """`longest` is the config's `max_position_embeddings`, which some scalings refer to."""
        if size < 2 or size % 2 or not base > 1:
            raise ArgumentError(
                f"a rotary embedding needs pairs of channels and a base above 1, not {size} "
                f"channels and {base}"
            )
        options = {key: value for key, value in (scaling or {}).items() if value is not None}
        kind = str(options.pop("rope_type", options.pop("type", "none")))
        if kind not in _SCALINGS:
            raise unknown("rotary scaling", kind, _SCALINGS)
        if options.pop("rope_theta", base) != base:
            raise ArgumentError(f"the scaling's rope_theta is not the rotary base, {base}")
        if kind in ("dynamic", "longrope"):
            options.setdefault("max_position_embeddings", longest)
        self.key = repr((size, base, kind, options))
        plain = 1 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)
        try:
            inspect.signature(_SCALINGS[kind]).bind(plain, base, **options)
        except TypeError as error:
            raise ArgumentError(f"the rotary scaling {kind!r}: {error}") from None
        self.scaled = _SCALINGS[kind](plain, base, **options)
        if not (self.scaled.frequencies.isfinite() & (self.scaled.frequencies > 0)).all():
            raise ArgumentError(f"the rotary scaling {scaling} gives no positive frequencies")

    def __call__(self, positions: Value, lengths: Any = None) -> tuple[Any, Any]:
        """Float32 cosines and sines of [batch, length, size / 2], for `functional.rotary`.

        `lengths` [batch] are those of the whole sequences, on which some scalings depend.
        """
        frequencies, gain, limit, longer, growth = self.scaled
        lengths = cast(expand_dims(lengths, (1, 2)), torch.float32) if limit else lengths
        if longer is not None:
            frequencies = where(lengths > limit, longer, frequencies)
        elif growth:
            stretch = growth * maximum(lengths, limit) / limit - (growth - 1)
            shares = torch.linspace(0, -1, len(frequencies), device="cpu")
            frequencies = mul(exp(mul(log(stretch), shares)), frequencies)
        angles = mul(unsqueeze(positions, -1), frequencies)
        if gain == 1:
            return cos(angles), sin(angles)
        return cos(angles) * gain, sin(angles) * gain


def _slowed(plain: torch.Tensor, factor: float, share: torch.Tensor) -> torch.Tensor:
    """Each frequency, moved its `share` of the way to one that is `factor` times as slow."""
    return torch.lerp(plain, plain / factor, share.clamp(0, 1))


def _llama3(
    plain: torch.Tensor,
    base: float,
    factor: float,
    low_freq_factor: float,
    high_freq_factor: float,
    original_max_position_embeddings: int,
) -> Scaled:
    """Pairs that made few turns in the original context are slowed, and those with many are not."""
    turns = plain * original_max_position_embeddings / math.tau
    share = (high_freq_factor - turns) / (high_freq_factor - low_freq_factor)
    return Scaled(_slowed(plain, factor, share))


def _yarn(
    plain: torch.Tensor,
    base: float,
    factor: float,
    original_max_position_embeddings: int,
    beta_fast: float = 32,
    beta_slow: float = 1,
    truncate: bool = True,
    attention_factor: float | None = None,
    mscale: float = 0,
    mscale_all_dim: float = 0,
) -> Scaled:
    """Like Llama 3's, but the share grows evenly from pair to pair, and the scores grow too."""

    def pair_with(turns: float) -> float:
        return len(plain) * math.log(original_max_position_embeddings / turns / math.tau, base)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = max(pair_with(beta_fast), 0), min(pair_with(beta_slow), 2 * len(plain) - 1)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    share = (torch.arange(len(plain), device="cpu") - first) / (last - first or 1e-3)
    usual = gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1)
    return Scaled(_slowed(plain, factor, share), attention_factor or usual)


def _dynamic(
    plain: torch.Tensor, base: float, factor: float, max_position_embeddings: int
) -> Scaled:
    return Scaled(plain, limit=max_position_embeddings, growth=factor)


def _longrope(
    plain: torch.Tensor,
    base: float,
    short_factor: list[float],
    long_factor: list[float],
    original_max_position_embeddings: int,
    max_position_embeddings: int,
    factor: float | None = None,
    attention_factor: float | None = None,
) -> Scaled:
    """Each pair has a factor of its own, and another once a sequence outgrows the first context."""
    if not len(short_factor) == len(long_factor) == len(plain) or min(long_factor) <= 0:
        raise ArgumentError(f"short_factor and long_factor each need {len(plain)} positive numbers")
    limit = original_max_position_embeddings
    usual = math.sqrt(1 + math.log(max(factor or max_position_embeddings / limit, 1), limit))
    short, long = (plain / plain.new_tensor(each) for each in (short_factor, long_factor))
    return Scaled(short, attention_factor or usual, limit, long)


_SCALINGS: dict[str, Callable[..., Scaled]] = {
    **dict.fromkeys(("none", "default"), lambda plain, base: Scaled(plain)),
    "linear": lambda plain, base, factor: Scaled(plain / factor),
    "dynamic": _dynamic,
    "longrope": _longrope,
    "llama3": _llama3,
    "yarn": _yarn,
}
"""After the plain frequencies and their base, each takes the keys of its config."""
