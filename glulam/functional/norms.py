"""Layer, RMS and group norms. Each is computed in float32."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from glulam.errors import ArgumentError
from glulam.functional.elementwise import cast
from glulam.functional.shapes import view
from glulam.functional.tensor import Value, apply


def layer_norm(
    input: Value,
    normalized_shape: int | Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    use_diff_of_squares: bool = True,
) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes, rounded once.

    The variance is never taken as a difference of squares, which would cancel.
    """
    y = normalize(input, normalized_shape, eps, centered=True)
    return cast(affine(y, weight, bias), input.dtype)


def rms_norm(
    input: Value,
    normalized_shape: int | Sequence[int],
    num_groups: Any = 1,
    weight: Any = None,
    eps: float = 1e-6,
) -> Any:
    """x / sqrt(mean(x^2) + eps) over the last axes, rounded, and then times `weight`.

    The last axis may be `num_groups` equal groups. Without that argument, `weight` may come third.
    """
    if not isinstance(num_groups, numbers.Real):  # the older order: the weight, and then eps
        if isinstance(weight, numbers.Real):
            weight, eps = None, float(weight)
        if num_groups is not None and weight is not None:
            raise ArgumentError("rms_norm was given two weights: as its third argument, and after")
        num_groups, weight = 1, weight if num_groups is None else num_groups
    y = normalize(input, normalized_shape, eps, centered=False, groups=num_groups)
    return cast(affine(cast(y, input.dtype), weight, None), input.dtype)


def group_norm(
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Any:
    """A layer norm over each group of the channels of [batch, channels, ...]."""
    if len(input.shape) < 2:
        raise ArgumentError(f"group_norm needs [batch, channels, ...], not {list(input.shape)}")
    _check_groups(input.shape[1], num_groups)
    y = normalize(input, input.shape[1:], eps, centered=True, groups=num_groups)
    by_channel = [-1, *[1] * (len(input.shape) - 2)]
    weight, bias = (x if x is None else view(x, by_channel) for x in (weight, bias))
    return cast(affine(y, weight, bias), input.dtype)


def normalize(
    x: Value, last_axes: int | Sequence[int], eps: float, *, centered: bool, groups: int = 1
) -> Any:
    """`x` in float32, over the root mean square of each of `groups` runs of its `last_axes`."""
    lengths = tuple(last_axes) if isinstance(last_axes, Sequence) else (last_axes,)
    if not lengths or tuple(x.shape[-len(lengths) :]) != lengths:
        raise ArgumentError(f"a norm over {list(lengths)} cannot take the shape {list(x.shape)}")
    if len(lengths) == groups == 1:
        return apply("normalize", x, eps=float(eps), centered=centered)
    _check_groups(lengths[0] if centered else lengths[-1], groups)
    rows = view(x, [*[0] * (len(x.shape) - len(lengths)), groups, -1])
    y = apply("normalize", rows, eps=float(eps), centered=centered)
    return view(y, x.shape, zero_is_placeholder=False)


def _check_groups(channels: int, groups: int) -> None:
    if groups != 1 and (groups < 1 or channels == -1 or channels % groups):
        raise ArgumentError(f"{channels} channels are not {groups} equal groups")


def affine(y: Any, weight: Value | None, bias: Value | None) -> Any:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias
