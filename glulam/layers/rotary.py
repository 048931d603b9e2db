"""The angles of rotary embeddings, and the scalings that stretch them over a longer context."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from glulam.errors import ArgumentError, unknown
from glulam.functional.elementwise import cos, mul, sin
from glulam.functional.shapes import unsqueeze
from glulam.functional.tensor import Value

Scaled = tuple[torch.Tensor, float]
"""Each pair's angle a position, and the factor on the cosines and sines."""


class RotaryTable:
    """For `size` channels of a head. `scaling` is a config's `rope_scaling`.

    Rows are computed when they are asked for, so there is no last position. This is no module,
    since `half` and `to_empty` must leave its frequencies alone.
    """

    def __init__(self, size: int, base: float, scaling: Mapping[str, Any] | None = None) -> None:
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
        plain = 1 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)
        try:
            inspect.signature(_SCALINGS[kind]).bind(plain, base, **options)
        except TypeError as error:
            raise ArgumentError(f"the rotary scaling {kind!r}: {error}") from None
        self.frequencies, self.gain = _SCALINGS[kind](plain, base, **options)
        if not (self.frequencies.isfinite() & (self.frequencies > 0)).all():
            raise ArgumentError(f"the rotary scaling {scaling} gives no positive frequencies")

    def __call__(self, positions: Value) -> tuple[Any, Any]:
        """Float32 cosines and sines of [batch, length, size / 2], for `functional.rotary`."""
        angles = mul(unsqueeze(positions, -1), self.frequencies)
        if self.gain == 1:
            return cos(angles), sin(angles)
        return cos(angles) * self.gain, sin(angles) * self.gain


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
    return _slowed(plain, factor, share), 1.0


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
    return _slowed(plain, factor, share), attention_factor or usual


_SCALINGS: dict[str, Callable[..., Scaled]] = {
    **dict.fromkeys(("none", "default"), lambda plain, base: (plain, 1.0)),
    "linear": lambda plain, base, factor: (plain / factor, 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
}
"""After the plain frequencies and their base, each takes the keys of its config."""
