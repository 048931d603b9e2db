"""Composing neighbouring pointwise nodes into one formula, so that one kernel computes them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from glulam.formula.tracing import EXTRAS, IDENTITY, Formula, Term, trace
from glulam.graph.node import Graph, Node

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MOST_STEPS, _MOST_OPERANDS = 200, 8

_KINDS: dict[str, Callable[..., Any]] = {
    **{name: partial(lambda name, x: x.step(name, x), name) for name in EXTRAS},
    "maximum": lambda a, b: a.clamp_min(b),
    "minimum": lambda a, b: a.clamp_max(b),
    "gt": operator.gt,
    "lt": operator.lt,
    "eq": lambda a, b: (a >= b) * (a <= b),
    "and": operator.mul,
    "or": lambda a, b: a.clamp_min(b),
    "xor": lambda a, b: abs(a - b),
    "not": lambda a: 1 - a,
    "where": lambda holds, a, b: a.where(holds > 0, b),
}
"""The kinds of the elementwise op that a formula can hold, where a bool is 0 or 1."""


def compose(graph: Graph) -> Graph:
    """The same bits from fewer nodes: each inner result is still rounded to its dtype."""
    groups: dict[Node, list[Node]] = {}
    inner: set[Node] = set()
    for node in reversed(graph.nodes):
        if node not in inner and node.dtype in _FLOATS and _formula_of(node):
            groups[node] = sorted(_group(graph, node), key=graph.order.__getitem__)
            inner.update(groups[node])
    copies: dict[Node, Node] = {}

    def replace(old: Node, new: Node) -> Node:
        if group := groups.get(old):
            attrs = {"formula": _composed(group), "dtype": old.dtype}
            new = Node.of("pointwise", [copies[x] for x in _operands(group)], attrs, old.path)
        copies[old] = new
        return new

    return graph.rewrite(replace)


def _formula_of(node: Node) -> Formula | None:
    if any(x.dtype not in (*_FLOATS, torch.bool) for x in (node, *node.operands)):
        return None
    if node.op == "elementwise" and (function := _KINDS.get(node.attrs["kind"])):
        # A formula has only floats, so "rounding" to bool gives a comparison's result as 0 or 1.
        return trace(lambda *terms: function(*terms).rounded(torch.bool), len(node.operands))
    if node.op in ("pointwise", "cast") and node.dtype in _FLOATS:
        return node.attrs.get("formula", IDENTITY)
    return None


def _operands(group: list[Node]) -> list[Node]:
    return list(dict.fromkeys(x for node in group for x in node.operands if x not in group))


def _group(graph: Graph, last: Node) -> list[Node]:
    """`last`, and the pointwise nodes before it whose results nothing outside the group reads."""

    def joins(x: Node) -> bool:
        formulas = [_formula_of(node) for node in (*group, x)]
        steps = sum(len(formula.steps) + 1 for formula in formulas if formula)
        small = steps <= _MOST_STEPS and len(_operands([*group, x])) <= _MOST_OPERANDS
        return all(formulas) and small and all(user in group for user in graph.users[x])

    group = [last]
    while found := next(filter(joins, _operands(group)), None):
        group.append(found)
    return group


def _composed(group: list[Node]) -> Formula:
    def function(*terms: Term) -> Term:
        values: dict[Node, Any] = dict(zip(_operands(group), terms, strict=True))
        for node in group:
            result = (_formula_of(node) or IDENTITY).inline(*(values[x] for x in node.operands))
            values[node] = result.rounded(node.dtype)
        return result

    return trace(function, len(_operands(group))).pruned()
