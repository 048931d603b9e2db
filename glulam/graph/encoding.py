"""A frozen graph as JSON data and a table of tensors. Decoding runs no code from the data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from glulam.dtypes import as_dtype, dtype_name
from glulam.formula import Formula
from glulam.graph.node import Graph, Node
from glulam.graph.ports import Port, ShapeRange
from glulam.packing import Packing
from glulam.quantization.formats import Format

_RECORDS: dict[str, type] = {cls.__name__: cls for cls in (Format, Formula, Packing)}


def _encode(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return {"type": "dtype", "name": dtype_name(value)}
    if dataclasses.is_dataclass(value):
        fields = {f.name: _encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(_decode(item) for item in data)
    if not isinstance(data, dict):
        return data
    if data["type"] == "dtype":
        return as_dtype(data["name"])
    return _RECORDS[data["type"]](**{k: _decode(v) for k, v in data.items() if k != "type"})


def encode_port(port: Port) -> dict[str, Any]:
    ranges = [{key: list(shape) for key, shape in r._asdict().items()} for r in port.ranges]
    dtype = dtype_name(port.dtype)
    return {"name": port.name, "dtype": dtype, "shape": list(port.shape), "ranges": ranges}


MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def typed(value: Any, kind: type) -> Any:
    return value


def decode_group(data: Any) -> tuple[int, ...]:
    return tuple(data)


def decode_port(data: Mapping[str, Any], is_input: bool = True) -> Port:
    ranges = (ShapeRange(**{key: tuple(s) for key, s in r.items()}) for r in data["ranges"])
    return Port(data["name"], as_dtype(data["dtype"]), tuple(data["shape"]), tuple(ranges))


def encode_graph(graph: Graph) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The nodes that follow the inputs, and the constants' values by position."""
    index = {node: position for position, node in enumerate(graph.nodes)}
    nodes, tensors = [], {}
    for node in graph.nodes[len(graph.inputs) :]:
        attrs = dict(node.attrs)
        if node.op == "constant":
            tensors[str(index[node])] = attrs.pop("value").cpu()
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


def decode_graph(
    data: Mapping[str, Any], inputs: Sequence[Port], tensors: Mapping[str, torch.Tensor]
) -> Graph:
    """The inverse of `encode_graph`. Every node passes its op's rule again."""
    named = {p.name: Node("input", (), {"name": p.name}, p.dtype, p.shape) for p in inputs}
    nodes = list(named.values())
    for entry in data["nodes"]:
        if entry["op"] == "constant":
            nodes.append(Node.constant(tensors[str(len(nodes))], entry["path"]))
        else:
            operands = [None if x is None else nodes[x] for x in entry["inputs"]]
            attrs = {name: _decode(value) for name, value in entry["attrs"].items()}
            nodes.append(Node.of(entry["op"], operands, attrs, entry["path"]))
    return Graph(named, {name: nodes[position] for name, position in data["outputs"].items()})
