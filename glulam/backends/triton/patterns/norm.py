"""A norm with its weights, the residual add before it, and the quantization after it."""

from __future__ import annotations

import torch

from glulam.backends.interpreter import Call
from glulam.backends.triton.patterns.tail import FLOATS, Tail, computing, quantizing
from glulam.formula.tracing import IDENTITY, Formula, trace
from glulam.graph.node import Graph, Node
from glulam.graph.shapes import Dim
from glulam.kernels.normalize import WIDEST, Norm


def match(graph: Graph, node: Node) -> Call | None:
    """Others may read the sum and the norm's result too: the kernel then stores them as well."""
    last = quantizing(graph, node)
    result, after = last.source, computing(graph, last.source, reading="normalize")
    if not (after and after.source.op == "normalize" and after.owns(graph, after.source)):
        after = Tail(result)
    norm = after.source
    if norm.op != "normalize" or norm.operands[0].dtype not in FLOATS or norm.shape != result.shape:
        return None
    width, x = norm.shape[-1], norm.operands[0]
    if isinstance(width, Dim) or not 0 < width <= WIDEST:
        return None
    before = computing(graph, x)
    late = [*after.others, *filter(None, [last.static_scale])]
    if not before or before.layout or not all(_is_ready(graph, y, x) for y in late):
        before = Tail(x)
    if last.nodes and not _is_ready(graph, last.static_scale, result):
        return None
    nodes = (*before.nodes, norm, *after.nodes, *last.nodes)
    keeps_sum = bool(before.nodes) and not set(graph.users[x]) <= {*nodes}
    keeps_result = not last.nodes or not last.owns(graph, result)
    function = Norm(
        _rounding(before.formula, x.dtype),
        norm.attrs["eps"],
        norm.attrs["centered"],
        _rounding(after.formula, result.dtype),
        x.dtype if keeps_sum else None,
        result.dtype if keeps_result else None,
        last.format,
    )
    inputs = last.static_scale, before.source, *before.others, *after.others
    outputs = (*[x] * keeps_sum, *[result] * keeps_result, *(last.outputs if last.nodes else ()))
    return Call(function, inputs, outputs, nodes, "Triton norm")


def _is_ready(graph: Graph, operand: Node | None, output: Node) -> bool:
    """Whether the kernel can have `operand` by the time that others need its `output`."""
    return not operand or not operand.is_computed or graph.order[operand] < graph.order[output]


def _rounding(formula: Formula | None, dtype: torch.dtype) -> Formula:
    """What follows must see the rounded value, as it does in eager mode."""
    formula = formula or IDENTITY
    return trace(lambda *terms: formula.inline(*terms).rounded(dtype), formula.arity)
