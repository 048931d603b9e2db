"""A frozen graph as JSON data and a list of tensors.

Decoding trusts nothing and runs no code from the data: each value must have the type that its
place calls for, and each node must pass its op's rule again. It raises one of `MALFORMED`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from glulam.dtypes import DTYPES, FP8, dtype_name
from glulam.errors import EngineError
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula
from glulam.graph.node import Graph, Node
from glulam.graph.ports import Port, ShapeRange, read_dim_range
from glulam.graph.rules import DYNAMIC
from glulam.quantization.formats import Format

T = TypeVar("T")

MOST_NODES, MOST_STEPS, MOST_AXES, LONGEST_AXIS = 50_000, 1_000, 16, 2**31 - 1

MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def within(count: int, limit: int, what: str) -> None:
    """Refuse an engine beyond one of the format's limits."""
    if count > limit:
        raise EngineError(
            f"the engine has {count:,} {what}, and the limit is {limit:,}; "
            "build the model as several engines"
        )


def typed(value: Any, kind: type[T]) -> T:
    """`value`, which must be of just this type."""
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is not of type {kind.__name__}")
    return value


def _integer(value: Any, least: int = 0, most: int = LONGEST_AXIS) -> int:
    if not least <= typed(value, int) <= most:
        raise ValueError(f"{value!r:.40} is not in {least}..{most}")
    return value


def decode_shape(data: Any, least: int = 0) -> tuple[int, ...]:
    within(len(typed(data, list)), MOST_AXES, "axes in one tensor")
    return tuple(_integer(length, least) for length in data)


def decode_group(data: Any) -> tuple[int, ...]:
    group = tuple(map(_integer, typed(data, list)))
    if not 0 < len(set(group)) == len(group):
        raise ValueError(f"{data!r:.40} is not a group of ranks")
    return group


def _format(data: Any) -> Format:
    rows, columns = (n if n is None else _integer(n, 1) for n in (data["rows"], data["columns"]))
    format = Format(DTYPES[data["dtype"]], rows, columns, DTYPES[data["scale_dtype"]])
    known = (FP8, torch.float32), (FP8, torch.uint8), (torch.int8, torch.float32)
    if (format.dtype, format.scale_dtype) not in known:
        raise ValueError(f"{format} is not a number format")
    return format


def _formula(data: Any) -> Formula:
    within(len(data["steps"]), MOST_STEPS, "steps in one formula")
    steps = tuple((typed(op, str), tuple(operands)) for op, operands in data["steps"])
    formula = Formula(_integer(data["arity"], 1, MOST_STEPS), steps, tuple(data["results"]))
    typed(formula(*[torch.ones(1, device="cpu")] * formula.arity), torch.Tensor)
    return formula


_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("axis", "start", "length"), _integer),
    **dict.fromkeys(("x_format", "weight_format"), lambda d: d if d is None else _format(d)),
    "axes": decode_shape,
    "dtype": DTYPES.__getitem__,
    "format": _format,
    "formula": _formula,
    "gate": lambda data: typed(data, bool),
    "group": decode_group,
    "layout": lambda data: GateLayout(typed(data["gate_first"], bool), data["interleave"]),
    "shape": lambda data: decode_shape(data, DYNAMIC),
}
"""How to read each attribute that an op can have."""


def _encode(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, Formula):
        within(len(value.steps), MOST_STEPS, "steps in one formula")
    if dataclasses.is_dataclass(value):
        return {f.name: _encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return value


def encode_port(port: Port) -> dict[str, Any]:
    ranges = [{key: list(shape) for key, shape in r._asdict().items()} for r in port.ranges]
    dtype = dtype_name(port.dtype)
    return {"name": port.name, "dtype": dtype, "shape": list(port.shape), "ranges": ranges}


def decode_port(data: Any, *, is_input: bool) -> Port:
    shape = decode_shape(data["shape"], DYNAMIC)
    ranges = tuple(
        ShapeRange(*(decode_shape(bounds[key]) for key in ShapeRange._fields))
        for bounds in typed(data["ranges"], list)
    )
    if bool(ranges) != is_input:
        raise ValueError("inputs have shape ranges, and outputs have none")
    for bounds in ranges:
        axes = {f"axis {i}": [axis] for i, axis in enumerate(zip(*bounds, strict=True))}
        read_dim_range(shape, axes if axes or shape else None)
    return Port(typed(data["name"], str), DTYPES[data["dtype"]], shape, ranges)


def encode_graph(graph: Graph) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """The nodes that follow the inputs, and the constants' values in their order."""
    within(len(graph.nodes), MOST_NODES, "nodes")
    index = {node: position for position, node in enumerate(graph.nodes)}
    nodes, tensors = [], []
    for node in graph.nodes[len(graph.inputs) :]:
        attrs = dict(node.attrs)
        if node.op == "constant":
            tensors.append(attrs.pop("value"))
        nodes.append(
            {
                "op": node.op,
                "inputs": [x and index[x] for x in node.inputs],
                "attrs": {name: _encode(value) for name, value in attrs.items()},
                "path": node.path,
            }
        )
    outputs = {name: index[node] for name, node in graph.outputs.items()}
    return {"nodes": nodes, "outputs": outputs}, tensors


def decode_graph(data: Any, inputs: Sequence[Port], tensors: Iterator[torch.Tensor]) -> Graph:
    """The inverse of `encode_graph`."""
    within(len(inputs) + len(data["nodes"]), MOST_NODES, "nodes")
    named = {p.name: Node("input", (), {"name": p.name}, p.dtype, p.shape) for p in inputs}
    if len(named) < len(inputs) or not data["outputs"]:
        raise ValueError("a graph needs inputs of different names, and an output")
    nodes = list(named.values())

    def earlier(position: Any) -> Node:
        return nodes[_integer(position, 0, len(nodes) - 1)]

    for entry in data["nodes"]:
        op, path = typed(entry["op"], str), typed(entry["path"], str)
        if op == "constant":
            if (value := next(tensors, None)) is None:
                raise ValueError(f"the constant of {path!r:.40} has no data")
            nodes.append(Node.constant(value, path))
        else:
            operands = [None if x is None else earlier(x) for x in entry["inputs"]]
            given = {k.replace("packing", "layout"): v for k, v in entry["attrs"].items()}
            attrs = {name: _ATTRIBUTES[name](value) for name, value in given.items()}
            nodes.append(Node.of(op, operands, attrs, path))
            decode_shape(list(nodes[-1].shape), DYNAMIC)
    return Graph(named, {name: earlier(position) for name, position in data["outputs"].items()})
