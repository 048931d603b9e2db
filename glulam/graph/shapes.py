"""Shapes, whose lengths are numbers or follow from the named axes of an engine's inputs."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

import torch

from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError

DYNAMIC = -1
"""What users and TensorRT see in place of a `Dim`."""

LONGEST_AXIS = 2**31 - 1
_MOST_TERMS = 64


@dataclass(frozen=True)
class Dim:
    """A length that is known only when an engine is called, such as `batch * (past + 1)`.

    It is a sum of terms, each a product of factors and a number. A factor is the name of an axis,
    or a function of lengths. Equal polynomials are equal Dims, which lets a view cancel them.
    """

    terms: tuple[_Term, ...]

    @staticmethod
    def of(factor: _Factor) -> Dim:
        return Dim((((factor,), 1),))

    @property
    def name(self) -> str | None:
        """The axis's name, if this is the length of one and no more."""
        factor = self.terms[-1][0][:1]
        plain = factor and isinstance(factor[0], str) and self == Dim.of(factor[0])
        return str(factor[0]) if plain else None

    def __add__(self, other: Length) -> Length:
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Length) -> Length:
        return _sum((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Length:
        return self * -1

    def __sub__(self, other: Length) -> Length:
        return self + -other

    def __rsub__(self, other: Length) -> Length:
        return -self + other

    def __floordiv__(self, other: Length) -> Length:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Length) -> Length:
        return _quotient(other, self)

    def __repr__(self) -> str:
        def spell(factors: tuple[_Factor, ...], count: int) -> str:
            words = [f if isinstance(f, str) else f"{f[0]}{f[1]}" for f in factors]
            return "*".join([str(count)] * (count != 1 or not words) + words)

        return " + ".join(spell(*term) for term in self.terms)


Length: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Any, ...]
"""Lengths, which are all numbers once the inputs' shapes are known."""

_Factor: TypeAlias = str | tuple[str, Shape]
_Term: TypeAlias = tuple[tuple[_Factor, ...], int]


def _terms(length: Length) -> tuple[_Term, ...]:
    return length.terms if isinstance(length, Dim) else (((), length),)


def _sum(terms: Iterable[_Term]) -> Length:
    total: Counter[tuple[_Factor, ...]] = Counter()
    for factors, count in terms:
        total[tuple(sorted(factors, key=repr))] += count
    kept = tuple(sorted((term for term in total.items() if term[1]), key=repr))
    if sum(len(factors) for factors, _ in kept) > _MOST_TERMS:
        raise ArgumentError(f"a dynamic length may have at most {_MOST_TERMS} factors")
    return Dim(kept) if any(factors for factors, _ in kept) else total[()]


def _quotient(a: Length, b: Length) -> Length:
    """`a // b`, as a polynomial if dividing by `b`'s last term alone gives one that is exact."""
    divisor, size = _terms(b)[-1]
    shares = [
        (tuple((Counter(factors) - Counter(divisor)).elements()), count // size)
        for factors, count in _terms(a)
    ]
    exact = (q for q in (_sum(shares), *(_sum([share]) for share in shares)) if q * b == a)
    return next(exact, Dim.of(("floordiv", (a, b))))


def broadcast(*lengths: Length) -> Length:
    """The length to which these stretch. Of two dynamic ones, either may turn out to be 1."""
    if fixed := {n for n in lengths if not isinstance(n, Dim) and n != 1}:
        if len(fixed) > 1:
            raise ArgumentError(f"the lengths {list(lengths)} do not broadcast")
        return fixed.pop()
    dims = sorted({part for n in lengths if isinstance(n, Dim) for part in _stretched(n)}, key=repr)
    return Dim.of(("broadcast", tuple(dims))) if len(dims) > 1 else [*dims, 1][0]


def least(a: Length, b: Length) -> Length:
    difference = a - b
    if isinstance(difference, Dim):
        return Dim.of(("min", tuple(sorted((a, b), key=repr))))
    return a if difference < 0 else b


def greatest(a: Length, b: Length) -> Length:
    return a + b - least(a, b)


def never_negative(length: Length) -> bool:
    """True only if that is so for all inputs."""
    factors = (f for term, _ in _terms(length) for f in term if not isinstance(f, str))
    inner = all(never_negative(operand) for _, operands in factors for operand in operands)
    return inner and all(count >= 0 for _, count in _terms(length))


def _stretched(dim: Dim) -> Shape:
    match dim.terms:
        case (((("broadcast", tuple(parts)),), 1),):
            return parts
    return (dim,)


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "number": lambda n: n,
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "min": least,
    "broadcast": broadcast,
}
"""All that a length is made with, on numbers and on Dims."""


