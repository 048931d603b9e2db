"""Rearranging tensors, and their lengths as data."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings.table import lowering
from glulam.graph.node import Node
from glulam.graph.shapes import Dim, Length, resized

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator


@lowering("view")
def _view(t: Translator, node: Node, x: Node, *, shape: tuple[Length | None, ...]) -> ITensor:
    if any(isinstance(n, Dim) or n == 0 for n in shape):
        return t.add.reshape_to(t.tensor(x), t.lengths(node.shape))
    return t.add.reshape(t.tensor(x), [n if isinstance(n, int) else 0 for n in shape])


@lowering("permute")
def _permute(t: Translator, node: Node, x: Node, *, axes: tuple[int, ...]) -> ITensor:
    return t.add.permute(t.tensor(x), axes)


@lowering("slice")
def _slice(
    t: Translator, node: Node, x: Node, *, axis: int, start: Length, length: Length, step: int = 1
) -> ITensor:
    if step == 1 and isinstance(start, int) and isinstance(length, int):
        return t.add.narrow(t.tensor(x), axis, start, length)
    starts, steps = (resized([n] * len(x.shape), axis, own) for n, own in ((0, start), (1, step)))
    return t.sliced(t.tensor(x), starts, node.shape, steps)


@lowering("expand")
def _expand(t: Translator, node: Node, x: Node, *, shape: tuple[Length, ...]) -> ITensor:
    return t.add.output("add_identity", t.expanded(t.tensor(x), x.shape, shape))


@lowering("concat")
def _concat(t: Translator, node: Node, *parts: Node, axis: int) -> ITensor:
    return t.add.concat([t.tensor(x) for x in parts], axis)


@lowering("length")
def _length(t: Translator, node: Node, *, of: Length) -> ITensor:
    return t.add.reshape(t.lengths([of]), ())


@lowering("arange")
def _arange(t: Translator, node: Node, *, length: Length) -> ITensor:
    return t.add.arange(t.lengths([length]))


@lowering("assertion")
def _assertion(t: Translator, node: Node, *, holds: Length, message: str) -> ITensor:
    add = t.add
    condition = add.unary("NOT", add.binary("EQUAL", t.lengths([holds]), add.indices([0])))
    add.add("add_assertion", condition, message)
    return add.constant(torch.tensor(True))
