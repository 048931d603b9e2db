"""Finding out what a user's subclass, wrapper or hook makes of a stock layer."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NoReturn

import torch

from glulam.errors import ArgumentError
from glulam.functional.tensor import Tensor
from glulam.graph.network import Network, net_guard
from glulam.graph.node import Node, ancestors
from glulam.graph.ops import OPS
from glulam.graph.shapes import spec_of
from glulam.layers.sharded import ShardedLinear
from glulam.module import Module


def is_stock(layer: Any) -> bool:
    """Whether the layer's `forward`, and the way to it, are ours."""
    ours = getattr(layer.forward, "__func__", 0) is getattr(type(layer), "plain_forward", None)
    return ours and type(layer).__call__ is Module.__call__


def only_observes(layer: Any, core: str, width: int) -> bool:
    """Whether a call hands its very input to the method `core`, and returns its very result.

    A hook may be written for one rank of input, so it need only work on one of the trials.
    """
    everywhere = torch.nn.modules.module
    hooks = layer._forward_hooks, everywhere._global_forward_hooks
    pre_hooks = layer._forward_pre_hooks, everywhere._global_forward_pre_hooks
    if is_stock(layer) and not any((*hooks, *pre_hooks)):
        return True
    verdicts = []
    for tokens in ((1,), (16,), (2, 16)):
        with suppress(Exception):  # whatever the user's code makes of this shape
            verdicts.append(_passes_through(layer, core, (*tokens, layer.in_features), width))
    return bool(verdicts) and all(verdicts)


@torch.inference_mode(False)  # in which tensors count the writes to them
def _passes_through(layer: Any, core: str, shape: tuple[int, ...], width: int) -> bool:
    device, given = next(layer.parameters()).device, []
    x, y = (
        torch.ones(*shape[:-1], n, dtype=layer.dtype, device=device) for n in (shape[-1], width)
    )
    versions, own = (x._version, y._version), dict(vars(layer))

    def stand_in(input: Any, *rest: Any) -> torch.Tensor:
        given.append(input)
        return y

    vars(layer).update({core: stand_in, "tp_group": None})
    try:
        passed = layer(x) is y and len(given) == 1 and given[0] is x
    finally:
        vars(layer).clear()
        vars(layer).update(own)
    return passed and versions == (x._version, y._version)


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
