"""Turning a recorded graph into a snapshot: constants folded, repeats merged, weights copied."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import torch

from glulam.graph.node import Graph, Node
from glulam.graph.passes.fold import fold


def freeze(graph: Graph, arrange: Callable[[Graph], Graph]) -> Graph:
    """A graph with the same results that shares no memory with any layer.

    `arrange` is the backend's own pass. It reads the layers' weights in place, and only those
    that it leaves alone are copied afterwards, so that no weight is ever held a third time.
    """
    shared = simplified(graph)
    borrowed = {id(node.attrs["value"]) for node in shared.nodes if node.op == "constant"}

    def copied(old: Node, new: Node) -> Node:
        if old.op != "constant" or id(old.attrs["value"]) not in borrowed:
            return new
        value = old.attrs["value"].clone(memory_format=torch.contiguous_format)
        return Node.constant(value, old.path)

    return arrange(shared).rewrite(copied)


def simplified(graph: Graph) -> Graph:
    """With constants folded, and one node for each value, so that an input is quantized once."""
    seen: dict[Hashable, Node] = {}

    def replace(old: Node, new: Node) -> Node:
        if old not in graph.fixed:
            key: Hashable = new.op, new.inputs, *new.attrs.items()
            return seen.setdefault(key, new)
        if all(user in graph.fixed for user in graph.users[old]):
            return old
        value = fold(old)
        # Layers that share a float weight each read it through their own scale.
        key = old.attrs.get("read") or id(old.attrs.get("value", old))
        if value.numel() == 1:
            key = old.dtype, old.shape, repr(value.item())
        return seen.setdefault(key, Node.constant(value, old.path))

    return graph.rewrite(replace)
