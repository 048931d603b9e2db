"""Whether a graph treats each token alone, from what each op's record says that it mixes."""

from __future__ import annotations

from collections.abc import Container

from glulam.graph.node import Graph, Node
from glulam.graph.ops import OPS
from glulam.graph.shapes import names_in, spec_of


def is_tokenwise(graph: Graph) -> bool:
    """Whether each row along the last axis is computed alone, so that rows may be regrouped."""
    if len(graph.inputs) != 1 or len(graph.outputs) != 1 or graph.effects:
        return False
    (x,), (y,) = graph.inputs.values(), graph.outputs.values()
    varying = [node for node in graph.nodes if node not in graph.fixed]
    tokens = x.shape[:-1]
    if any(node.op == "grouped_linear" for node in varying) and len(tokens) == 1:
        fits = (n.shape[:1] == tokens and not names_in(*n.shape[1:]) for n in varying)
    else:
        fits = (bool(n.shape) and n.shape[:-1] == tokens for n in varying)
    if y in graph.fixed or not all(fits) or y.shape[:-1] != tokens:
        return False
    return all(_keeps_rows(node, graph.fixed, len(tokens)) for node in varying)


def _keeps_rows(node: Node, fixed: Container[Node], leading: int) -> bool:
    """Whether `node` treats each token alone. The first `leading` axes count the tokens.

    For that, it must not mix those axes of an operand that comes from the input, and an operand
    that is `fixed` must be the same for every token. A view may add an axis after them, as for a
    token's experts.
    """
    if node.op not in OPS:
        return node.op in ("input", "result")
    if node.op in ("view", "expand") and len(node.shape) > leading + 1:
        return node.operands[0] not in fixed
    for position, x in enumerate(node.inputs):
        mixed = OPS[node.op].mixed_axes(position, spec_of(x), node.attrs) if x else set()
        if x and x in fixed:
            if any(axis not in mixed and n != 1 for axis, n in enumerate(x.shape[:-1])):
                return False
        elif not mixed.isdisjoint(range(leading)):
            return False
    return True
