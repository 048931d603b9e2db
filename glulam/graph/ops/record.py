"""An op is one record. Eager mode, recording, files and the tests all read it from `OPS`."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import NoneType
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from glulam.errors import ArgumentError
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula
from glulam.graph.shapes import Dim, Spec
from glulam.quantization.formats import Format

STORABLE = (bool, int, float, str, NoneType, torch.dtype, Dim, Format, Formula, GateLayout)
"""What an attribute may be, alone, in a union or in a tuple. Engine files can hold these."""

N = 7
"""In a sample, the length that stands for a dynamic axis. An operand without one is a weight."""

SAMPLE_AXIS = Dim.of("n")
"""That same length, in a sample's attributes."""

Draw: TypeAlias = Callable[..., torch.Tensor]
"""Gives random floats of a shape, in the dtype under test."""

Mixing: TypeAlias = Callable[..., Iterable[int]]
"""Given an operand and the attributes, the operand's axes whose entries are not taken alone."""


class Sample(NamedTuple):
    operands: Sequence[torch.Tensor | None]
    attrs: dict[str, Any]


def sample(*operands: torch.Tensor | None, **attrs: Any) -> Sample:
    return Sample(operands, attrs)


@dataclass(frozen=True, kw_only=True)
class Op:
    """`rule` and `compute` take the operands by position, and the attributes by keyword.

    `rule` gives the result's `Spec` from those of the operands, or a list if there are several
    results, and refuses what is wrong. `compute` is the op in plain PyTorch. `mixes` has an entry
    for each operand, and its last stands for any more.

    An op with an `effect` runs even if nothing reads its result: it "writes" to its first operand,
    which is then an engine's state; "checks" the inputs' lengths; or "counts", and so finds the
    length of a new axis.
    """

    name: str
    rule: Callable[..., Spec | list[Spec]]
    compute: Callable[..., Any]
    mixes: Sequence[Mixing]
    samples: Callable[[Draw], Iterable[Sample]]
    effect: Literal["writes", "checks", "counts"] | None = None

    def __post_init__(self) -> None:
        if not self.mixes or not all(map(callable, (self.compute, self.samples, *self.mixes))):
            raise TypeError(f"{self.name} needs functions for compute, mixes and samples")
        if _keywords(self.compute) != list(self.attributes):
            raise TypeError(f"{self.name}'s compute must take its rule's {list(self.attributes)}")
        for name, kind in self.attributes.items():
            if not _is_storable(kind):
                raise TypeError(f"{self.name}'s rule must annotate {name} with a storable type")
        parameters = inspect.signature(self.rule).parameters.values()
        operands = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        for function, count in ((self.compute, len(operands)), *((f, 1) for f in self.mixes)):
            try:
                inspect.signature(function).bind(*range(count), **self.attributes)
            except TypeError as error:
                raise TypeError(
                    f"{self.name}'s {function.__name__} is unlike its rule: {error}"
                ) from None

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """The type of each attribute, from the annotations of `rule`."""
        hints = typing.get_type_hints(self.rule)
        return {name: hints.get(name) for name in _keywords(self.rule)}

    @property
    def is_built_in(self) -> bool:
        return self.rule.__module__.startswith("glulam.")

    def mixed_axes(self, position: int, operand: Spec, attrs: Any) -> set[int]:
        axes = self.mixes[min(position, len(self.mixes) - 1)](operand, **attrs)
        return {axis % len(operand.shape) for axis in axes}


def _keywords(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]


def _is_storable(kind: Any) -> bool:
    parts = [part for part in typing.get_args(kind) if part is not ...]
    return all(map(_is_storable, parts)) if parts else kind in STORABLE


OPS: dict[str, Op] = {}
"""The ops by name. A node may also be an "input", a "constant", a "state" or a "foreign" tensor."""


def define(*ops: Op) -> None:
    for op in ops:
        if OPS.setdefault(op.name, op) is not op:
            raise TypeError(f"there is already an op named {op.name}")


def no_axis(x: Spec, **attrs: Any) -> Iterable[int]:
    return ()


def last_axis(x: Spec, **attrs: Any) -> Iterable[int]:
    return range(len(x.shape))[-1:]


def last_two_axes(x: Spec, **attrs: Any) -> Iterable[int]:
    return range(len(x.shape))[-2:]


def given_axis(x: Spec, *, axis: int, **attrs: Any) -> Iterable[int]:
    return (axis,)


def all_but_the_first_axis(x: Spec, **attrs: Any) -> Iterable[int]:
    return range(1, len(x.shape))


def every_axis(x: Spec, **attrs: Any) -> Iterable[int]:
    return range(len(x.shape))


def expect(holds: bool, need: str, *operands: Spec | None) -> None:
    """A rule's check: unless it `holds`, say what is needed and which operands were given."""
    if not holds:
        raise ArgumentError(f"{need}, not {' and '.join(str(x) for x in operands if x)}")
