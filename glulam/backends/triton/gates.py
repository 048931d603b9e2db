"""Merging the two linears of a gate into one, whose rows are laid out for the kernels."""

from __future__ import annotations

import dataclasses
import itertools

import torch

from glulam.backends.triton.weights import has_constant_weights, weights_of, with_weights
from glulam.formula.gates import GATE_FIRST, GateLayout
from glulam.graph.node import Graph, Node
from glulam.graph.shapes import resized
from glulam.quantization.formats import FP8_128X128, Format, Quantized, with_row_scales
from glulam.quantization.woven import Woven


def gate_parts(graph: Graph, pointwise: Node) -> tuple[Node, Node] | None:
    """The gate and the linear part of one tensor, if this node alone reads them."""
    parts = [x for x in pointwise.operands if x.op == "part" and graph.users[x] == [pointwise]]
    for a, b in itertools.permutations(parts, 2):
        alike = (a.inputs, a.attrs["layout"]) == (b.inputs, b.attrs["layout"])
        if alike and a.attrs["gate"] and not b.attrs["gate"]:
            return a, b
    return None


def merge_gates(graph: Graph) -> Graph:
    """The same results, with each gate and linear part as `part`s of one interleaved linear.

    No code is requantized: each row keeps the scale that it had.
    """

    def replace(old: Node, new: Node) -> Node:
        if old.op != "pointwise":
            return new
        copies = dict(zip(old.operands, new.operands, strict=True))
        if pair := gate_parts(graph, old):
            linears, layout = copies[pair[0]].operands, pair[0].attrs["layout"]
            if len(graph.users[pair[0].operands[0]]) > 2:
                return new
        elif pair := _twin_linears(graph, old):
            linears, layout = [copies[x] for x in pair], GATE_FIRST
        if not pair or not _can_merge(linears):
            return new
        merged, layout = _interleaved(linears, layout)
        for x, gate in zip(pair, (True, False), strict=True):
            copies[x] = Node.of("part", [merged], {"layout": layout, "gate": gate}, new.path)
        return Node.of(new.op, [copies[x] for x in old.operands], new.attrs, new.path)

    return graph.rewrite(replace)


def _twin_linears(graph: Graph, pointwise: Node) -> tuple[Node, Node] | None:
    """Two linears that this node alone reads, and that differ only in their weights' values."""

    def key(x: Node) -> object:
        return x.inputs[0], x.inputs[3], x.inputs[2] is None, x.shape, x.attrs

    operands = dict.fromkeys(pointwise.operands)
    linears = [x for x in operands if x.op == "linear" and graph.users[x] == [pointwise]]
    return next(((a, b) for a, b in itertools.combinations(linears, 2) if key(a) == key(b)), None)


def _can_merge(linears: list[Node]) -> bool:
    if not all(has_constant_weights(x, "linear", "grouped_linear") for x in linears):
        return False
    if isinstance(linears[0].attrs["weight_format"], Woven):  # which has had its turn
        return False
    first, *rest = (weights_of(linear).get("group_index") for linear in linears)
    return first is None or all(map(first.equal, rest))


def _interleaved(linears: list[Node], layout: GateLayout) -> tuple[Node, GateLayout]:
    """One linear for these, whose rows, one after another, are packed as `layout` says."""
    first, format = linears[0], linears[0].attrs["weight_format"]
    channels = sum(linear.shape[-1] for linear in linears) // 2
    in_blocks = format == FP8_128X128 and channels % 128 == (layout.interleave or 0) % 128 == 0
    wanted = GateLayout(True, 128 if in_blocks else 1 if channels % 8 else 8)
    if layout == wanted and (format is None or format.rows == 1 or in_blocks):
        return first, wanted
    rows, axis = torch.arange(2 * channels), int(first.op == "grouped_linear")
    order = wanted.pack(layout.part(rows, gate=True), layout.part(rows, gate=False))

    def gathered(values: list[torch.Tensor], index: torch.Tensor) -> torch.Tensor:
        raw = values[0].dtype if values[0].itemsize > 1 else torch.uint8  # FP8 has no indexing
        merged = values[0].new_empty(resized(values[0].shape, axis, len(index)))
        places = index.argsort().to(merged.device).chunk(len(values))
        for value, place in zip(values, places, strict=True):
            merged.view(raw).movedim(axis, 0)[place] = value.view(raw).movedim(axis, 0)
        return merged

    each, merged = [weights_of(linear) for linear in linears], weights_of(first)
    for name, part in merged.items():
        if part is None or name == "group_index":
            continue
        values, is_scale = [weights[name] for weights in each], name == "scale"
        if is_scale and not in_blocks:
            values = [_row_scales(own["codes"], own["scale"], format) for own in each]
        merged[name] = gathered(values, order[::128] // 128 if is_scale and in_blocks else order)
    if format and not in_blocks:
        format = dataclasses.replace(format, rows=1)
    path = ", ".join(linear.path for linear in linears)
    return with_weights(first, merged, format, path, first.operands[0]), wanted


def _row_scales(codes: torch.Tensor, scale: torch.Tensor, format: Format) -> torch.Tensor:
    if codes.dim() == 2:
        return with_row_scales(Quantized(codes, scale, format)).scale
    return torch.stack([_row_scales(*own, format) for own in zip(codes, scale, strict=True)])
