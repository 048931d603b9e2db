"""A formula, a quantization, or one after the other."""

from __future__ import annotations

from typing import Any

import torch

from glulam.backends.interpreter import Call
from glulam.backends.triton.patterns import matmul
from glulam.backends.triton.patterns.tail import quantizing, tail_at
from glulam.formula.tracing import IDENTITY
from glulam.graph.node import Graph, Node
from glulam.kernels.activation import activate
from glulam.kernels.quantize import quantize
from glulam.kernels.target import launches_early


def match(graph: Graph, node: Node) -> Call | None:
    tail = tail_at(graph, node)
    if tail.quantize and matmul.match(graph, node.operands[0]):
        tail = quantizing(graph, node)  # the product computes the formula for free
    if not tail.nodes:
        return None
    formula, layout, format, dtype = tail.formula, tail.layout, tail.format, node.dtype

    def function(scale: torch.Tensor | None, x: torch.Tensor, *others: torch.Tensor) -> Any:
        if layout:
            operands = [x, *(other.expand(*x.shape[:-1], x.shape[-1] // 2) for other in others)]
        else:
            operands = torch.broadcast_tensors(x, *others)
        options: dict[str, Any] = {"layout": layout, "dependent": launches_early(x.device)}
        if format is None:
            return activate(formula or IDENTITY, *operands, dtype=dtype, **options)
        result = quantize(formula, *operands, format=format, scale=scale, **options)
        return (result.codes, result.scale) if scale is None else result.codes

    inputs = tail.static_scale, tail.source, *tail.others
    return Call(function, inputs, tail.outputs, tail.nodes, "Triton elementwise")
