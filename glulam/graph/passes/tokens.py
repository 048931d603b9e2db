"""Whether a graph treats each token alone, from what each op's record says that it mixes."""

from __future__ import annotations

from collections.abc import Container

from glulam.graph.node import Graph, Node
from glulam.graph.ops import OPS
from glulam.graph.shapes import spec_of


def is_tokenwise(graph: Graph) -> bool:
    """Whether each row along the last axis is computed alone, so that rows may be regrouped."""
    if len(graph.inputs) != 1 or len(graph.outputs) != 1 or graph.effects:
        return False
    (x,), (y,) = graph.inputs.values(), graph.outputs.values()
    varying = [node for node in graph.nodes if node not in graph.fixed]
    return y not in graph.fixed and all(
        node.shape and node.shape[:-1] == x.shape[:-1] and _keeps_rows(node, graph.fixed)
        for node in varying
    )


def _keeps_rows(node: Node, fixed: Container[Node]) -> bool:
    """No row of a varying operand meets another, and a fixed one is the same for every row."""
    if node.op not in OPS:
        return node.op in ("input", "result")
    for position, x in enumerate(node.inputs):
        mixed = OPS[node.op].mixed_axes(position, spec_of(x), node.attrs) if x else set()
        for axis, length in enumerate(x.shape[:-1] if x else ()):
            if (axis not in mixed and length != 1) if x in fixed else axis in mixed:
                return False
    return True
