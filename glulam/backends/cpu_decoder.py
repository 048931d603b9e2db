"""Faster ways to compute parts of a decoder for a few tokens on a CPU.

There, decoding a weight takes far longer than its product, and every small torch operation counts.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from glulam.backends.byte_weights import ByteWeight, has_bags
from glulam.backends.room import host_memory
from glulam.dtypes import in_dtype
from glulam.graph.node import Graph, Node
from glulam.quantization.formats import Format
from glulam.quantization.packed import Packed

_FEW_TOKENS = 16
"""A `ByteWeight` takes tokens one at a time. For more than these, widening the codes is faster."""


class Shortcut(NamedTuple):
    """`function(*inputs)` stands in for a node's own body and operands."""

    function: Callable[..., Any]
    inputs: tuple[Node | None, ...]


def shortcuts(graph: Graph) -> dict[Node, Shortcut]:
    """For the linears, their quantized inputs and the rotary embeddings.

    Float32 weights are laid out anew, in place. A quantized weight gets a copy at its first use, as
    long as the engine stays within half of its rank's share of the memory. The other weights are
    decoded at each call.
    """
    found = {node: _rounding(node) for node in graph.nodes if _feeds_only_linears(graph, node)}
    found |= _rotations(graph)
    held = [node for node in graph.nodes if node.op in ("constant", "state")]
    room: float = host_memory() // (2 * max(map(len, graph.groups), default=1))
    room -= sum(math.prod(node.shape) * node.dtype.itemsize for node in held)
    for linear in (node for node in graph.nodes if node.op == "linear"):
        x, weight, bias, _, *others = linear.inputs
        if not linear.attrs["weight_format"]:
            if weight and _is_on_cpu(weight) and weight.dtype == torch.float32:
                transposed = _lay_out(weight.attrs["value"])
                if not bias:
                    found[linear] = Shortcut(partial(torch.matmul, other=transposed), (x,))
        elif x in found or not linear.attrs["x_format"]:
            function: Any = partial(linear.compute, **{**linear.attrs, "x_format": None})
            if (size := _size_of_copy(linear)) <= room:
                room, function = room - size, _with_copy(linear, function)
            found[linear] = Shortcut(function, (x, weight, bias, None, *others))
    return found


def _by_columns(weight: torch.Tensor) -> torch.Tensor:
    """The same values. MKL reads this layout a sixth faster."""
    return weight.T.contiguous().T


def _lay_out(weight: torch.Tensor) -> torch.Tensor:
    """Lay the weight out by columns, in place, and give its transpose."""
    with torch.inference_mode(weight.is_inference()):
        weight.data = _by_columns(weight)
    return weight.T


def _is_on_cpu(node: Node) -> bool:
    return node.op == "constant" and node.attrs["value"].is_cpu


