"""Turning a recorded graph into a snapshot: constants folded and copied, repeats merged."""

from __future__ import annotations

from collections.abc import Hashable

from glulam.graph.compute import fold
from glulam.graph.node import Graph, Node


def freeze(graph: Graph) -> Graph:
    """A graph with the same results that shares no memory with any layer.

    Nodes that compute the same value become one, so an input that `fc` and `gate` quantize alike
    is quantized once.
    """
    seen: dict[Hashable, Node] = {}
    frozen: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op == "input":
            frozen[node] = node
        elif node not in graph.fixed:
            inputs = tuple(x and frozen[x] for x in node.inputs)
            key: Hashable = node.op, inputs, repr(node.attrs)
            frozen[node] = seen.setdefault(key, Node.of(node.op, inputs, node.attrs, node.path))
        elif any(user not in graph.fixed for user in graph.users[node]):
            value = fold(node)
            # Layers that share a float weight each read it through their own scale.
            key = node.attrs.get("read") or id(node.attrs.get("value", node))
            if value.numel() == 1:
                key = node.dtype, node.shape, repr(value.item())
            if key not in seen:
                seen[key] = Node.constant(value.contiguous().clone(), node.path)
            frozen[node] = seen[key]
    return Graph(graph.inputs, {name: frozen[node] for name, node in graph.outputs.items()})
