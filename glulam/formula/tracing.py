"""Elementwise formulas: written once with torch's methods, traced into a list of steps.

A formula such as `lambda x: x * x.sigmoid()` runs on torch tensors as it stands. Traced, it is
data that TensorRT inlines, that becomes a Triton function, and that an engine file can hold.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import torch

from glulam.errors import ArgumentError

_UNARY = ("abs", "erf", "exp", "log", "log1p", "neg", "relu", "sigmoid", "sqrt", "tanh")

PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _UNARY},
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "gt": operator.gt,
    "ge": operator.ge,
    "clamp_min": torch.clamp_min,
    "clamp_max": torch.clamp_max,
    "where": torch.where,
}
"""Every op of a formula, as torch computes it. NaN passes through relu and the clamps."""

ARITY = {name: 1 if name in _UNARY else 3 if name == "where" else 2 for name in PRIMITIVES}

ROUNDINGS = {torch.float16: "round_float16", torch.bfloat16: "round_bfloat16"}
"""The steps that stand between two formulas which were composed into one."""

EXTRAS = ("ceil", "cos", "floor", "sin")
"""The functions that only composing puts into a formula, so that they need no derivative."""

_STEPS = PRIMITIVES | {op: getattr(torch, op) for op in EXTRAS}
_STEPS |= {op: lambda x, to=to: x.to(to).to(x.dtype) for to, op in ROUNDINGS.items()}
_OPERAND_COUNTS = dict.fromkeys(_STEPS, 1) | ARITY

Operand: TypeAlias = int | float
"""An int is the position of an input or an earlier step; a float is a constant."""


def _valid(operand: object, position: int) -> bool:
    if type(operand) is float:
        return not math.isnan(operand)
    return type(operand) is int and 0 <= operand < position


@dataclass(frozen=True, eq=False)
class Formula:
    """`arity` inputs, then one value per step; `results` are positions among them."""

    arity: int
    steps: tuple[tuple[str, tuple[Operand, ...]], ...]
    results: tuple[int, ...]

    def __post_init__(self) -> None:
        for position, (op, operands) in enumerate(self.steps, self.arity):
            valid = all(_valid(x, position) for x in operands)
            if _OPERAND_COUNTS.get(op) != len(operands) or not valid:
                raise ArgumentError(f"a formula cannot hold the step {op!r} of {operands!r}")
        size = self.arity + len(self.steps)
        if not self.results or not all(type(x) is int and 0 <= x < size for x in self.results):
            raise ArgumentError(f"a formula of {size} values has no result {self.results!r}")

    @cached_property
    def _text(self) -> str:
        """What equality goes by: tuples would take the position 1 for the constant 1.0."""
        return repr(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def evaluate(self, table: Mapping[str, Callable[..., Any]], inputs: Sequence[Any]) -> list[Any]:
        """Run the steps with `table`'s version of each primitive."""
        values = list(inputs)
        for op, operands in self.steps:
            values.append(table[op](*[values[x] if type(x) is int else x for x in operands]))
        return [values[position] for position in self.results]

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.evaluate(_STEPS, inputs)[0]
        return result

    def inline(self, *inputs: Term) -> Term:
        """This formula as part of one that is being traced."""
        result: Term = self.evaluate({op: partial(inputs[0].step, op) for op in _STEPS}, inputs)[0]
        return result

    def pruned(self) -> Formula:
        """Without the steps that no result needs."""
        needed = {*range(self.arity), *self.results}
        steps = list(enumerate(self.steps, self.arity))
        for position, (_, operands) in reversed(steps):
            if position in needed:
                needed.update(x for x in operands if type(x) is int)
        moved = {old: new for new, old in enumerate(sorted(needed))}
        kept = tuple(
            (op, tuple(moved[x] if type(x) is int else x for x in operands))
            for position, (op, operands) in steps
            if position in needed
        )
        return Formula(self.arity, kept, tuple(moved[x] for x in self.results))


IDENTITY = Formula(1, (), (0,))


