"""Python's operators on a network's `Tensor`. Each does what it does on a torch tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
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


def _augmented(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The method for `x += y` and its like.

    In torch, and so in `build`, every reference to `x` sees the result. In TensorRT-LLM only the
    name `x` does. Code for a `Builder` may expect either, so there the old tensor is spoiled.
    """

    def method(x: Any, other: Any) -> Any:
        result = function(x, other)
        if x.network._follows_torch:
            return x._overwrite(result)
        x._spoil_views()
        x._spoiled = True
        return result

    return method


class _NotIterableError(ArgumentError, TypeError):
    """A `TypeError` too, for code that tries `iter` to tell a collection from a tensor."""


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

    def __bool__(self: Any) -> bool:
        """`if tensor:` tests for None in TensorRT-LLM's code, and tests the value in torch's."""
        if self.dtype == torch.bool or self.network._follows_torch:
            raise ArgumentError("a network's Tensor has no value yet, so code cannot branch on it")
        return True

    def __len__(self: Any) -> int:
        return self.size(0)

    def __iter__(self: Any) -> Iterator[Any]:
        if not self.rank() or self.is_dynamic(0):
            raise _NotIterableError(f"Python cannot go through {self}: it has no fixed first axis")
        return (self[at] for at in range(len(self)))

    def __getitem__(self: Any, index: Any) -> Any:
        return self.__torch_function__(torch.Tensor.__getitem__, (), (self, index))

    def __setitem__(self: Any, index: Any, value: Any) -> None:
        self.__torch_function__(torch.Tensor.__setitem__, (), (self, index, value))

    def __float__(self) -> NoReturn:
        raise ArgumentError("a network's Tensor has no value yet, so it cannot become a number")

    __int__ = __float__


for _name, _function in BINARY.items():
    setattr(Operators, f"__{_name}__", _function)
    setattr(Operators, f"__r{_name}__", lambda x, other, f=_function: f(other, x))
    setattr(Operators, f"__i{_name}__", _augmented(_function))
for _name, _function in COMPARISONS.items():
    setattr(Operators, f"__{_name}__", _comparing(_function))
