"""Two plain linears in a row with few channels between them, such as a LoRA adapter's factors."""

from __future__ import annotations

import torch

from glulam.backends.interpreter import Call
from glulam.backends.triton.patterns import matmul
from glulam.backends.triton.patterns.tail import has_values
from glulam.graph.node import Graph, Node
from glulam.kernels.low_rank import HIGHEST_RANK, LowRank


def match(graph: Graph, node: Node) -> Call | None:
    if not (_is_plain(node) and _is_plain(inner := node.operands[0])):
        return None
    (x, a), b = inner.operands, node.operands[1]
    if graph.users[inner] != [node] or inner.dtype != b.dtype or int(a.shape[0]) > HIGHEST_RANK:
        return None
    first, second = matmul.match(graph, inner), matmul.match(graph, node)
    if not (first and second and has_values(x)):
        return None

    def of_many(x: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return second.function(first.function(x, a, None, None, None), b, None, None, None)

    kernel = "Triton low rank (two matmuls above 16 tokens)"
    return Call(LowRank(node.dtype, of_many), (x, a, b), (node,), (inner, node), kernel)


def _is_plain(node: Node) -> bool:
    """Whether it is a linear with no bias and no scales."""
    return node.op == "linear" and len(node.operands) == 2