def _method(op: str, swap: bool = False) -> Callable[..., Term]:
    def method(self: Term, *others: Term | float) -> Term:
        return self.step(op, *others, self) if swap else self.step(op, self, *others)

    return method


class Term:
    """Stands for a tensor while a formula is traced."""

    def __init__(self, tape: dict[tuple[str, str], Any], arity: int, position: int) -> None:
        self._tape, self._arity, self.position = tape, arity, position
        self._is_comparison = False

    def step(self, op: str, *operands: Term | float) -> Term:
        """Append a primitive to the trace, unless an equal one is there."""
        masks = [isinstance(x, Term) and x._is_comparison for x in operands]
        first = 1 if op == "where" else 0  # a condition stays a truth value
        if any(masks[first:]):  # TensorRT does no arithmetic on truth values, so they become 0 or 1
            numbers = [
                self.step("where", x, 1.0, 0.0) if m else x
                for x, m in zip(operands, masks, strict=True)
            ]
            result = self.step(op, *operands[:first], *numbers[first:])
            stays_true = op in ("add", "mul", "where") and all(masks)  # as torch's bools do
            return result > 0.0 if stays_true else result
        held = tuple(x.position if isinstance(x, Term) else float(x) for x in operands)
        entry = (self._arity + len(self._tape), op, held)
        position = self._tape.setdefault((op, repr(held)), entry)[0]  # repr tells 1 from 1.0
        result = Term(self._tape, self._arity, position)
        result._is_comparison = op in ("gt", "ge")
        return result

    def rounded(self, dtype: torch.dtype) -> Term:
        """The value that a tensor of `dtype` would hold."""
        number = self.step("where", self, 1.0, 0.0) if self._is_comparison else self
        return self.step(ROUNDINGS[dtype], number) if dtype in ROUNDINGS else number

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("mul")
    __sub__, __rsub__ = _method("sub"), _method("sub", swap=True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", swap=True)
    __gt__, __lt__ = _method("gt"), _method("gt", swap=True)
    __ge__, __le__ = _method("ge"), _method("ge", swap=True)
    __neg__, __abs__ = _method("neg"), _method("abs")

    def __pow__(self, exponent: int) -> Term:
        if exponent not in range(1, 9):
            raise ArgumentError(f"a formula takes whole powers from 1 to 8, not {exponent!r}")
        return self if exponent == 1 else self * self ** (exponent - 1)

    def square(self) -> Term:
        return self * self

    def clamp(self, min: float | None = None, max: float | None = None) -> Term:
        raised = self if min is None else self.step("clamp_min", self, min)
        return raised if max is None else self.step("clamp_max", raised, max)

    def where(self, condition: Term, other: Term | float) -> Term:
        return self.step("where", condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in PRIMITIVES:
            known = ", ".join(sorted([*PRIMITIVES, "clamp", "square"]))
            raise ArgumentError(f"a formula cannot use {name!r}; compose it from {known}")
        return lambda *others: self.step(name, self, *others)

    def __bool__(self) -> bool:
        raise ArgumentError("a formula cannot branch on its input; use torch.where")

    def __eq__(self, other: object) -> bool:
        raise ArgumentError("a formula cannot test for equality; use <, <=, > or >=")

    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Term:
        if function.__name__ == "where":
            return Term.step(args[0], "where", *args)
        options = {key: value for key, value in (kwargs or {}).items() if key != "inplace"}
        result: Term = getattr(args[0], function.__name__)(*args[1:], **options)
        return result


def trace(function: Callable[..., Any], arity: int) -> Formula:
    """The steps of `function`, which takes `arity` tensors and returns one or a tuple."""
    tape: dict[tuple[str, str], Any] = {}
    returned = function(*(Term(tape, arity, position) for position in range(arity)))
    results = returned if isinstance(returned, tuple) else (returned,)
    if not all(isinstance(result, Term) for result in results):
        raise ArgumentError(f"a formula must return a function of its input, not {returned!r}")
    steps = tuple((op, operands) for _, op, operands in tape.values())
    return Formula(arity, steps, tuple(result.position for result in results))
