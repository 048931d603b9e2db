"""New tensors, whose lengths may be dynamic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from glulam import functional as fn
from glulam.errors import ArgumentError
from glulam.functional.elementwise import Operand, as_value
from glulam.functional.from_torch.table import define
from glulam.functional.lengths import Lengths, beside, lengths
from glulam.functional.tensor import Tensor


def _full(size: Lengths, fill_value: Operand, *, dtype: Any = None) -> Any:
    if dtype is None and isinstance(fill_value, float):
        dtype = torch.get_default_dtype()
    return fn.expand(beside(None, as_value(fill_value, dtype)), size)


def _new_full(input: Tensor, size: Lengths, fill_value: Operand, *, dtype: Any = None) -> Any:
    return _full(size, fill_value, dtype=dtype or input.dtype)


def _filled(name: str, value: float) -> dict[str, Callable[..., Any]]:
    return {
        name: lambda *sizes, size=(), dtype=None: _full([sizes, size], value, dtype=dtype),
        f"new_{name}": lambda input, *sizes, size=(), dtype=None: _new_full(
            input, [sizes, size], value, dtype=dtype
        ),
        f"{name}_like": lambda input, *, dtype=None: _new_full(
            input, input.shape, value, dtype=dtype
        ),
    }


def _arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None) -> Any:
    start, end, step = lengths([0, start, step] if end is None else [start, end, step], 3)
    if step == 0:
        raise ArgumentError("arange needs a step other than 0")
    span, stride = (start - end, -step) if type(step) is int and step < 0 else (end - start, step)
    places = fn.arange(0, (span + stride - 1) // stride, "int64")
    return (places * step + start).cast(dtype or torch.int64)


def _tensor(data: Any, dtype: Any = None) -> Any:
    listed = isinstance(data, list | tuple)
    return as_value(fn.stack([_tensor(x) for x in data]) if listed else data, dtype)


define(
    {
        **_filled("zeros", 0.0),
        **_filled("ones", 1.0),
        **_filled("empty", 0.0),
        "full": _full,
        "new_full": _new_full,
        "full_like": lambda input, fill_value, *, dtype=None: _new_full(
            input, input.shape, fill_value, dtype=dtype
        ),
        "arange": _arange,
        "tensor": _tensor,
    }
)
