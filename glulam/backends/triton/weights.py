"""Reading and replacing the weights of a linear's node, plain or grouped."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from glulam.graph.node import Node
from glulam.quantization.formats import Format
from glulam.quantization.woven import Woven


def weight_at(linear: Node) -> int:
    """The weight's place among the inputs. The bias, the input's scale and other parts follow."""
    return 1 if linear.op == "linear" else 3


def weight_nodes(linear: Node) -> tuple[Node | None, ...]:
    weight, bias, _, *parts = linear.inputs[weight_at(linear) :]
    return weight, bias, *parts


def has_constant_weights(node: Node, *ops: str) -> bool:
    is_linear = node.op in (ops or ["linear"])
    return is_linear and all(x is None or x.op == "constant" for x in weight_nodes(node))


def weights_of(linear: Node) -> dict[str, Any]:
    """The tensors of the "bias" and of the weight's parts, or None for those that it lacks."""
    format = linear.attrs["weight_format"]
    others = ["groups"] if isinstance(format, Woven) else list(format.parts if format else ())[2:]
    names = "codes", "bias", "scale", *others
    values = (x and x.attrs["value"] for x in weight_nodes(linear))
    return dict(zip(names, values, strict=True))


def with_weights(
    linear: Node, weights: Mapping[str, Any], format: Format | None, path: str, x: Node
) -> Node:
    """The same linear of `x`, with other tensors, which are named as by `weights_of`."""
    codes, bias, *parts = (w if w is None else Node.constant(w, path) for w in weights.values())
    at = weight_at(linear)
    inputs = x, *linear.inputs[1:at], codes, bias, linear.inputs[at + 2], *parts
    return Node.of(linear.op, inputs, {**linear.attrs, "weight_format": format}, path)


def operands_of(linear: Node) -> tuple[Node | None, ...]:
    """Those that `Matmul` takes after the input, of which only a 4-bit weight has the last."""
    return (*linear.inputs[weight_at(linear) :], None)[:5]
