"""Composing neighbouring pointwise nodes into one formula, so that one kernel computes them."""

from __future__ import annotations

from typing import Any

import torch

from glulam.formula.tracing import IDENTITY, Formula, Term, trace
from glulam.graph.node import Graph, Node

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MOST_STEPS, _MOST_OPERANDS = 200, 8


def compose(graph: Graph) -> Graph:
    """The same bits from fewer nodes: each inner result is still rounded to its dtype."""
    groups: dict[Node, list[Node]] = {}
    inner: set[Node] = set()
    for node in reversed(graph.nodes):
        if node not in inner and _formula_of(node):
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
    if node.op in ("pointwise", "cast") and all(x.dtype in _FLOATS for x in (node, *node.operands)):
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
