"""Python's operators on a network's `Tensor`. Each does what it does on a torch tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from glulam import functional
from glulam.errors import ArgumentError


def _binary(kind: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: functional.elementwise.binary(kind, a, b)


def _divide(a: Any, b: Any) -> Any:
    """In a `Builder`'s network integers stay integers, as they do in TensorRT-LLM."""
    network = getattr(a, "network", None) or b.network
    return (functional.elementwise.true_divide if network._follows_torch else functional.div)(a, b)


def _or_equal(kind: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: _binary(kind)(a, b) | _binary("eq")(a, b)


BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **{
        kind: _binary(kind) for kind in ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor")
    },
    "truediv": _divide,
    "pow": lambda a, b: functional.pow(a, b),
    "matmul": lambda a, b: functional.matmul(a, b),
}
"""The operators that also have a reflected form and one that works in place."""

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{kind: _binary(kind) for kind in ("eq", "gt", "lt")},
    "ne": lambda a, b: ~_binary("eq")(a, b),
    "ge": _or_equal("gt"),
    "le": _or_equal("lt"),
}


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Python's own answer stands for what holds no numbers, as in `x == None`."""
    return lambda x, other: NotImplemented if isinstance(other, str | None) else compare(x, other)


class Operators:
    """The part of `Tensor` that Python calls for an operator."""

    __array_ufunc__ = None  # so that `array * tensor` comes to `__rmul__`
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return functional.mul(self, -1)

    def __pos__(self) -> Any:
        return self

    def __invert__(self: Any) -> Any:
        return functional.not_op(self) if self.dtype == torch.bool else functional.sub(-1, self)

    def __abs__(self: Any) -> Any:
        return functional.abs(self)

    def __bool__(self) -> bool:
        raise ArgumentError("a network's Tensor has no value yet, so code cannot branch on it")

    def __float__(self) -> NoReturn:
        raise ArgumentError("a network's Tensor has no value yet, so it cannot become a number")

    __int__ = __float__


for _name, _function in BINARY.items():
    setattr(Operators, f"__{_name}__", _function)
    setattr(Operators, f"__r{_name}__", lambda x, other, f=_function: f(other, x))
    setattr(Operators, f"__i{_name}__", lambda x, other, f=_function: x._overwrite(f(x, other)))
for _name, _function in COMPARISONS.items():
    setattr(Operators, f"__{_name}__", _comparing(_function))
