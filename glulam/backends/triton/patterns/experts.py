"""A router's choice, and the linears of experts with their activation or their weighted sum."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from glulam.backends.interpreter import Call
from glulam.backends.triton.patterns.matmul import PRODUCTS
from glulam.backends.triton.patterns.tail import FLOATS, Tail, has_values, tail_at
from glulam.formula.tracing import trace
from glulam.graph.node import Graph, Node
from glulam.graph.shapes import names_in, unnamed
from glulam.kernels.matmul.grouped import GroupedMatmul
from glulam.kernels.matmul.problem import Problem
from glulam.kernels.route import route


def match(graph: Graph, node: Node) -> Call | None:
    if node.op == "route" and node.operands[0].dtype in FLOATS:
        return Call(partial(route, **node.attrs), node.inputs, (node,), (node,), "Triton routing")
    tail = tail_at(graph, node)
    linear, formula = tail.source, tail.formula
    if linear.op != "grouped_linear" or not has_values(linear) or not tail.owns(graph, linear):
        return None
    shares, weight = linear.inputs[2:4]
    assert weight
    format = linear.attrs["weight_format"]
    format = format and replace(format, rows=format.rows or 1)  # one scale is one for each row
    known = format in PRODUCTS.get(linear.attrs["x_format"], ()) and not names_in(*weight.shape)
    is_summed = shares is not None
    if not known or tail.quantize or tail.others or (tail.nodes and is_summed):
        return None
    if formula and tail.layout and not tail.layout.gate_first:
        gated = formula
        formula = trace(lambda first, second: gated.inline(second, first), 2)
    function = GroupedMatmul(_problem(tail, linear, weight), node.dtype, formula)
    kernel = "Triton grouped matmul" + " and weighted sum" * is_summed
    return Call(function, linear.inputs, (node,), (linear, *tail.nodes), kernel)


def _problem(tail: Tail, linear: Node, weight: Node) -> Problem:
    """The kernel finds each row by itself, so two halves are one pair of interleaved blocks."""
    x = linear.operands[0]
    x_format, w_format = linear.attrs["x_format"], linear.attrs["weight_format"]
    _, rows, depth = unnamed(weight.shape)
    block = (w_format and w_format.columns) or 0
    exponent_scales = bool(w_format and w_format.exponent_scale)
    return Problem(
        channels=rows // 2 if tail.layout else rows,
        depth=depth,
        interleave=(tail.layout.interleave or rows // 2) if tail.layout else 0,
        x_bytes=x.dtype.itemsize,
        w_bytes=weight.dtype.itemsize,
        per_token=bool(x_format and x_format.rows and not block),
        scale_rows=(w_format.rows or rows) if w_format else 0,
        block=block,
        exponent_scales=exponent_scales,
        widen=x.dtype != weight.dtype or exponent_scales,
    )
