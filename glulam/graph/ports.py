"""An engine's inputs and outputs, and the shapes that each optimization profile allows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from glulam.errors import ArgumentError
from glulam.graph.shapes import DYNAMIC, LONGEST_AXIS, Dim, Spec


class ShapeRange(NamedTuple):
    """The smallest shape, the one to tune for, and the largest."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def holds(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.min) and all(
            low <= length <= high
            for low, length, high in zip(self.min, shape, self.max, strict=True)
        )

    def __str__(self) -> str:
        bounds = zip(self.min, self.max, strict=True)
        return f"[{', '.join(str(a) if a == b else f'{a}..{b}' for a, b in bounds)}]"


@dataclass(frozen=True)
class Port:
    """An input, an output or a state. An input has one range for each profile.

    `axes` has a name for each -1 in an input's `shape`. Axes of one name have one length.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    ranges: tuple[ShapeRange, ...] = ()
    axes: tuple[str, ...] = field(default=(), compare=False)

    @property
    def spec(self) -> Spec:
        names = iter(self.axes)
        lengths = (Dim.of(next(names)) if n == DYNAMIC else n for n in self.shape)
        return Spec(self.dtype, tuple(lengths))

    def range(self, profile: int) -> ShapeRange:
        """The range in one profile. An input with a single range has it in all."""
        if not self.ranges:
            raise ArgumentError(
                f"the input {self.name!r} of shape {list(self.shape)} has a dynamic axis; "
                "give its Tensor a dim_range"
            )
        return self.ranges[profile if len(self.ranges) > 1 else 0]


def read_dim_range(
    shape: Sequence[int], dim_range: Mapping[str, Sequence[Any]] | None
) -> tuple[ShapeRange, ...]:
    """The ranges in a `dim_range`: for each axis, an int or (min, opt, max) for each profile."""
    if dim_range is None:
        fixed = tuple(shape)
        return () if DYNAMIC in shape else (ShapeRange(fixed, fixed, fixed),)
    counts = {len(v) if isinstance(v, list | tuple) else 0 for v in dim_range.values()}
    if len(dim_range) != len(shape) or len(counts) != 1 or 0 in counts:
        raise ArgumentError(
            f"dim_range needs a list for each axis of {list(shape)}, with one entry for each "
            f"profile, not {dict(dim_range)}"
        )
    axes = [
        [_bounds(name, length, entry) for entry in entries]
        for length, (name, entries) in zip(shape, dim_range.items(), strict=True)
    ]
    return tuple(ShapeRange(*zip(*profile, strict=True)) for profile in zip(*axes, strict=True))


def _bounds(name: str, length: int, entry: Any) -> tuple[int, ...]:
    bounds = tuple(map(int, entry)) if isinstance(entry, list | tuple) else (int(entry),) * 3
    if len(bounds) != 3 or not 0 <= bounds[0] <= bounds[1] <= bounds[2] <= LONGEST_AXIS:
        raise ArgumentError(
            f"dim_range[{name!r}] needs 0 <= min <= opt <= max < 2**31, not {entry}"
        )
    if length != DYNAMIC and set(bounds) != {length}:
        raise ArgumentError(
            f"dim_range[{name!r}] is {entry}, but the shape fixes that axis at {length}; "
            "mark a dynamic axis with -1"
        )
    return bounds


def count_profiles(inputs: Sequence[Port]) -> int:
    """The number of optimization profiles, on which all inputs must agree."""
    counts = {port.name: len(port.ranges) for port in inputs if len(port.ranges) > 1}
    if len(set(counts.values())) > 1:
        raise ArgumentError(f"every dim_range must list the same number of profiles, not {counts}")
    return max(counts.values(), default=1)


def choose_profile(inputs: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> int:
    """The first profile that holds these shapes."""
    if set(shapes) != {port.name for port in inputs}:
        raise ArgumentError(
            f"the engine's inputs are {[port.name for port in inputs]}, not {list(shapes)}"
        )
    for profile in range(count_profiles(inputs)):
        if all(port.range(profile).holds(shapes[port.name]) for port in inputs):
            _check_axes(inputs, shapes)
            return profile
    given = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
    allowed = ", ".join(f"{port.name} {' or '.join(map(str, port.ranges))}" for port in inputs)
    raise ArgumentError(
        f"{given} is outside the engine's range: {allowed}; run it in pieces, "
        "or build with a wider range"
    )


def _check_axes(inputs: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> None:
    seen: dict[str, tuple[str, int]] = {}
    for port in inputs:
        pairs = zip(port.shape, shapes[port.name], strict=True)
        lengths = [length for declared, length in pairs if declared == DYNAMIC]
        for axis, length in zip(port.axes, lengths, strict=False):
            first, wanted = seen.setdefault(axis, (port.name, length))
            if length != wanted:
                raise ArgumentError(
                    f"the axis {axis!r} is {wanted} long in {first} and {length} in {port.name}; "
                    "axes that may differ need Dims of their own"
                )
