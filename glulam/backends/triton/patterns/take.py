"""An embedding's rows or an input's columns, for which torch takes 14 to 20 us on an H100."""

from __future__ import annotations

import torch

from glulam.backends.interpreter import Call
from glulam.backends.triton.patterns.tail import has_values
from glulam.graph.node import Graph, Node
from glulam.kernels.take import take, take_columns


def match(graph: Graph, node: Node) -> Call | None:
    if node.op != "take" or not has_values(node):
        return None
    axis, (table, indices) = node.attrs["axis"], node.operands
    if (axis, len(table.shape)) == (0, 2):
        kernel, name = take, "Triton rows"
    elif (axis + 1, len(indices.shape)) == (len(table.shape), 1):
        kernel, name = take_columns, "Triton columns"
    else:
        return None

    def function(table: torch.Tensor, indices: torch.Tensor) -> object:
        is_empty = not (table.numel() and indices.numel())
        return node.compute(table, indices, axis=axis) if is_empty else kernel(table, indices)

    return Call(function, node.inputs, (node,), (node,), name)
