"""Experts. TensorRT-RTX's own layer does not build, so every expert runs on every token."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.packed import PackedWeight
from glulam.backends.tensorrt.lowerings.quantized import in_blocks
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.backends.tensorrt.quantized import UNIT
from glulam.errors import EngineError
from glulam.functional import reductions
from glulam.functional.activations import sigmoid
from glulam.functional.elementwise import cast, clip, is_nan, where
from glulam.functional.indexing import gather, take, topk
from glulam.functional.lengths import arange
from glulam.functional.products import matmul
from glulam.functional.shapes import flatten, narrow, reshape, stack, transpose, unsqueeze
from glulam.graph.node import Node
from glulam.graph.ops.experts import LEAST_SUM, LOWEST
from glulam.graph.shapes import Spec, unnamed
from glulam.quantization.formats import Format, Quantized, with_row_scales
from glulam.quantization.packed import Packed

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


@lowering("route")
def _route(t: Translator, node: Node, *operands: Node | None, **attrs: Any) -> list[ITensor]:
    return [t.translated(y) for y in route_by_topk(*map(t.recorded, operands), **attrs)]


def route_by_topk(
    logits: Any,
    correction: Any,
    *,
    top_k: int,
    score: str,
    groups: int,
    kept_groups: int,
    best_in_group: int,
    renormalize: bool,
    factor: float,
) -> list[Any]:
    """The op, made of others. Which of two equal experts is chosen is up to `topk`."""
    leading, count = logits.shape[:-1], logits.shape[-1]
    logits = cast(_rows(logits, 1), torch.float32)
    scores = reductions.softmax(logits) if score == "softmax" else sigmoid(logits)
    corrected = scores if correction is None else scores + correction
    keys = logits if correction is None and groups == 1 else corrected
    keys = where(keys > LOWEST, keys, LOWEST)
    if kept_groups < groups:
        grouped = reshape(keys, [keys.shape[0], groups, count // groups])
        merits = reductions.sum(topk(grouped, best_in_group, -1)[0], -1)
        best = topk(where(merits > LOWEST, merits, LOWEST), kept_groups, -1)[1]
        group_of = torch.arange(count, dtype=torch.int32) // (count // groups)
        keys = where(reductions.max(unsqueeze(best, -1) == group_of, 1), keys, LOWEST)
    experts = topk(keys, top_k, -1)[1]
    spoiled = reductions.max(is_nan(corrected), -1, keepdim=True)
    shares = where(spoiled, torch.nan, gather(scores, -1, experts))
    if renormalize:
        shares = shares / (reductions.sum(shares, -1, keepdim=True) + LEAST_SUM)
    return [reshape(y, [*leading, top_k]) for y in (shares * factor, experts)]


def _rows(x: Any, kept: int) -> Any:
    """`x` with one axis for all of its tokens, before its last `kept` axes."""
    return flatten(x, 0, -kept - 1) if len(x.shape) > kept else unsqueeze(x, 0)


@lowering("grouped_linear")
def _grouped_linear(
    t: Translator,
    node: Node,
    x: Node,
    experts: Node,
    shares: Node | None,
    weight: Node,
    bias: Node | None,
    x_scale: Node,
    weight_scale: Node,
    *others: Node,
    x_format: Format | None,
    weight_format: Format | None,
    dtype: torch.dtype,
    wide: bool,
) -> ITensor:
    """A `wide` one is multiplied in units in which float16 sums cannot overflow."""
    add, (count, outputs, depth) = t.add, unnamed(weight.shape)
    if isinstance(weight_format, Packed):
        depth = unnamed(x.shape)[-1]
    else:
        depth += -depth % math.lcm(*(f.columns or 1 for f in (x_format, weight_format) if f))

    def recorded(tensor: ITensor, dtype: torch.dtype, *shape: Any) -> Any:
        return t.recorded(t.adopted(add.cast(tensor, dtype), Spec(dtype, shape)))

    def weights(first: int, end: int) -> Any:
        if weight_format is None:
            return narrow(t.recorded(weight), 0, first, end - first)
        cut = slice(first, end)
        values = _decoded(t, weight, weight_scale, weight_format, cut, depth, experts)
        return recorded(values, dtype, end - first, outputs, depth)

    def products(rows: Any, first: int, end: int) -> Any:
        if not isinstance(weight_format, Packed):
            return matmul(rows, weights(first, end), transb=True)
        sums = []  # one by one, as TensorRT keeps only a matrix packed
        for expert in range(first, end):
            own = t.translated(rows[(expert - first) % rows.shape[0]])
            matrix = PackedWeight(t, [weight, weight_scale, *others], weight_format, dtype, expert)
            sums.append(recorded(matrix.times(own), dtype, rows._read().shape[1], outputs))
        return stack(sums)

    values, chosen = _values(t, x, x_scale, x_format, depth), t.recorded(experts)
    if wide:
        units = add.power_of_two_above(values)
        values = add.binary("DIV", add.cast(values, torch.float32), units)
    y = products_in_turns(recorded(values, dtype, *x.shape[:-1], depth), chosen, products, count)
    if wide:
        y = y * recorded(units, torch.float32, *x.shape[:-1], 1)
    if bias:
        own = unsqueeze((chosen >= 0) & (chosen < count), -1)
        y = y + where(own, take(t.recorded(bias), clip(chosen, 0, count - 1), 0), 0)
    if shares:
        y = reductions.sum(y * unsqueeze(t.recorded(shares), -1), -2)
    return t.translated(cast(y, node.dtype))


def products_in_turns(x: Any, experts: Any, products: Callable[..., Any], count: int) -> Any:
    """[..., k, out]. To bound scratch memory, 2k experts run at a time.

    `products(rows, first, end)` multiplies [1 or end - first, tokens, in] by their weights.
    """
    shape, top_k = list(experts.shape), experts.shape[-1]
    x, experts = _rows(x, 2), _rows(experts, 1)
    y: Any = 0
    tokens = unsqueeze(arange(0, experts.shape[0], torch.int32), 1)
    for first in range(0, count, 2 * top_k):
        end, rows = min(first + 2 * top_k, count), x
        if x.shape[1] > 1:  # each expert takes the row that is meant for it, or any other
            meant = unsqueeze(experts, 1) == torch.arange(first, end, dtype=torch.int32)[:, None]
            slots = reductions.max(where(meant, torch.arange(top_k, dtype=torch.int32), 0), -1)
            rows = take(flatten(x, 0, 1), tokens * top_k + slots, 0)
        sums = products(transpose(rows, 0, 1), first, end)
        places = (clip(experts, first, end - 1) - first) * experts.shape[0] + tokens
        own = unsqueeze((experts >= first) & (experts < end), -1)
        y = where(own, take(flatten(sums, 0, 1), places, 0), y)
    return reshape(y, [*shape, sums.shape[-1]])


def _values(t: Translator, x: Node, scale: Node, format: Format | None, depth: int) -> ITensor:
    """The input as floats, padded to `depth`. Codes in blocks are left to their users to make."""
    add = t.add
    if format is None:
        return add.padded(t.tensor(x), depth)
    if not in_blocks(format):
        return add.padded(add.decode(t.tensor(x), t.tensor(scale), format, add.number(UNIT)), depth)
    source = add.padded(t.tensor(x.operands[0]), depth)
    scales = add.scale_for(source, format)
    return add.decode(add.encode(source, scales, format), scales, format, add.number(UNIT))


def _decoded(
    t: Translator, codes: Node, scale: Node, format: Format, cut: slice, depth: int, after: Node
) -> ITensor:
    """Some experts' float32 weights, made at each call so that the plan keeps them in 8 bits."""
    add, form = t.add, f"experts {cut.start} to {cut.stop}"
    if codes not in t.fixed or scale not in t.fixed:
        raise EngineError(f"{add.path}: on TensorRT, the codes of experts must be constants")

    def padded(stack: torch.Tensor) -> torch.Tensor:
        margins = 0, depth - stack.shape[-1]
        return torch.nn.functional.pad(stack[cut].view(torch.uint8), margins).view(stack.dtype)

    def by_row(stack: torch.Tensor) -> torch.Tensor:
        rows = torch.empty(unnamed(codes.shape)[1:], device="meta")
        each = [with_row_scales(Quantized(rows, own, format)).scale for own in stack[cut]]
        return format.multipliers(torch.stack(each))

    unit = add.late_unit(add.unary("ABS", t.float32(after)))
    return add.decode(
        t.constant(codes, form, padded), t.constant(scale, form, by_row), format, unit
    )
