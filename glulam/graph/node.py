"""The one node type, and the graph that a set of outputs spans."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from glulam.graph.ops import OPS
from glulam.graph.shapes import Dim, Length, Shape, Spec, bind, dims_in, spec_of


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One op on earlier nodes. `path` names the layer that made it; an absent operand is None.

    An op with several results has a list for its `spec`, and a "result" node takes each.
    """

    op: str
    inputs: tuple[Node | None, ...]
    attrs: Mapping[str, Any]
    spec: Spec | list[Spec]
    path: str = ""

    @staticmethod
    def of(op: str, inputs: Sequence[Node | None], attrs: Mapping[str, Any], path: str) -> Node:
        """A node with the dtype and shape that its op's rule gives."""
        return Node(
            op, tuple(inputs), attrs, _rule(op, [x and x.spec for x in inputs], attrs), path
        )

    @staticmethod
    def constant(value: torch.Tensor, path: str = "") -> Node:
        return Node("constant", (), {"value": value}, spec_of(value), path)

    @property
    def dtype(self) -> torch.dtype:
        return (self.spec if isinstance(self.spec, Spec) else self.spec[0]).dtype

    @property
    def shape(self) -> Shape:
        return (self.spec if isinstance(self.spec, Spec) else self.spec[0]).shape

    @property
    def operands(self) -> list[Node]:
        """The inputs that are present."""
        return [x for x in self.inputs if x is not None]

    @property
    def is_computed(self) -> bool:
        return self.op in OPS or self.op == "result"

    @property
    def effect(self) -> str | None:
        return OPS[self.op].effect if self.op in OPS else None

    @property
    def compute(self) -> Callable[..., Any]:
        """The op in plain PyTorch, which takes the operands' values and the attributes."""
        return _pick if self.op == "result" else OPS[self.op].compute

    @property
    def mixed_lengths(self) -> list[Length]:
        """The lengths of those axes of the operands along which the op combines entries."""
        return [
            x.shape[axis]
            for position, x in enumerate(self.inputs)
            if x
            for axis in OPS[self.op].mixed_axes(position, spec_of(x), self.attrs)
        ]

    def __repr__(self) -> str:
        return f"<{self.op} {spec_of(self)}>"


def _pick(results: Sequence[Any], *, index: int) -> Any:
    return results[index]


def _rule(op: str, specs: Sequence[Any], attrs: Mapping[str, Any]) -> Spec | list[Spec]:
    if any(isinstance(spec, list) != (op == "result") for spec in specs):
        raise TypeError(f"{op} cannot take {specs}")
    return (_pick if op == "result" else OPS[op].rule)(*specs, **attrs)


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


def is_fixed(node: Node, fixed: Container[Node]) -> bool:
    """Whether `node` can be computed when an engine is built, given the `fixed` ones before it."""
    if not node.is_computed:
        return node.op == "constant"
    varies = node.effect or "group" in node.attrs or dims_in(node.attrs)
    return not varies and all(x in fixed for x in node.operands)


@dataclass(frozen=True)
class Graph:
    """Named inputs and outputs, and through them every node between.

    `effects` are the nodes that run, in this order, even if no output depends on them.
    """

    inputs: Mapping[str, Node]
    outputs: Mapping[str, Node]
    effects: tuple[Node, ...] = ()

    @cached_property
    def writes(self) -> dict[str, Node]:
        """The node that updates each named state, which is its first operand."""
        return {n.operands[0].attrs["name"]: n for n in self.effects if n.effect == "writes"}

    @cached_property
    def state(self) -> dict[str, Node]:
        return {name: node.operands[0] for name, node in self.writes.items()}

    @cached_property
    def nodes(self) -> list[Node]:
        sources = *self.inputs.values(), *self.state.values()
        return ancestors([*sources, *self.effects, *self.outputs.values()])

    @cached_property
    def order(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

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
        return sorted({node.attrs["group"] for node in self.nodes if "group" in node.attrs})

    def rewrite(self, replace: Callable[[Node, Node], Node]) -> Graph:
        """A graph with `replace(node, copy)` for each node. The copy has the new operands."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = tuple(x and new[x] for x in node.inputs)
            same = inputs == node.inputs
            copy = node if same else Node.of(node.op, inputs, node.attrs, node.path)
            new[node] = replace(node, copy)
        outputs = {name: new[node] for name, node in self.outputs.items()}
        return Graph(self.inputs, outputs, tuple(new[node] for node in self.effects))

    def axes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The length of each named axis, for inputs of these shapes."""
        return {
            str(dim.name): length
            for name, node in self.inputs.items()
            for dim, length in zip(node.shape, shapes[name], strict=True)
            if isinstance(dim, Dim)
        }

    def output_specs(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Spec]:
        """The outputs' dtypes and shapes for inputs of these shapes, which every rule checks."""
        axes = self.axes(shapes)
        specs: dict[Node, Any] = {}
        for node in self.nodes:
            if node.is_computed:
                attrs = bind(dict(node.attrs), axes)
                specs[node] = _rule(node.op, [x and specs[x] for x in node.inputs], attrs)
            else:
                specs[node] = Spec(node.dtype, bind(node.shape, axes))
        return {name: specs[node] for name, node in self.outputs.items()}

    def __str__(self) -> str:
        names = {node: f"%{index}" for index, node in enumerate(self.nodes)}
        ends = self.outputs, self.inputs, self.state
        names |= {node: name for nodes in ends for name, node in nodes.items()}
        return "\n".join(
            f"{names[node]}: {spec_of(node)} = {node.op}"
            f"({', '.join(names[x] for x in node.operands)})  {node.path}".rstrip()
            for node in self.nodes
        )
