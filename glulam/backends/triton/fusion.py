"""Finding the chains of nodes that one kernel computes: linear, then formula, then quantize."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from glulam.backends.triton.merge import has_constant_weights, packed_source
from glulam.dtypes import FP8
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula
from glulam.graph.node import Graph, Node
from glulam.quantization.formats import (
    FP8_1X128,
    FP8_128X128,
    FP8_PER_ROW,
    FP8_PER_TENSOR,
    INT8_PER_ROW,
    MXFP8,
    Format,
)

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_DYNAMIC = (FP8_PER_ROW, INT8_PER_ROW, FP8_1X128, MXFP8)
_PRODUCTS = {
    None: (None, INT8_PER_ROW),
    FP8_PER_TENSOR: (FP8_PER_TENSOR, FP8_PER_ROW),
    FP8_PER_ROW: (FP8_PER_ROW,),
    INT8_PER_ROW: (INT8_PER_ROW,),
    FP8_1X128: (FP8_128X128, FP8_1X128),
    MXFP8: (MXFP8,),
}
"""For each format of the input, the weight formats that the matmul kernels take."""


@dataclass(frozen=True)
class Chain:
    """Up to three stages. `operands` feed the first that is there."""

    nodes: tuple[Node, ...]
    operands: tuple[Node | None, ...]
    linear: Node | None = None
    layout: GateLayout | None = None
    formula: Formula | None = None
    quantize: Node | None = None

    @property
    def format(self) -> Format | None:
        return self.quantize.attrs["format"] if self.quantize else None


def find_chains(graph: Graph, fp8: bool) -> list[Chain | Node]:
    """Every computed node, in order, alone or in a chain. `fp8` says whether the GPU has it."""
    found: list[Chain | Node] = []
    claimed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.inputs and node not in claimed:
            usable = fp8 or all(x.dtype != FP8 for x in (node, *node.operands))
            chain = _ending_at(graph, node) if usable else None
            claimed.update(chain.nodes if chain else ())
            found.append(chain or node)
    return found[::-1]


def _ending_at(graph: Graph, node: Node) -> Chain | None:
    if node.op == "quantize":
        return _quantizing(graph, node)
    if node.dtype not in _FLOATS or not node.shape or 0 in node.shape:
        return None
    if node.op == "pointwise":
        return _activating(graph, node)
    if not has_constant_weights(node):
        return None
    known = node.attrs["weight_format"] in _PRODUCTS.get(node.attrs["x_format"], ())
    return Chain((node,), node.inputs, linear=node) if known else None


def _activating(graph: Graph, node: Node) -> Chain | None:
    formula, parts = node.attrs["formula"], node.operands
    if len(parts) > 2 or any(x.dtype != node.dtype for x in parts):
        return None
    source = packed_source(graph, node)
    if source is None and len(parts) == 2:
        return Chain((node,), node.inputs, formula=formula)
    layout = parts[0].attrs["layout"] if source else None
    nodes, source = ((*parts, node), source) if source else ((node,), parts[0])
    laid_out = layout is None or (layout.gate_first and layout.interleave)
    private = set(graph.users[source]) <= set(nodes)
    if laid_out and private and source.op == "linear" and _ending_at(graph, source):
        return Chain((source, *nodes), source.inputs, source, layout, formula)
    return Chain(nodes, (source,), None, layout, formula)


def _quantizing(graph: Graph, node: Node) -> Chain | None:
    (x, scale), format = node.operands, node.attrs["format"]
    nodes: tuple[Node, ...] = (node,)
    if x.dtype not in _FLOATS or not x.shape:
        return None
    if format in _DYNAMIC and scale.op == "scale" and scale.inputs == (x,):
        nodes = scale, node
        readers = [user for user in graph.users[scale] if user is not node]
        if scale.attrs["format"] != format or not all(u and node in u.inputs for u in readers):
            return None
    elif format != FP8_PER_TENSOR:
        return None
    private = set(graph.users[x]) <= set(nodes) and x.op in ("pointwise", "linear")
    before = _ending_at(graph, x) if private else None
    if before is None or (before.linear and format != _epilogue_format(before.linear)):
        return Chain(nodes, (x,), quantize=node)
    stages = before.linear, before.layout, before.formula, node
    return Chain((*before.nodes, *nodes), before.operands, *stages)


def _epilogue_format(linear: Node) -> Format:
    """What a matmul can write. Its tile sees too little of a row for a token's scale."""
    return FP8_1X128 if linear.attrs["x_format"] == FP8_1X128 else FP8_PER_TENSOR
