"""The values of a shape tensor: of integers that follow from constants and the inputs' lengths."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from glulam.graph.node import Node, ancestors
from glulam.graph.shapes import Dim, Length, greatest, least, never_negative

_MOST_VALUES = 64


def known_lengths(node: Node) -> list[Length] | None:
    """The node's values in row-major order, or None if they depend on more than shapes."""
    values: dict[Node, np.ndarray] = {}
    for step in ancestors([node]):
        small = Dim not in map(type, step.shape) and np.prod(step.shape) <= _MOST_VALUES
        whole = small and not step.dtype.is_floating_point
        value = _value(step, [values[x] for x in step.operands]) if whole else None
        if value is None or None in (value := np.array(value, object)).flat:
            return None
        values[step] = value.reshape(step.shape)
    return list(values[node].flat)


def _value(node: Node, operands: list[np.ndarray]) -> Any:
    """Bools are 0 and 1. A parameter is not known, since it may change before the build."""
    match node.op, node.attrs:
        case "length", {"of": length}:
            return length
        case "constant", {"value": value} if not isinstance(value, torch.nn.Parameter):
            return value.long().tolist()
        case "cast", {"dtype": torch.int32 | torch.int64}:
            return operands[0]
        case "elementwise", {"kind": kind} if kind in _KINDS:
            return np.frompyfunc(_KINDS[kind], len(operands), 1)(*operands)
        case "concat", {"axis": axis}:
            return np.concatenate(operands, axis)
        case "reduce", {"kind": "sum" | "prod" as kind, "axes": axes}:
            return getattr(np, kind)(operands[0], axes)
        case (("view" | "permute" | "slice" | "expand" | "take" | "gather"), _):
            return _rearranged(node, *operands)
    return None


def _rearranged(node: Node, x: np.ndarray, *indices: np.ndarray) -> Any:
    """The op's own torch body says where each value goes."""
    given = [*(n for each in indices for n in each.flat), *node.attrs.values()]
    if Dim in map(type, given):
        return None
    places = torch.arange(x.size).view(x.shape), *(torch.tensor(each.tolist()) for each in indices)
    return x.flatten()[node.compute(*places, **node.attrs).numpy()]


def _greater(a: Length, b: Length) -> Length:
    return least(greatest(a - b, 0), 1)


def _toward_zero(a: Length, b: Length) -> Length | None:
    if not never_negative(b):
        return None
    return a // b if never_negative(a) else greatest(a, 0) // b - greatest(-a, 0) // b


_KINDS: dict[str, Callable[..., Length | None]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv")},
    "div": _toward_zero,
    "mod": lambda a, b: a - a // b * b,
    "minimum": least,
    "maximum": greatest,
    "gt": _greater,
    "lt": lambda a, b: _greater(b, a),
    "eq": lambda a, b: 1 - _greater(a, b) - _greater(b, a),
    "and": least,
    "or": greatest,
    "not": lambda a: 1 - a,
    "where": lambda holds, a, b: b + holds * (a - b),
}
