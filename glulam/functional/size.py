"""The size of a dynamic axis, as a layer's code sees it while it is recorded."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from glulam import functional
from glulam.errors import ArgumentError
from glulam.graph.network import Network
from glulam.graph.shapes import DYNAMIC, LONGEST_AXIS, Dim, Length, evaluate, least, never_negative


def _whole(op: Callable[[Any, Any], Any]) -> Callable[[Size, Any], Any]:
    """Whole numbers and sizes give a size. Anything else gives a tensor."""

    def method(self: Size, other: Any) -> Any:
        if isinstance(other, Size | numbers.Integral):
            return size_of(op(self.dim, length_of(other)), self.network)
        if isinstance(other, functional.Tensor):
            return NotImplemented
        return op(functional.elementwise.as_value(self), other)

    return method


def _ordering(op: Callable[[int, Any], bool]) -> Callable[[Size, Any], bool]:
    """A method such as `<`. Against 0 or less a size acts as -1, as in `if x.shape[0] < 0`.

    Any other comparison is of the real length, and raises if the axes' ranges leave it open.
    """

    def method(self: Size, other: Any) -> bool:
        if not isinstance(other, Size) and other <= 0 and never_negative(self.dim):
            return op(DYNAMIC, other)
        dim, bound = (self.dim - other.dim, 0) if isinstance(other, Size) else (self.dim, other)
        answers = {op(length, bound) for length in _extremes(dim, self.network)}
        if len(answers) != 1:
            raise ArgumentError(
                f"how the dynamic length {self.dim} compares with {length_of(other)} depends on "
                "the call, so code cannot branch on it; narrow its range, or fix the axis"
            )
        return answers.pop()

    return method


def _at_corners(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], list[int]]:
    return lambda a, b: [pick(op(x, y) for x in a for y in b) for pick in (min, max)]


_ON_BOUNDS: dict[str, Callable[..., Any]] = {
    "number": lambda n: [n, n],
    "add": _at_corners(operator.add),
    "mul": _at_corners(operator.mul),
    "floordiv": _at_corners(lambda a, b: a // (b or 1)),
    "min": _at_corners(min),
    "broadcast": lambda a, b: [min(*a, *b), max(*a, *b)],
}


def _extremes(length: Length, network: Network) -> list[int]:
    """A number that `length` is never below, and one that it is never above."""
    return evaluate(length, lambda name: network._bounds(name) or {0, LONGEST_AXIS}, _ON_BOUNDS)


def longest(size: int | Size) -> int:
    """The most that an int or a size can be in any call."""
    return max(_extremes(size.dim, size.network)) if isinstance(size, Size) else size


def smaller(a: Any, b: Any) -> Any:
    """The minimum of two ints or sizes: one of the two, wherever the axes' ranges tell which."""
    if not isinstance(gap := a - b, Size):
        return a if gap < 0 else b
    bounds = _extremes(gap.dim, gap.network)
    if max(bounds) <= 0 or min(bounds) >= 0:
        return a if max(bounds) <= 0 else b
    return size_of(least(length_of(a), length_of(b)), gap.network)


def larger(a: Any, b: Any) -> Any:
    return a + b - smaller(a, b)


class Size(torch.SymInt):
    """Equals -1, but remembers its axis, so that views and arithmetic get the real length.

    It is no `int`, since Python would then compute `0.5 * size` with -1 and never ask it. Being a
    `SymInt` gets it past the checks that torch makes of arguments, to the table of its functions.
    """

    __array_ufunc__ = None

    def __init__(self, dim: Dim, network: Network) -> None:
        self.dim, self.network = dim, network

    @property
    def __torch_function__(self) -> Any:
        """Without this, torch's own `data * size` would compute with a placeholder.

        It is hidden while a mode gets the calls, because torch takes an argument that has it for
        a whole list of lengths, and so finds one too many in `torch.zeros(size, 8)`.
        """
        if torch._C._is_torch_function_mode_enabled():
            raise AttributeError("__torch_function__")
        return functional.Tensor.__torch_function__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) or other == DYNAMIC

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(DYNAMIC)

    def __bool__(self) -> bool:
        return never_negative(self.dim) or self > 0 or self < 0

    def __int__(self) -> int:
        return DYNAMIC

    def __repr__(self) -> str:
        return str(DYNAMIC)

    def __index__(self) -> NoReturn:
        raise ArgumentError(
            f"the length {self.dim} is not known until the engine is called, so Python cannot "
            "count or compute with it; use it in a view or in arithmetic with tensors"
        )

    __float__ = __index__
    node = property(__index__)  # where torch looks for a SymInt's value

    __add__ = __radd__ = _whole(operator.add)
    __mul__ = __rmul__ = _whole(operator.mul)
    __sub__, __rsub__ = _whole(operator.sub), _whole(lambda a, b: b - a)
    __floordiv__, __rfloordiv__ = _whole(operator.floordiv), _whole(lambda a, b: b // a)
    __lt__, __le__ = _ordering(operator.lt), _ordering(operator.le)
    __gt__, __ge__ = _ordering(operator.gt), _ordering(operator.ge)

    def __mod__(self, other: Any) -> Any:
        rest = self - self // other * other
        return _Remainder(rest.dim, self.network) if isinstance(rest, Size) else rest

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __neg__(self) -> Any:
        return self * -1

    def __truediv__(self, other: Any) -> Any:
        return functional.elementwise.true_divide(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return functional.elementwise.true_divide(other, self)

    def __pow__(self, other: Any) -> Any:
        if isinstance(other, numbers.Integral) and int(other) > 0:
            return math.prod([self] * int(other))
        return functional.pow(self, other)

    def __rpow__(self, other: Any) -> Any:
        return functional.pow(other, self)


class _Remainder(Size):
    """The result of `%`. `==` raises on it, since `size % 8 == 0` is about the real length."""

    __bool__, __hash__ = Size.__index__, Size.__hash__

    def __eq__(self, other: object) -> bool:
        return bool(self)


def size_of(length: Length, network: Network) -> Any:
    """A length of the graph, as layers see it."""
    return Size(length, network) if isinstance(length, Dim) else length


def length_of(size: Any) -> Any:
    """The inverse of `size_of`, for a size or a tuple of them. Other values stay as they are."""
    if isinstance(size, tuple):
        return tuple(map(length_of, size))
    if isinstance(size, numbers.Integral) and not isinstance(size, int):
        return int(size)
    return size.dim if isinstance(size, Size) else size