def evaluate(
    length: Length, axis: Callable[[str], Any], table: Mapping[str, Callable[..., Any]] = ARITHMETIC
) -> Any:
    """`length` in `table`'s arithmetic, where `axis` gives the length of each named axis."""

    def factor(f: _Factor) -> Any:
        if isinstance(f, str):
            return axis(f)
        return reduce(table[f[0]], [evaluate(operand, axis, table) for operand in f[1]])

    def term(factors: tuple[_Factor, ...], count: int) -> Any:
        number = [table["number"](count)] if count != 1 or not factors else []
        return reduce(table["mul"], [*number, *map(factor, factors)])

    return reduce(table["add"], [term(*each) for each in _terms(length)])


def dims_in(attrs: Mapping[str, Any]) -> list[Dim]:
    """The dynamic lengths among an op's attributes."""
    values = (x for v in attrs.values() for x in (v if isinstance(v, tuple) else (v,)))
    return [value for value in values if isinstance(value, Dim)]


def names_in(*lengths: Length) -> set[str]:
    """The axes on which these lengths depend."""
    factors = (f for length in lengths for term, _ in _terms(length) for f in term)
    return {name for f in factors for name in ([f] if isinstance(f, str) else names_in(*f[1]))}


def bind(value: Any, axes: Mapping[str, int]) -> Any:
    """An attribute, or a dict of them, with the numbers of these axes filled in."""
    if isinstance(value, dict):
        return {name: bind(x, axes) for name, x in value.items()}
    if isinstance(value, tuple):
        return tuple(bind(x, axes) for x in value)
    if not isinstance(value, Dim):
        return value
    return evaluate(value, lambda name: axes[name] if name in axes else Dim.of(name))


class Spec(NamedTuple):
    """What is known of a value before it is computed."""

    dtype: torch.dtype
    shape: Shape

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


def spec_of(value: Any) -> Spec:
    """The dtype and shape of a torch tensor, a network's tensor or a node."""
    value = getattr(value, "_node", value)
    return Spec(value.dtype, tuple(value.shape))


def unnamed(shape: Sequence[Length]) -> tuple[int, ...]:
    """`shape` with -1 for each dynamic length."""
    return tuple(DYNAMIC if isinstance(n, Dim) else n for n in shape)


def may_equal(a: Length, b: Length) -> bool:
    """False if the two differ whatever the inputs are."""
    difference = a - b
    return isinstance(difference, Dim) or difference == 0


def broadcast_shapes(*shapes: Sequence[Length]) -> Shape:
    try:
        columns = zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(broadcast(*lengths) for lengths in columns)[::-1]
    except ArgumentError:
        raise ArgumentError(f"the shapes {[list(s) for s in shapes]} do not broadcast") from None


def check_axis(shape: Sequence[Length], axis: int) -> None:
    if not 0 <= axis < len(shape):
        raise ArgumentError(f"a tensor of shape {list(shape)} has no axis {axis}")


def resized(shape: Sequence[Length], axis: int, length: Length) -> Shape:
    """`shape` with another length on one axis."""
    check_axis(shape, axis)
    return (*shape[:axis], length, *shape[axis + 1 :])
