"""From a call of one of torch's functions to its row, or to an error with the user's line."""

from __future__ import annotations

import dis
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from types import FrameType
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.functional.from_torch.table import TABLE, Row
from glulam.functional.size import Size
from glulam.functional.tensor import Tensor, lift
from glulam.graph.network import Network, net_guard

_IGNORED = "device", "memory_format", "non_blocking", "pin_memory", "requires_grad", "_stacklevel"
"""The keywords that change no value."""

_FROM_NUMPY = {"axis": "dim", "keepdims": "keepdim"}


class SizesInTorch(torch.overrides.TorchFunctionMode):
    """Also records the calls in which only a size is symbolic, such as `table[:length]`."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if _network_of([args, kwargs]) is None:
            return function(*args, **kwargs or {})
        return record(function, args, kwargs or {})


class _MissingError(ArgumentError, AttributeError):
    """An `AttributeError` too, so that `hasattr(tensor, name)` has an answer."""


def method(name: str) -> Callable[..., Any]:
    """torch's method of this name, for a network's tensor."""
    if (function := getattr(torch.Tensor, name)) not in TABLE:
        raise _MissingError(_unknown(name) + _users_line())
    return lambda *args, **kwargs: record(function, args, kwargs)


def record(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a call that has a network's tensor or size among its arguments."""
    name, network = function.__name__, _network_of([args, kwargs])
    try:
        if function not in TABLE or network is None:
            raise ArgumentError(_unknown(name))
        row = TABLE[function]
        with net_guard(network), _stock_layer(network):
            if (
                row.in_place
                and isinstance(args[0], torch.Tensor)
                and _is_operator(sys._getframe(2))
            ):
                # After `data += tensor` the name holds the result, and the data is out of date.
                result = _call(row._replace(in_place=False), name, args, kwargs, network)
                network._overwritten.add(args[0].untyped_storage())
                return result.cast(args[0].dtype)
            return _call(row, name, args, kwargs, network)
    except ArgumentError as error:
        error.args = (error.args[0].removesuffix(line := _users_line()) + line,)
        raise


def _call(row: Row, name: str, args: Any, kwargs: dict[str, Any], network: Network) -> Any:
    signature, args = inspect.signature(row.function), _lifted(args, network)
    keywords = {
        _FROM_NUMPY.get(key, key): _lifted(value, network)
        for key, value in kwargs.items()
        if key in signature.parameters or (value is not None and key not in _IGNORED)
    }
    in_place = keywords.pop("inplace", False) or row.in_place
    try:
        signature.bind(*args, **keywords)
    except TypeError as error:
        raise ArgumentError(f"in a network, torch's {name} {error}") from None
    result = row.function(*args, **keywords)
    if row.gives_view:
        return result
    if in_place:
        return (args[0] if args else keywords["input"])._overwrite(result)
    # torch's result is a copy, even where ours is an argument itself or a view of one.
    return Tensor._of(result._read(), network) if isinstance(result, Tensor) else result


def _network_of(value: Any) -> Network | None:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(_network_of, parts)), None)
    return value.network if isinstance(value, Tensor | Size) else None


def _lifted(value: Any, network: Network) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_lifted(x, network) for x in value)
    if isinstance(value, torch.Tensor):
        value = lift(value, network)
        value._is_data = True
    return value


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _stock_layer(network: Network) -> Any:
    """A context that gives nodes the path of the innermost module, which torch's do not tell."""
    calls = (frame for frame in _frames() if frame.f_code.co_name == "_call_impl")
    module = next((frame.f_locals.get("self") for frame in calls), None)
    return network._inside(module) if module in network._paths else nullcontext()


def _is_operator(caller: FrameType) -> bool:
    """Whether the caller wrote `a += b`, which assigns the result to `a`, and not `a.add_(b)`."""
    return dis.opname[caller.f_code.co_code[caller.f_lasti]] == "BINARY_OP"


def _unknown(name: str) -> str:
    return f"torch's {name} cannot be part of a network; use glulam.functional"


def _users_line() -> str:
    for frame in _frames():
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "glulam"):
            file, line = frame.f_code.co_filename, frame.f_lineno
            return f"\n  {file}:{line}: {linecache.getline(file, line).strip()}"
    return ""
