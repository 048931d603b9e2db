"""Formulas, gates and casts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.dtypes import working_dtype
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula
from glulam.graph.node import Node

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


@lowering("pointwise")
def _pointwise(
    t: Translator, node: Node, *xs: Node, formula: Formula, dtype: torch.dtype
) -> ITensor:
    (y,) = formula.evaluate(t.add.primitives(), [t.float32(x) for x in xs])
    if not formula.steps:  # every node needs a tensor of its own, to take its own name
        y = t.add.output("add_identity", y)
    return t.add.cast(y, dtype)


_OPERATIONS = {"add": "SUM", "mul": "PROD", "eq": "EQUAL", "gt": "GREATER", "lt": "LESS"}


@lowering("elementwise")
def _elementwise(t: Translator, node: Node, *operands: Node, kind: str) -> ITensor:
    """As in torch, 16-bit floats are computed in float32. TensorRT has no 8-bit arithmetic."""
    add, dtype = t.add, operands[-1].dtype
    working = torch.int32 if dtype in (torch.int8, torch.uint8) else working_dtype(dtype)

    def widened(x: Node) -> ITensor:
        if x in t.fixed and working == torch.int32:
            return t.constant(x, "widened", lambda value: value.to(working))
        return add.cast(t.tensor(x), working)

    if kind == "where":
        return add.cast(add.select(t.tensor(operands[0]), *map(widened, operands[1:])), dtype)
    a, b = widened(operands[0]), widened(operands[-1])
    if len(operands) == 1:
        y = add.unary(kind.upper(), a)
    elif kind in ("maximum", "minimum"):  # its own would turn a NaN into the other operand
        y = (add.clamp_min if kind == "maximum" else add.clamp_max)(a, b)
        y = add.select(add.unary("ISNAN", b), b, y) if dtype.is_floating_point else y
    elif kind in ("floordiv", "mod"):
        y = add.binary("FLOOR_DIV", a, b)
        y = add.binary("SUB", a, add.binary("PROD", y, b)) if kind == "mod" else y
    elif kind == "pow":
        y = add.power(a, b, working)
    else:
        y = add.binary(_OPERATIONS.get(kind, kind.upper()), a, b)
    return add.cast(y, node.dtype)


@lowering("part")
def _part(t: Translator, node: Node, x: Node, *, layout: GateLayout, gate: bool) -> ITensor:
    whole, index = t.tensor(x), int(gate != layout.gate_first)
    last, channels = len(x.shape) - 1, whole.shape[-1] // 2
    if layout.interleave is None:
        return t.add.narrow(whole, last, index * channels, channels)
    blocks = t.add.resize_last(whole, channels // layout.interleave, 2, layout.interleave)
    return t.add.resize_last(t.add.narrow(blocks, last + 1, index, 1), channels, merge=3)


@lowering("cast")
def _cast(t: Translator, node: Node, x: Node, *, dtype: torch.dtype) -> ITensor:
    return t.add.cast(t.tensor(x), dtype)
