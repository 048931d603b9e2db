"""Finding out what a user's subclass, wrapper or hook makes of a stock layer."""

from __future__ import annotations

import itertools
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


def only_observes(layer: Any, widths: tuple[int, int], like: ShardedLinear) -> bool:
    """Whether the hooks hand their very input to `forward`, and return its very result.

    `widths` are those of the two, and `like` gives their dtype and device.
    """
    return not _has_hooks(layer) or _passes_through(layer, "forward", widths, like)


def is_plain(linear: Any) -> bool:
    """Whether this is a linear of ours, and any subclass or hook only observes its product."""
    if not isinstance(linear, ShardedLinear):
        return False
    untouched = is_stock(linear) and not _has_hooks(linear)
    widths = linear.in_features, linear.out_features
    return untouched or _passes_through(linear, "_product", widths, linear)


def all_are_hooked() -> bool:
    """Whether a global hook runs around the `forward` of every module."""
    everywhere = torch.nn.modules.module
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)


def _has_hooks(layer: torch.nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks) or all_are_hooked()


@torch.inference_mode(False)  # in which tensors count the writes to them
def _passes_through(layer: Any, core: str, widths: tuple[int, int], like: ShardedLinear) -> bool:
    """A hook may be written for one rank or range of input, so only one trial need work."""
    generator, verdicts = torch.Generator().manual_seed(0), []
    for tokens, decades in itertools.product(((1,), (16,), (2, 16)), (0, 8)):
        x, y = (_values((*tokens, width), decades, like, generator) for width in widths)
        with suppress(Exception):  # whatever the user's code makes of these
            verdicts.append(_trial(layer, core, x, y))
    return bool(verdicts) and all(verdicts)


def _values(
    shape: tuple[int, ...], decades: int, like: ShardedLinear, generator: torch.Generator
) -> torch.Tensor:
    """Finite values of both signs, spread over so many `decades` above and below 1."""
    x, exponent = torch.empty(2, *shape, device="cpu").uniform_(-1, 1, generator=generator)
    most = torch.finfo(like.dtype).max
    return (x * 10 ** (decades * exponent)).clamp(-most, most).to(like.weight.device, like.dtype)


def _trial(layer: Any, core: str, x: torch.Tensor, y: torch.Tensor) -> bool:
    """Call `layer` on `x`, with a method `core` that gives `y`. `.data` has no count of writes."""
    before, own, given = [(t, t._version, t.clone()) for t in (x, y)], dict(vars(layer)), []

    def stand_in(input: Any, *rest: Any) -> torch.Tensor:
        given.append(input)
        return y

    vars(layer).update({core: stand_in, "tp_group": None})
    try:
        passed = layer(x) is y and len(given) == 1 and given[0] is x
    finally:
        vars(layer).clear()
        vars(layer).update(own)
    return passed and all(t._version == count and t.equal(old) for t, count, old in before)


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
