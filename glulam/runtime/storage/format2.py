"""Format 2: graphs, ports and signatures as JSON data, and the reader of that data.

Reading trusts nothing and runs no code from the data: each value must have the type that its place
calls for, and each node must pass its op's rule again. It raises one of `MALFORMED`. The format may
gain ops, number formats, and attributes that have defaults. Any other change makes a new format.
"""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from glulam.dtypes import DTYPES, FP8, dtype_name
from glulam.errors import EngineError
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula
from glulam.graph.node import Graph, Node
from glulam.graph.ops import OPS
from glulam.graph.ports import Port, ShapeRange, read_dim_range
from glulam.graph.shapes import (
    ARITHMETIC,
    DYNAMIC,
    LONGEST_AXIS,
    Dim,
    dims_in,
    evaluate,
    names_in,
    unnamed,
)
from glulam.quantization.formats import Format
from glulam.quantization.packed import Packed
from glulam.quantization.woven import Woven
from glulam.runtime.storage.checks import (
    MOST_AXES,
    MOST_NODES,
    MOST_STEPS,
    fields,
    integer,
    typed,
    within,
)


def read_shape(data: Any, least: int = 0) -> tuple[int, ...]:
    within(len(typed(data, list)), MOST_AXES, "axes in one tensor")
    return tuple(integer(length, least) for length in data)


_PACKED = "columns scale_dtype zero_points ordered global_divides"
_WOVEN = "columns scale_dtype zero_points"


def _read_format(data: Any) -> Format:
    if "ordered" in typed(data, dict):
        columns, scale_dtype, *flags = fields(data, _PACKED)
        columns = columns if columns is None else integer(columns, 1)
        return Packed(
            torch.uint8, 1, columns, DTYPES[scale_dtype], *(typed(x, bool) for x in flags)
        )
    if "zero_points" in data:
        columns, scale_dtype, zeros = fields(data, _WOVEN)
        return Woven(torch.uint8, 1, integer(columns, 1), DTYPES[scale_dtype], typed(zeros, bool))
    dtype, *block, scale_dtype = fields(data, "dtype rows columns scale_dtype")
    rows, columns = (n if n is None else integer(n, 1) for n in block)
    format = Format(DTYPES[dtype], rows, columns, DTYPES[scale_dtype])
    known = (FP8, torch.float32), (FP8, torch.uint8), (torch.int8, torch.float32)
    if (format.dtype, format.scale_dtype) not in known:
        raise ValueError(f"{format} is not a number format")
    return format


def _read_formula(data: Any) -> Formula:
    arity, steps, results = fields(data, "arity steps results")
    within(len(steps), MOST_STEPS, "steps in one formula")
    steps = tuple((typed(op, str), tuple(operands)) for op, operands in steps)
    formula = Formula(integer(arity, 1, MOST_STEPS), steps, tuple(results))
    typed(formula(*[torch.ones(1, device="cpu")] * formula.arity), torch.Tensor)
    return formula


def _read_layout(data: Any) -> GateLayout:
    gate_first, interleave = fields(data, "gate_first interleave")
    return GateLayout(typed(gate_first, bool), interleave)


def _read_length(data: Any) -> Any:
    """A number, an axis's name, or a list of a function's name and two lengths."""
    if type(data) is not list:
        return Dim.of(data) if type(data) is str else integer(data, -LONGEST_AXIS)
    function, a, b = data
    return ARITHMETIC[function](_read_length(a), _read_length(b))


def _write_length(dim: Dim) -> Any:
    table = {name: partial(lambda *row: list(row), name) for name in ARITHMETIC}
    return evaluate(dim, str, table | {"number": int})


def _write_fields(names: str) -> Callable[[Any], Any]:
    return lambda record: {name: _write_value(getattr(record, name)) for name in names.split()}


_CODECS: dict[Any, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    torch.dtype: (dtype_name, DTYPES.__getitem__),
    Dim: (_write_length, _read_length),
    Format: (_write_fields("dtype rows columns scale_dtype"), _read_format),
    Packed: (_write_fields(_PACKED), _read_format),
    Woven: (_write_fields(_WOVEN), _read_format),
    Formula: (_write_fields("arity steps results"), _read_formula),
    GateLayout: (_write_fields("gate_first interleave"), _read_layout),
    int: (int, partial(integer, least=-LONGEST_AXIS)),
}
"""How to write and read each type that an attribute can have, where JSON does not do it alone."""


def _write_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(map(_write_value, value))
    return _CODECS[type(value)][0](value) if type(value) in _CODECS else value


