"""Formulas, gates and casts."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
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
