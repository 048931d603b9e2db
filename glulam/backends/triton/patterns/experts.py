"""A router's choice, and the two linears of experts with all that is between and after them."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from glulam.backends.interpreter import Call
from glulam.backends.triton.patterns.matmul import is_laid_out, multiplies, problem_of
from glulam.backends.triton.patterns.tail import FLOATS, Tail, has_values, tail_at
from glulam.backends.triton.weights import has_constant_weights, operands_of, weights_of
from glulam.graph.node import Graph, Node
from glulam.kernels.matmul.grouped import Experts
from glulam.kernels.matmul.launch import Matmul
from glulam.kernels.route import route
from glulam.quantization.formats import FP8_PER_ROW


def match(graph: Graph, node: Node) -> Call | None:
    if node.op == "route" and node.operands[0].dtype in FLOATS:
        return Call(partial(route, **node.attrs), node.inputs, (node,), (node,), "Triton routing")
    if not (last := _matmul(Tail(node))):
        return None
    (x, experts, shares), (w, bias, x_scale, *scales) = node.inputs[:3], operands_of(node)
    kernel = "Triton grouped matmul" + " and weighted sum" * bool(shares)
    if (tail := _before(graph, node)) and (first := _matmul(tail)):
        earlier = tail.source.inputs[0], *operands_of(tail.source), tail.static_scale
        inputs = experts, shares, None, w, bias, None, *scales, *earlier
        nodes = tail.source, *tail.nodes, node
        return Call(Experts(last, first), inputs, (node,), nodes, f"{kernel}, on one list of pairs")
    inputs = experts, shares, x, w, bias, x_scale, *scales
    return Call(Experts(last), inputs, (node,), (node,), kernel)


def _before(graph: Graph, linear: Node) -> Tail | None:
    """What leads to `linear` from a product of the same pairs, if nothing else reads any of it."""
    x, x_scale = linear.operands[0], linear.inputs[5]
    tail = tail_at(graph, x)
    if x.op == "quantize" and not tail.nodes and x.attrs["format"] == FP8_PER_ROW:
        tail = tail_at(graph, x.operands[0])  # each pair was given its expert's static scale
        tail = replace(tail, nodes=(*tail.nodes, x), quantize=x)
    first, nodes = tail.source, {tail.source, *tail.nodes, linear}
    if first.op != "grouped_linear" or first.inputs[1:3] != (linear.inputs[1], None):
        return None
    scale, format = (x.operands[1], tail.format) if tail.quantize else (None, None)
    hidden = all(set(graph.users[node]) <= nodes for node in nodes - {linear})
    fits = (x_scale, linear.attrs["x_format"]) == (scale, format) and (not format or format.rows)
    return tail if hidden and fits and not tail.others and is_laid_out(tail) else None


def _matmul(tail: Tail) -> Matmul | None:
    linear = tail.source
    if not (has_constant_weights(linear, "grouped_linear") and has_values(linear)):
        return None
    format, x_format = linear.attrs["weight_format"], linear.attrs["x_format"]
    by_row = format and replace(format, rows=format.rows or 1)  # one scale is one for each row
    if not multiplies(x_format, by_row):
        return None
    x, experts = linear.operands[:2]
    weights = weights_of(linear)
    count, rows, _ = weights["codes"].shape
    problem = replace(
        problem_of(tail),
        scale_rows=0 if weights["scale"] is None else format.rows or rows,
        experts=count,
        repeats=1 if x.shape[-2] == experts.shape[-1] else int(experts.shape[-1]),
    )
    return Matmul(problem, linear.dtype, tail.formula, tail.format)
