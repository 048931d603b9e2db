"""Finding out what a user's subclass, wrapper or hook makes of a stock layer."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any, NoReturn

import torch

from glulam.errors import ArgumentError
from glulam.functional.tensor import Tensor
from glulam.graph.network import Network, net_guard
from glulam.graph.node import Node, ancestors
from glulam.graph.ops import OPS
from glulam.graph.shapes import spec_of
from glulam.layers.sharded import ShardedLinear


def is_stock(layer: Any) -> bool:
    """Whether the layer's `forward` is ours."""
    return getattr(layer.forward, "__func__", 0) is getattr(type(layer), "plain_forward", None)


def only_observes(layer: Any, core: str, width: int) -> bool:
    """Whether a call hands its very input to the method `core`, and returns its very result."""
    if is_stock(layer) and not (layer._forward_hooks or layer._forward_pre_hooks):
        return True
    device, seen = next(layer.parameters()).device, []
    x, y = (
        torch.linspace(-2, 3, n, device=device)[None].to(layer.dtype)
        for n in (layer.in_features, width)
    )
    before, probe = (x.clone(), y.clone()), copy.copy(layer)
    vars(probe).update({core: lambda given, *rest: seen.append(given) or y, "tp_group": None})  # type: ignore[func-returns-value]
    passed = probe(x) is y and len(seen) == 1 and seen[0] is x
    return passed and all(map(torch.equal, (x, y), before))


def keeps_channels_apart(block: Any, linears: Collection[ShardedLinear]) -> bool | None:
    """Whether all that `block` computes between its linears treats each channel alone.

    That is read from a recording of it, so it is None for a block that cannot be recorded.
    """
    try:
        with net_guard(Network(_no_tensorrt)) as network, network._inside(block):
            result = block(Tensor("x", block.dtype, (-1, block.in_features)))._node
    except Exception:  # whatever the user's code makes of a Tensor
        return None
    axes = {network._paths[linear]: linear._axis for linear in linears}
    divided: set[Node] = set()
    for node in ancestors([result]):
        if node.path in axes:
            divided |= {node} if axes[node.path] == 0 and node.is_computed else set()
        elif divided.intersection(node.operands):
            if not _treats_channels_alone(node, divided):
                return False
            divided.add(node)
    return result not in divided


def _treats_channels_alone(node: Node, divided: set[Node]) -> bool:
    if node.op == "part":  # which `Split` has provided for
        return True
    return node.op in OPS and all(
        not OPS[node.op].mixed_axes(position, spec_of(x), node.attrs)
        and (x in divided or x.shape[-1:] in ((), (1,)))
        for position, x in enumerate(node.inputs)
        if x
    )


def _no_tensorrt(network: Network) -> NoReturn:
    raise ArgumentError("TensorRT's own layers do not say which axes they mix")
