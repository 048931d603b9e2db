"""What any kernel can do with its values before it stores them: a formula, and then a format."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from glulam.backends.triton.gates import gate_parts
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula, trace
from glulam.graph.node import Graph, Node
from glulam.quantization.formats import (
    FP8_1X128,
    FP8_PER_ROW,
    FP8_PER_TENSOR,
    INT8_PER_ROW,
    MXFP8,
    Format,
)

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_DYNAMIC = (FP8_PER_ROW, INT8_PER_ROW, FP8_1X128, MXFP8)


@dataclass(frozen=True)
class Tail:
    """`nodes` compute `formula` of `source` and `others`, and quantize that. Both are optional.

    With a `layout`, the source holds the formula's first two operands: a gate and its linear part.
    """

    source: Node
    nodes: tuple[Node, ...] = ()
    others: tuple[Node, ...] = ()
    layout: GateLayout | None = None
    formula: Formula | None = None
    quantize: Node | None = None

    @property
    def format(self) -> Format | None:
        return self.quantize.attrs["format"] if self.quantize else None

    @property
    def static_scale(self) -> Node | None:
        scale = self.quantize and self.quantize.operands[1]
        return None if scale in self.nodes else scale

    @property
    def outputs(self) -> tuple[Node, ...]:
        """The result, and then its scale if the kernel finds that."""
        found = self.quantize.operands[1:] if self.quantize and not self.static_scale else []
        return (self.nodes[-1] if self.nodes else self.source, *found)

    def owns(self, graph: Graph, node: Node) -> bool:
        """Whether nothing else reads `node`, so that it need never be stored."""
        return not self.nodes or set(graph.users[node]) <= set(self.nodes)


def tail_at(graph: Graph, node: Node) -> Tail:
    """The longest tail that ends in `node`. It has no nodes if there is none."""
    last = quantizing(graph, node)
    first = computing(graph, last.source) if last.owns(graph, last.source) else None
    return replace(first, nodes=first.nodes + last.nodes, quantize=last.quantize) if first else last


def quantizing(graph: Graph, node: Node) -> Tail:
    """The tail without a formula."""
    if node.op != "quantize" or not has_values(node.operands[0]):
        return Tail(node)
    (x, scale), format = node.operands, node.attrs["format"]
    if format == FP8_PER_TENSOR:
        return Tail(x, (node,), quantize=node)
    own = scale.op == "scale" and scale.inputs == (x,) and scale.attrs["format"] == format
    later = all(user is node or (user and node in user.inputs) for user in graph.users[scale])
    return (
        Tail(x, (scale, node), quantize=node)
        if format in _DYNAMIC and own and later
        else Tail(node)
    )


def has_values(node: Node) -> bool:
    return node.dtype in FLOATS and bool(node.shape) and 0 not in node.shape


def computing(graph: Graph, node: Node, reading: str = "linear") -> Tail | None:
    """The tail of one formula. Its source is a gate if it reads one, or else the op `reading`."""
    operands = node.operands
    if (
        node.op != "pointwise"
        or not has_values(node)
        or any(x.dtype not in (*FLOATS, torch.bool) for x in operands)
    ):
        return None
    parts = gate_parts(graph, node) if reading == "linear" else None
    parts = parts if parts and parts[0].shape == node.shape else None
    whole = [x for x in operands if x.shape == node.shape and graph.users[x] == [node]]
    first = parts or [x for x in whole if x.op == reading][-1:] or operands[:1]
    order = list(dict.fromkeys([*first, *operands]))
    formula = trace(
        lambda *terms: node.attrs["formula"].inline(*(terms[order.index(x)] for x in operands)),
        len(order),
    )
    others = tuple(order[len(first) :])
    if parts:
        return Tail(parts[0].operands[0], (*parts, node), others, parts[0].attrs["layout"], formula)
    return Tail(first[0], (node,), others, None, formula)
