"""Repacking 4-bit weights for the kernels."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from glulam.backends.regrouping import Regrouping
from glulam.backends.triton.weights import (
    has_constant_weights,
    weight_at,
    weight_nodes,
    weights_of,
    with_weights,
)
from glulam.graph.node import Graph, Node
from glulam.quantization.packed import Packed, unpack
from glulam.quantization.woven import BLOCKS, E5M3_BIAS, PIECE, Woven

Tensor = torch.Tensor


def weave_weights(graph: Graph) -> Graph:
    """The same results, with each constant 4-bit weight `Woven`.

    A column order becomes a gather of the input. Experts each have their own, and stay as they are.
    """

    first_uses: dict[Hashable, tuple[Node | None, Node]] = {}

    def replace(_: Node, node: Node) -> Node:
        is_constant = has_constant_weights(node, "linear", "grouped_linear")
        if not (is_constant and isinstance(format := node.attrs["weight_format"], Packed)):
            return node
        if format.ordered and node.op == "grouped_linear":
            return node
        x, key = node.operands[0], (*weight_nodes(node), format, node.operands[0].dtype)
        if key not in first_uses:
            first_uses[key] = _repacked(node, format)
        order, first = first_uses[key]
        inputs = *node.inputs[1 : weight_at(node)], *first.inputs[weight_at(node) :]
        attrs = {**node.attrs, "weight_format": first.attrs["weight_format"]}
        return Node.of(node.op, [_ordered(x, order), *inputs], attrs, node.path)

    return graph.rewrite(replace)


def _ordered(x: Node, order: Node | None) -> Node:
    return Node.of("take", [x, order], {"axis": len(x.shape) - 1}, order.path) if order else x


def _repacked(linear: Node, format: Packed) -> tuple[Node | None, Node]:
    """The order of the input's columns if it must change, and the linear with woven weights."""
    x, parts, order = linear.operands[0], weights_of(linear), None
    columns, layout = _layout(format, int(x.shape[-1]), parts.get("group_index"))
    if not torch.equal(columns, torch.arange(len(columns), device="cpu")):
        order = Node.constant(columns.clamp(min=0).int().to(parts["codes"].device), linear.path)
    scale_dtype = x.dtype if format.is_integer else torch.uint8
    woven = Woven(columns=layout.block, scale_dtype=scale_dtype, zero_points=format.zero_points)
    weights = _woven(parts, layout, woven, len(columns))
    return order, with_weights(linear, weights, woven, linear.path, _ordered(x, order))


def _layout(format: Packed, depth: int, group_index: Tensor | None) -> tuple[Tensor, Regrouping]:
    """The old column of each of the kernel's, in the blocks that make for the fewest bytes."""

    def columns_of(layout: Regrouping) -> Tensor:
        end = int((layout.columns >= 0).nonzero()[-1]) + 1
        return layout.columns[: end if end == depth and not format.ordered else None]

    blocks = BLOCKS if format.is_integer else [int(format.columns or 0)]
    layouts = [Regrouping.of(format, depth, group_index, block) for block in blocks]
    best = min(layouts, key=lambda layout: len(columns_of(layout)) * (1 + 4 / layout.block))
    return columns_of(best), best


def _woven(parts: dict[str, Any], layout: Regrouping, woven: Woven, depth: int) -> dict[str, Any]:
    format, block = layout.format, layout.block
    codes = unpack(layout.codes(parts["codes"])).unflatten(-1, (-1, block))
    zeros = [layout.by_block(parts["zero_points"])] if format.zero_points else []
    zero: Any = zeros[0][..., None] if zeros else format.zero_code
    codes = torch.where((layout.columns < 0).view(-1, block).to(codes.device), zero, codes)
    # A shard's padding has scales of 1, which must not count as a row's largest.
    scales = format.multipliers(layout.by_block(parts["scale"])) * (codes != zero).any(-1)
    scale: Any = None if woven.scale_dtype in (torch.bfloat16, torch.float32) else _powers(scales)
    groups = scales if scale is None else scales / scale
    if woven.is_fp4:
        entries = (groups.view(torch.int32) >> 20) - (127 - E5M3_BIAS << 3)
        codes = codes * (entries >= 0)[..., None]
        groups = _filled(entries.clamp(min=0), woven.span_entries)
        groups = groups.unflatten(-1, (-1, woven.span_entries))
    else:
        groups = torch.stack([groups, *zeros], -1)
    if (factor := parts.get("global_scale")) is not None:
        scale = scale / factor if format.global_divides else scale * factor
    (_, size), (spans, *_) = woven.shapes(1, depth)
    codes = woven.weave(_filled(codes.flatten(-2), PIECE)[..., : 2 * size])
    groups = groups[..., :spans, :].transpose(-3, -2).to(woven.scale_dtype).contiguous()
    return {"codes": codes, "bias": parts["bias"], "scale": scale, "groups": groups}


def _filled(x: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % multiple))


def _powers(scales: Tensor) -> Tensor:
    """The powers of two that bring each row's largest scale to between 1 and 2."""
    largest = scales.abs().amax(-1, True).clamp(min=2.0**-126)
    return (largest.view(torch.int32) >> 23 << 23).view(torch.float32)
