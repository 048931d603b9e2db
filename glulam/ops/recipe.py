"""From an activation's name and keywords to its formulas, by way of text that an operator takes."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch

from glulam.errors import ArgumentError
from glulam.formula.derivative import derivative
from glulam.formula.gates import GATE_FIRST, GateLayout
from glulam.formula.tracing import Formula
from glulam.functional.registry import ACT2FN, find_activation


class Recipe(NamedTuple):
    """An activation with its parameters filled in. `gate_layout` is None if it has no gate."""

    forward: Formula
    backward: Formula
    gate_layout: GateLayout | None

    def result_shape(self, x: torch.Tensor) -> tuple[int, ...]:
        if self.gate_layout is None:
            return x.shape
        if x.dim() == 0:
            raise ArgumentError("a gated activation needs [..., 2F], not a tensor of no axes")
        return (*x.shape[:-1], self.gate_layout.channels(x.shape[-1]))


def encode_options(keywords: Mapping[str, Any]) -> str:
    """A line for each keyword, written with nothing that torch.compile cannot follow."""
    return "\n".join([f"{key}={_constant(key, value)!r}" for key, value in keywords.items()])


def _constant(key: str, value: Any) -> object:
    if value is None or isinstance(value, str | bool):
        return value
    if not isinstance(value, Real):
        raise ArgumentError(f"{key} must be a number, text or None, not {type(value).__name__}")
    if torch.compiler.is_compiling():  # which may have made a symbol of what a kernel must know
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)  # type: ignore[arg-type]
    return int(value) if isinstance(value, Integral) else float(value)


def _decode_options(options: str) -> dict[str, Any]:
    pairs = (line.split("=", 1) for line in options.splitlines())
    return {k: float(v) if v in ("inf", "-inf", "nan") else ast.literal_eval(v) for k, v in pairs}


def find_recipe(name: str, options: str) -> Recipe:
    """The recipe for a name in `ACT2FN` and the result of `encode_options`."""
    return _trace(name, options, ACT2FN.get(name))


@functools.cache
def _trace(name: str, options: str, entry: Callable[..., Any] | None) -> Recipe:
    """`entry` is here for the cache, which must miss when a name comes to mean something else."""
    activation, params = find_activation(name), _decode_options(options)
    layout, interleave = params.pop("layout", None), params.pop("glu_interleave_size", None)
    gate_layout = activation.layout(layout, interleave, GATE_FIRST)
    formula = activation.formula(**params)
    return Recipe(formula, derivative(formula), gate_layout)
