"""An embedding's rows, for which torch has two kernels that take 14 to 20 us on an H100."""

from __future__ import annotations

import torch

from glulam.backends.interpreter import Call
from glulam.backends.triton.patterns.tail import has_values
from glulam.graph.node import Graph, Node
from glulam.kernels.take import take


def match(graph: Graph, node: Node) -> Call | None:
    if node.op != "take" or node.attrs["axis"] or len(node.operands[0].shape) != 2:
        return None

    def function(table: torch.Tensor, indices: torch.Tensor) -> object:
        is_empty = not (table.numel() and indices.numel())
        return node.compute(table, indices, axis=0) if is_empty else take(table, indices)

    return (
        Call(function, node.inputs, (node,), (node,), "Triton rows") if has_values(node) else None
    )
