"""The reader of format 1, which upgrades its JSON into that of format 2.

This file is frozen. It turns data into data, and so depends on nothing that may change.
"""

from __future__ import annotations

from typing import Any

from glulam.runtime.storage.checks import MOST_NODES, fields, within

_ATTRIBUTES = {
    "constant": "",
    "pointwise": "formula dtype",
    "part": "packing gate",
    "scale": "format",
    "quantize": "format",
    "dequantize": "format dtype",
    "linear": "x_format weight_format dtype",
    "matmul": "",
    "cast": "dtype",
    "view": "shape",
    "permute": "axes",
    "slice": "axis start length",
    "concat": "axis",
    "allreduce": "group",
    "allgather": "group axis",
}


def upgrade_rank(data: Any) -> dict[str, Any]:
    """One entry of a config's `ranks`. The engine takes one tensor, as `x`, and gives one."""
    fields(data, "size sha256 backend inputs outputs groups tokenwise steps")
    (x,), (y,) = data["inputs"], data["outputs"]
    return data | {
        "inputs": [_port(x)],
        "outputs": [_port(y) | {"axes": []}],
        "state": [],
        "replayable": True,
        "signature": {"arguments": {"x": x["name"]}, "positional": 1, "result": y["name"]},
    }


def upgrade_graph(data: Any) -> dict[str, Any]:
    """The JSON of a plan."""
    _, inputs, nodes, _, _ = fields(data, "backend inputs nodes outputs tensors")
    within(len(nodes), MOST_NODES, "nodes")
    upgraded = {"inputs": list(map(_port, inputs)), "nodes": list(map(_node, nodes))}
    return data | upgraded | {"state": []}


def _port(data: Any) -> dict[str, Any]:
    """Dynamic axes had no names, and no two had to agree."""
    name, _, shape, _ = fields(data, "name dtype shape ranges")
    return data | {"axes": [f"{name}.{axis}" for axis, length in enumerate(shape) if length == -1]}


def _node(data: Any) -> dict[str, Any]:
    op, _, attrs, _ = fields(data, "op inputs attrs path")
    fields(attrs, _ATTRIBUTES[op])
    if op == "part":
        attrs = {"layout": attrs["packing"], "gate": attrs["gate"]}
    if op == "view":  # 0 kept an axis's length
        attrs = {"shape": [None if length == 0 else length for length in attrs["shape"]]}
    return data | {"attrs": attrs}