def _read_value(kind: Any, data: Any) -> Any:
    """An attribute of the type that its op's rule gives it."""
    if typing.get_origin(kind) is tuple:
        return tuple(_read_value(typing.get_args(kind)[0], x) for x in typed(data, list))
    *choices, last = typing.get_args(kind) or [kind]
    for choice in choices:
        with suppress(TypeError):
            return _read_value(choice, data)
    return _CODECS[last][1](data) if last in _CODECS else typed(data, last)


def write_port(port: Port) -> dict[str, Any]:
    ranges = [{key: list(shape) for key, shape in r._asdict().items()} for r in port.ranges]
    return _write_fields("name dtype shape axes")(port) | {"ranges": ranges}


def read_port(data: Any, *, is_input: bool = False) -> Port:
    name, dtype, shape, axes, ranges = fields(data, "name dtype shape axes ranges")
    shape = read_shape(shape, DYNAMIC)
    ranges = tuple(ShapeRange(*map(read_shape, fields(r, "min opt max"))) for r in ranges)
    if bool(ranges) != is_input or len(axes) != shape.count(DYNAMIC) * is_input:
        raise ValueError("inputs alone have shape ranges, and a name for each dynamic axis")
    for bounds in ranges:
        lengths = {f"axis {i}": [axis] for i, axis in enumerate(zip(*bounds, strict=True))}
        read_dim_range(shape, lengths if lengths or shape else None)
    axes = _read_value(tuple[str, ...], axes)
    return Port(typed(name, str), DTYPES[dtype], shape, ranges, axes)


def read_state(data: Any) -> tuple[Port, ...]:
    if any(DYNAMIC in port["shape"] for port in data):
        raise ValueError("a state cannot have a dynamic axis")
    return tuple(map(read_port, data))


def write_graph(graph: Graph) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """The nodes that follow the inputs and the state, and the constants' values in their order."""
    index = graph.order
    nodes, tensors = [], []
    for node in graph.nodes[len(graph.inputs) + len(graph.state) :]:
        attrs = dict(node.attrs)
        if node.op == "constant":
            tensors.append(attrs.pop("value"))
        nodes.append(
            {
                "op": node.op,
                "inputs": [x and index[x] for x in node.inputs],
                "attrs": {name: _write_value(value) for name, value in attrs.items()},
                "path": node.path,
            }
        )
    outputs = {name: index[node] for name, node in graph.outputs.items()}
    return {"nodes": nodes, "outputs": outputs}, tensors


def read_graph(data: Any, inputs: Sequence[Port], tensors: Iterator[torch.Tensor]) -> Graph:
    """The inverse of `write_graph`."""
    state = read_state(data["state"])
    within(len(inputs) + len(state) + len(data["nodes"]), MOST_NODES, "nodes")
    named = {p.name: Node("input", (), {"name": p.name}, p.spec) for p in inputs}
    nodes = [*named.values(), *(Node("state", (), {"name": p.name}, p.spec) for p in state)]
    if len({port.name for port in (*inputs, *state)}) < len(nodes) or not data["outputs"]:
        raise ValueError("a graph needs inputs of different names, and an output")
    axes = {name for port in inputs for name in port.axes}

    def earlier(position: Any) -> Node:
        return nodes[integer(position, 0, len(nodes) - 1)]

    for entry in data["nodes"]:
        op, operands, attrs, path = fields(entry, "op inputs attrs path")
        if op == "constant":
            if (value := next(tensors, None)) is None:
                raise ValueError(f"the constant of {path!r:.40} has no data")
            nodes.append(Node.constant(value, typed(path, str)))
            continue
        attrs = _read_attributes(typed(op, str), attrs)
        if unknown := names_in(*dims_in(attrs)) - axes:
            raise ValueError(f"there are no axes {unknown!r:.80}")
        operands = [None if x is None else earlier(x) for x in operands]
        nodes.append(Node.of(op, operands, attrs, typed(path, str)))
        read_shape(list(unnamed(nodes[-1].shape)), DYNAMIC)
        axes |= names_in(*nodes[-1].shape)
    writing = [node for node in nodes if node.effect == "writes"]
    if [node.operands[0] for node in writing] != nodes[len(named) :][: len(state)]:
        raise ValueError("each state, and nothing else, must be written once, and in order")
    outputs = {name: earlier(position) for name, position in data["outputs"].items()}
    return Graph(named, outputs, tuple(node for node in nodes if node.effect))


def _read_attributes(op: str, data: Any) -> dict[str, Any]:
    kinds = {"index": int} if op == "result" else OPS[op].attributes if op in OPS else None
    if kinds is None or data.keys() - kinds.keys():
        raise EngineError(
            f"the engine has an op that this glulam does not know, {op!r:.40} with "
            f"{list(data)!r:.80}; upgrade glulam, or build the engine again"
        )
    return {name: _read_value(kinds[name], value) for name, value in data.items()}
