"""`ACT2FN`: every activation by name, each defined by one formula."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from glulam.errors import ArgumentError, unknown
from glulam.formula.gates import GATE_SECOND, GateLayout
from glulam.formula.tracing import Formula, Term, trace
from glulam.functional.elementwise import pointwise
from glulam.functional.tensor import Value, apply

ACT2FN: dict[str, Callable[..., Any]] = {}
"""Activations by name. A gated one takes [..., 2F], whose second half is the gate by default."""


@dataclass(frozen=True)
class Activation:
    """`function(x, **params)`, or `function(gate, linear, **params)` if `gated`.

    `plain` names the activation that a gated one applies to its gate, and `gate_layout`
    belongs to the name itself, whatever the caller's default.
    """

    name: str
    function: Callable[..., Any]
    gated: bool = False
    plain: str | None = None
    gate_layout: GateLayout | None = None

    @property
    def arity(self) -> int:
        return 2 if self.gated else 1

    def formula(self, **params: Any) -> Formula:
        """The traced steps, with these parameters filled in."""
        source = find_activation(self.plain) if self.plain else self
        signature = inspect.signature(source.function)
        try:
            signature.bind(*range(source.arity), **params)
        except TypeError as error:
            known = ", ".join(list(signature.parameters)[source.arity :]) or "no parameters"
            raise ArgumentError(f"{self.name} {error}; it takes {known}") from None
        try:
            return trace(functools.partial(self.function, **params), self.arity)
        except (ArithmeticError, TypeError, ValueError) as error:
            if isinstance(error, ArgumentError) or not params:
                raise
            raise ArgumentError(f"{self.name} cannot take {params}: {error}") from error

    def layout(
        self, layout: str | None, interleave: int | None, default: GateLayout = GATE_SECOND
    ) -> GateLayout | None:
        """The layout that the keywords `layout` and `glu_interleave_size` ask for."""
        if not self.gated:
            if layout is not None or interleave is not None:
                raise ArgumentError(f"{self.name} has no gate, so it takes no layout")
            return None
        if self.gate_layout and interleave is None:
            interleave = self.gate_layout.interleave
        return GateLayout.of(layout, interleave, default)

    def with_gate(self) -> Activation:
        """This activation if it is gated, and otherwise f(gate) * linear."""
        if self.gated:
            return self

        def function(gate: Any, linear: Any, *args: Any, **params: Any) -> Any:
            return self.function(gate, *args, **params) * linear

        return Activation(self.name, function, gated=True, plain=self.name)

    def on(self, *operands: Value, **params: Any) -> Any:
        """The activation of x, or of a gate and a linear part that are already apart."""
        return pointwise(lambda *values: self.function(*values, **params), *operands)

    def __call__(
        self,
        x: Value | Term | None = None,
        *args: Any,
        layout: str | None = None,
        glu_interleave_size: int | None = None,
        **params: Any,
    ) -> Any:
        x = params.pop("input", None) if x is None else x  # TensorRT-LLM has both names
        if x is None:
            raise ArgumentError(f"{self.name} needs a tensor, as x or as input")
        gate_layout = self.layout(layout, glu_interleave_size)
        if isinstance(x, Term):  # called from another formula
            return self.function(x, *args, **params)
        operands = unpack(x, gate_layout) if gate_layout else (x,)
        return pointwise(lambda *values: self.function(*values, *args, **params), *operands)

    def __reduce__(self) -> tuple[Any, ...]:
        return find_activation, (self.name,)


def unpack(x: Value, gate_layout: GateLayout) -> tuple[Any, Any]:
    """The gate and the linear part of a packed tensor."""
    gate, linear = (apply("part", x, layout=gate_layout, gate=gate) for gate in (True, False))
    return gate, linear


def add_activation(activation: Activation, aliases: Sequence[str] = ()) -> Activation:
    """Enter `activation` in `ACT2FN`. A name that is taken is never replaced."""
    for name in (activation.name, *aliases):
        if name in ACT2FN:
            raise ArgumentError(f"the activation {name!r} already exists; choose another name")
    ACT2FN.update(dict.fromkeys((activation.name, *aliases), activation))
    return activation


def register_activation(
    name: str, *, gated: bool = False, aliases: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], Activation]:
    """A decorator that makes a formula an activation of the layers, all backends and `ops`.

        @register_activation("mish")
        def mish(x):
            return x * x.clamp(max=20.0).exp().log1p().tanh()

    A gated formula takes `(gate, linear)`. Further arguments are its parameters. A formula may
    use + - * /, whole powers, comparisons, `torch.where`, and the methods abs, clamp, erf, exp,
    log, log1p, relu, sigmoid, sqrt, square and tanh.
    """
    return lambda function: add_activation(Activation(name, function, gated), aliases)


def find_activation(name: str) -> Activation:
    """The activation of this name. A bare function put in `ACT2FN` is a plain formula."""
    if not isinstance(name, str) or name not in ACT2FN:
        raise unknown("activation", name, ACT2FN)
    found = ACT2FN[name]
    return found if isinstance(found, Activation) else Activation(name, found)


def is_gated_activation(activation: str) -> bool:
    """Whether this activation takes a packed gate and linear part."""
    return find_activation(activation).gated


def non_gated_version(activation: str) -> str:
    """The plain activation inside a gated one, such as "silu" for "swiglu"."""
    found = find_activation(activation)
    if found.gated and found.plain is None:
        raise ArgumentError(
            f"{activation} is not a plain activation times a linear part; "
            "give it to GatedMLP as it is"
        )
    return found.plain or activation