def _rotations(graph: Graph) -> dict[Node, Shortcut]:
    """For the usual rotary embedding: of whole float32 heads, whose halves make the pairs."""

    # The layers of a call share their angles, or take turns between two kinds.
    @lru_cache(maxsize=2)
    def for_a_head(cos: torch.Tensor, sin: torch.Tensor) -> list[torch.Tensor]:
        return [torch.cat(halves, -1)[:, None] for halves in ((cos, cos), (-sin, sin))]

    def rotate(first: bool, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        if first:  # the last call's tensors may hold other angles by now
            for_a_head.cache_clear()
        own, other = for_a_head(cos, sin)
        return x.roll(cos.shape[-1], -1).mul_(other).add_(x * own)

    usual = [
        node
        for node in graph.nodes
        if node.op == "rotary"
        and (node.dtype, node.attrs["interleaved"]) == (torch.float32, False)
        and node.shape[-1] == 2 * node.operands[1].shape[-1]
    ]
    return {node: Shortcut(partial(rotate, node is usual[0]), node.inputs) for node in usual}


def _feeds_only_linears(graph: Graph, node: Node) -> bool:
    """Whether the node makes codes that are only ever decoded again, with the same scale."""
    return node.op == "quantize" and all(
        user is not None
        and user.op == "linear"
        and (user.inputs[0], user.inputs[3]) == (node, node.inputs[1])
        and user.inputs.count(node) == 1
        and user.attrs["x_format"] == node.attrs["format"]
        for user in graph.users[node]
    )


def _rounding(quantize: Node) -> Shortcut:
    """In place of codes, their float32 values, which all the linears then share."""
    (x, scale), format = quantize.operands, quantize.attrs["format"]
    is_own = scale.op == "scale" and scale.inputs == (x,) and scale.attrs["format"] == format
    if is_own and format.rows == 1 and x.shape[-1]:
        return Shortcut(partial(_rounded, format, Format(format.dtype, rows=1)), (x,))
    return Shortcut(lambda x, scale: format.decode(format.encode(x, scale), scale), (x, scale))


def _rounded(format: Format, by_row: Format, x: torch.Tensor) -> torch.Tensor:
    """With each block as a row, no scale has to be spread, and each is made a number only once."""
    width = x.shape[-1]
    missing = -width % (block := format.columns or width)
    x = pad(x, (0, missing)) if missing else x
    blocks = x if block == width else x.reshape(-1, block)
    maxima = blocks.abs().amax(-1, True).float()
    if format.exponent_scale:
        tops, scales = _powers_of_two(format)
        scale = scales.take(torch.bucketize(maxima.contiguous(), tops))
    else:
        scale = format.multipliers(format.scale_from(maxima))
    values = by_row.decode(by_row.encode(blocks, scale), scale)
    values = values if block == width else values.reshape(x.shape)
    return values[..., :width] if missing else values


@cache
def _powers_of_two(format: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """The largest maximum that each E8M0 scale is for, and those scales, with NaN's after them.

    Looking a scale up takes two operations, and working it out takes about twenty.
    """
    most = torch.finfo(torch.float32).max
    tops = [top for n in range(-126, 128) if (top := 448 * 2.0**n) < most] + [most, math.inf]
    maxima = torch.tensor([*tops, math.nan], dtype=torch.float32, device="cpu")
    return maxima[:-1], format.multipliers(format.scale_from(maxima))


def _parts_of(linear: Node) -> list[Node]:
    """The weight's codes, its scale and any others."""
    return [part for part in (linear.inputs[1], *linear.inputs[4:]) if part]


def _size_of_copy(linear: Node) -> float:
    """In bytes, or infinite if the weight can have none."""
    format, parts = linear.attrs["weight_format"], _parts_of(linear)
    if not all(map(_is_on_cpu, parts)):
        return math.inf
    codes, scales = (int(math.prod(part.shape)) for part in parts[:2])
    if isinstance(format, Packed):
        return 2 * codes + 4 * scales if has_bags() and codes else math.inf
    return 4 * codes if type(format) is Format else math.inf


def _with_copy(linear: Node, plain: Callable[..., Any]) -> Callable[..., Any]:
    """`plain`, but with a `ByteWeight` for four bits, and with float32 values for eight."""
    format, width, dtype = linear.attrs["weight_format"], linear.operands[0].shape[-1], linear.dtype
    parts = [part.attrs["value"] for part in _parts_of(linear)]
    in_floats = cache(lambda: _by_columns(format.decode(*parts)).T)
    in_bytes = cache(lambda: ByteWeight(format, width, *parts))

    def function(x: torch.Tensor, weight: torch.Tensor, bias: Any, *others: Any) -> Any:
        x = in_dtype(x, torch.float32)
        if not isinstance(format, Packed):
            y = x.matmul(in_floats())
        elif x.numel() == width:
            y = in_bytes().times(x.flatten()).view(*x.shape[:-1], -1)
        elif 0 < x.numel() <= _FEW_TOKENS * width:
            y = torch.stack([*map(in_bytes().times, x.reshape(-1, width))]).view(*x.shape[:-1], -1)
        else:
            return plain(x, weight, bias, *others)
        return in_dtype(y if bias is None else y + bias, dtype)

    return function
