"""The one node type, and the graph that a set of outputs spans."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from glulam.graph.rules import RULES, Spec, spec_of

COLLECTIVES = ("allreduce", "allgather")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One op on earlier nodes. `path` names the layer that made it; an absent operand is None."""

    op: str
    inputs: tuple[Node | None, ...]
    attrs: Mapping[str, Any]
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: str = ""

    @staticmethod
    def of(op: str, inputs: Sequence[Node | None], attrs: Mapping[str, Any], path: str) -> Node:
        """A node with the dtype and shape that its op's rule gives."""
        spec = RULES[op](*(x and spec_of(x) for x in inputs), **attrs)
        return Node(op, tuple(inputs), attrs, *spec, path)

    @staticmethod
    def constant(value: torch.Tensor, path: str = "") -> Node:
        return Node("constant", (), {"value": value}, *spec_of(value), path)

    @property
    def operands(self) -> list[Node]:
        """The inputs that are present."""
        return [x for x in self.inputs if x is not None]

    def __repr__(self) -> str:
        return f"<{self.op} {spec_of(self)}>"


def ancestors(nodes: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """`nodes` and all that they depend on, operands first, stopping at those that are `known`."""
    order: dict[Node, None] = {}
    pending = list(nodes)[::-1]
    while pending:
        node = pending[-1]
        missing = [x for x in node.operands if x not in order and x not in known]
        if missing and node not in known:
            pending += reversed(missing)
        elif pending.pop() not in known:
            order[node] = None
    return list(order)


@dataclass(frozen=True)
class Graph:
    """Named inputs and outputs, and through them every node between."""

    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.inputs.values(), *self.outputs.values()])

    @cached_property
    def users(self) -> dict[Node, list[Node | None]]:
        """The nodes that read each node. None stands for the caller, who reads the outputs."""
        users: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        for node in self.outputs.values():
            users[node].append(None)
        return users

    @cached_property
    def fixed(self) -> set[Node]:
        """The nodes that depend on constants alone."""
        fixed: set[Node] = set()
        for node in self.nodes:
            if is_fixed(node, fixed):
                fixed.add(node)
        return fixed

    @property
    def groups(self) -> list[tuple[int, ...]]:
        """The groups of ranks over which collectives run."""
        return sorted({node.attrs["group"] for node in self.nodes if node.op in COLLECTIVES})

    def rewrite(self, replace: Callable[[Node, Node], Node]) -> Graph:
        """A graph with `replace(node, copy)` for each node. The copy has the new operands."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = tuple(x and new[x] for x in node.inputs)
            same = inputs == node.inputs
            copy = node if same else Node.of(node.op, inputs, node.attrs, node.path)
            new[node] = replace(node, copy)
        return Graph(self.inputs, {name: new[node] for name, node in self.outputs.items()})

    def output_specs(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
        """The outputs' dtypes and shapes, for inputs of these shapes."""
        specs = {node: Spec(node.dtype, tuple(shapes[name])) for name, node in self.inputs.items()}
        for node in self.nodes:
            if node.op in RULES:
                specs[node] = RULES[node.op](*(x and specs[x] for x in node.inputs), **node.attrs)
            else:
                specs.setdefault(node, spec_of(node))
        return {name: specs[node] for name, node in self.outputs.items()}

    def is_tokenwise(self) -> bool:
        """Whether each row along the last axis is computed alone, so rows may be regrouped."""
        varying = [node for node in self.nodes if node not in self.fixed]
        ranks = {len(node.shape) for node in varying}
        return (
            len(ranks) == 1
            and not self.fixed.intersection(self.outputs.values())
            and all(self._keeps_rows(node) for node in varying)
        )

    def _keeps_rows(self, node: Node) -> bool:
        fixed = [x in self.fixed for x in node.operands]
        if node.op in ("linear", "matmul"):
            return not fixed[0] and fixed[1] and len(node.operands[1].shape) == 2
        if node.op in ("slice", "concat", "allgather"):
            return node.attrs["axis"] == len(node.shape) - 1 and not any(fixed)
        shared = [x.shape[:-1] for x in node.operands if x in self.fixed]
        return node.op not in ("view", "permute", "foreign") and all(
            length == 1 for shape in shared for length in shape
        )

    def __str__(self) -> str:
        names = {node: f"%{index}" for index, node in enumerate(self.nodes)}
        names |= {node: name for name, node in [*self.outputs.items(), *self.inputs.items()]}
        return "\n".join(
            f"{names[node]}: {spec_of(node)} = {node.op}"
            f"({', '.join(names[x] for x in node.operands)})  {node.path}".rstrip()
            for node in self.nodes
        )


def is_fixed(node: Node, fixed: Container[Node]) -> bool:
    """Whether `node` can be computed when an engine is built, given the `fixed` ones before it."""
    varies = node.op in ("input", "foreign", *COLLECTIVES)
    return not varies and all(x in fixed for x in node.operands)
