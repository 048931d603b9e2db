"""Repacking 4-bit weights for the kernels."""

from __future__ import annotations

from typing import Any

import torch

from glulam.backends.regrouping import Regrouping
from glulam.backends.triton.gates import has_constant_weights, weights_of, with_weights
from glulam.graph.node import Graph, Node
from glulam.quantization.packed import MIDDLE, Packed, unpack
from glulam.quantization.woven import BLOCKS, E5M3_BIAS, PIECE, Woven, weave

Tensor = torch.Tensor


def weave_weights(graph: Graph) -> Graph:
    """The same results, with each constant 4-bit weight `Woven`.

    A column order becomes a gather of the input. Experts each have their own, and stay as they are.
    """

    def replace(_: Node, node: Node) -> Node:
        is_constant = has_constant_weights(node, "linear", "grouped_linear")
        if not (is_constant and isinstance(format := node.attrs["weight_format"], Packed)):
            return node
        x, parts = node.operands[0], weights_of(node)
        if format.ordered and node.op == "grouped_linear":
            return node
        columns, layout = _layout(format, int(x.shape[-1]), parts.get("group_index"))
        if not torch.equal(columns, torch.arange(len(columns), device="cpu")):
            order = Node.constant(columns.clamp(min=0).int().to(parts["codes"].device), node.path)
            x = Node.of("take", [x, order], {"axis": len(x.shape) - 1}, node.path)
        scale_dtype = x.dtype if format.is_integer else torch.uint8
        woven = Woven(columns=layout.block, scale_dtype=scale_dtype, zero_points=format.zero_points)
        return with_weights(node, _woven(parts, layout, woven, len(columns)), woven, node.path, x)

    return graph.rewrite(replace)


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
    scales = format.multipliers(layout.by_block(parts["scale"]))
    scale: Any
    if woven.is_fp4:
        groups, scale, kept = _in_e5m3(scales)
        if "global_scale" in parts:
            scale = (torch.div if format.global_divides else torch.mul)(
                scale, parts["global_scale"]
            )
        codes = ((codes & 7) << 1 | codes >> 3) * kept[..., None]
        groups = _filled(groups, woven.span_entries).unflatten(-1, (-1, woven.span_entries))
    else:
        scale = _row_scales(scales) if woven.scale_dtype == torch.float16 else None
        zeros = [layout.by_block(parts["zero_points"])] if format.zero_points else []
        groups = torch.stack([scales if scale is None else scales / scale, *zeros], -1)
        filling = (layout.columns < 0).view(-1, block).to(codes.device)
        codes = torch.where(filling, zeros[0][..., None] if zeros else MIDDLE, codes)
    (_, size), (spans, *_) = woven.shapes(1, depth)
    codes = weave(_filled(codes.flatten(-2), PIECE)[..., : 2 * size])
    groups = groups[..., :spans, :].transpose(-3, -2).to(woven.scale_dtype).contiguous()
    return {"codes": codes, "bias": parts["bias"], "scale": scale, "groups": groups}


def _filled(x: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % multiple))


def _row_scales(scales: Tensor) -> Tensor:
    """The powers of two that bring each row's largest scale to between 1 and 2."""
    largest = scales.abs().amax(-1, True).clamp(min=2.0**-126)
    return (largest.view(torch.int32) & 0x7F800000).view(torch.float32)


def _in_e5m3(scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The bytes, the rows' scales, and the blocks whose scale is at least 2^-29 of their row's.

    Those are exact. The others count as zero.
    """
    scale = _row_scales(scales)
    entries = ((scales / scale).view(torch.int32) >> 20) - (127 - E5M3_BIAS << 3)
    return entries.clamp(min=0).to(torch.uint8), scale, entries >= 0
