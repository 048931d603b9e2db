"""Every op in plain PyTorch. Eager layers, the torch backend and constant folding all run this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from glulam.backward_guard import without_gradient
from glulam.distributed import collectives
from glulam.dtypes import working_dtype
from glulam.errors import ArgumentError, GlulamError
from glulam.graph.node import Node, ancestors
from glulam.graph.rules import RULES, spec_of
from glulam.quantization.formats import Format


def _pointwise(
    *operands: torch.Tensor, formula: Callable[..., torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    return formula(*(x.to(working_dtype(dtype)) for x in operands)).to(dtype)


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    *,
    x_format: Format | None,
    weight_format: Format | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    if weight_format is None:
        return torch.nn.functional.linear(x, weight, bias)
    x = x_format.decode(x, x_scale) if x_format else x.float()
    with torch.autocast(x.device.type, enabled=False):
        y = x @ weight_format.decode(weight, weight_scale).T
    return (y if bias is None else y + bias).to(dtype)


def _allreduce(x: torch.Tensor, *, group: tuple[int, ...]) -> torch.Tensor:
    return without_gradient(collectives.all_reduce(x, group), x, "an all-reduce")


def _allgather(x: torch.Tensor, *, group: tuple[int, ...], axis: int) -> torch.Tensor:
    joined = collectives.all_gather(x, group).movedim(0, axis).flatten(axis, axis + 1)
    return without_gradient(joined, x, "an all-gather")


COMPUTE: dict[str, Callable[..., Any]] = {
    "pointwise": _pointwise,
    "part": lambda x, *, layout, gate: layout.part(x, gate),
    "scale": lambda x, *, format: format.scale_for(x),
    "quantize": lambda x, scale, *, format: format.encode(x, scale),
    "dequantize": lambda codes, scale, *, format, dtype: format.decode(codes, scale).to(dtype),
    "linear": _linear,
    "matmul": torch.matmul,
    "cast": lambda x, *, dtype: x.to(dtype),
    "view": lambda x, *, shape: x.reshape(RULES["view"](spec_of(x), shape=shape).shape),
    "permute": lambda x, *, axes: x.permute(axes),
    "slice": lambda x, *, axis, start, length: x.narrow(axis, start, length),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "allreduce": _allreduce,
    "allgather": _allgather,
}


def fold(node: Node) -> torch.Tensor:
    """The present value of a node that depends on constants alone. It may share their memory."""
    values: dict[Node, torch.Tensor] = {}
    for step in ancestors([node]):
        if step.op == "constant":
            values[step] = _read(step)
        else:
            operands = [x and values[x] for x in step.inputs]
            values[step] = COMPUTE[step.op](*operands, **step.attrs)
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
