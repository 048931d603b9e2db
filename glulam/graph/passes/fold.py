"""The value of a node that depends on constants alone."""

from __future__ import annotations

from typing import Any

import torch

from glulam.dtypes import together
from glulam.errors import ArgumentError, GlulamError
from glulam.graph.node import Node, ancestors
from glulam.graph.shapes import spec_of


def fold(node: Node) -> torch.Tensor:
    """The node's present value. It may share memory with a layer's parameter."""
    values: dict[Node, Any] = {}
    for step in ancestors([node]):
        if step.op == "constant":
            values[step] = _read(step)
        else:
            values[step] = step.compute(
                *together(x and values[x] for x in step.inputs), **step.attrs
            )
    return values[node]


def _read(constant: Node) -> torch.Tensor:
    source = constant.attrs["value"]
    try:
        value: torch.Tensor = constant.attrs.get("read", source.detach)().detach()
        if value.is_meta:
            raise ArgumentError("a weight is on the meta device and has no data; load it first")
        if spec_of(value) != spec_of(constant):
            raise ArgumentError(
                f"a weight was {spec_of(constant)} when the network was defined and is now "
                f"{spec_of(value)}; define the network again"
            )
    except GlulamError as error:
        error.layer = constant.path
        raise
    return value
