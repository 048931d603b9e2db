"""Finding out what a user's subclass, wrapper or hook makes of a stock layer."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch

from glulam.errors import ArgumentError
from glulam.formula.gates import GateLayout
from glulam.functional.tensor import Tensor
from glulam.graph.network import Network, net_guard
from glulam.graph.node import Node, ancestors
from glulam.graph.ops import OPS
from glulam.graph.shapes import Spec, spec_of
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


def is_untouched(layer: torch.nn.Module) -> bool:
    """Whether this layer and all inside it are ours, with no `forward` or hook of the user's."""
    return all(is_stock(x) and not _has_hooks(x) for x in layer.modules())


def all_are_hooked() -> bool:
    """Whether a global hook runs around the `forward` of every module."""
    everywhere = torch.nn.modules.module
    return bool(everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)


def _has_hooks(layer: torch.nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks) or all_are_hooked()


@torch.inference_mode(False)  # inference tensors have no `_version`, which counts writes
def _passes_through(layer: Any, core: str, widths: tuple[int, int], like: ShardedLinear) -> bool:
    """Whether calling `layer` gives its method `core` the input, and returns its result, unchanged.

    A hook may raise on some shapes or magnitudes. Such trials do not count, but one must finish.
    """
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
    """Call `layer` on `x`, with a stand-in for its method `core` that gives `y`.

    Values are compared too, since a write through `.data` does not change `_version`.
    """
    before, given = [(t, t._version, t.clone()) for t in (x, y)], []

    def stand_in(input: Any, *rest: Any) -> torch.Tensor:
        given.append(input)
        return y

    with _patched(layer, {core: stand_in}):
        passed = layer(x) is y and len(given) == 1 and given[0] is x
    return passed and all(t._version == count and t.equal(old) for t, count, old in before)


@contextmanager
def _patched(layer: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Give `layer` these attributes, and no ranks to wait for, until the block ends."""
    own = dict(vars(layer))
    vars(layer).update(attributes, tp_group=None)
    try:
        yield
    finally:
        vars(layer).clear()
        vars(layer).update(own)


def keeps_channels_apart(block: Any, linears: Collection[ShardedLinear]) -> bool:
    """Whether a recording of `block` shows that all between its products treats each channel alone.

    Nothing but a product may read a linear's parameters, of which a rank will hold only a part.
    """
    try:
        with ExitStack() as stack:
            network = stack.enter_context(net_guard(Network(_no_tensorrt)))
            for linear in linears:
                stack.enter_context(_patched(linear, _placeholders(linear, network)))
            nodes = ancestors([block(Tensor("x", block.dtype, (-1, block.in_features)))._node])
    except Exception:  # whatever the user's code makes of a Tensor
        return False
    for linear in linears:  # whose hook may change torch's tensors, and pass over a Tensor
        path = f"{network._paths[linear]}."
        if not any(f"{node.path}.".startswith(path) for node in nodes) and not is_plain(linear):
            return False
    divided: set[Node] = set()
    for node in nodes:
        takes_part = not divided.isdisjoint(node.operands)
        if node.op == "product":
            fits, gives_part = takes_part == (node.attrs["axis"] == 1), not takes_part
        else:
            alone = not takes_part or _treats_channels_alone(node, divided, block.gate_layout)
            fits, gives_part = alone and node.op != "parameter", takes_part
        if not fits:
            return False
        if gives_part:
            divided.add(node)
    return nodes[-1] not in divided


def _placeholders(linear: ShardedLinear, network: Network) -> dict[str, Any]:
    """One node with no path for the linear's product, and one for each of its parameters."""

    def product(x: Tensor, *rest: Any) -> Tensor:
        spec = Spec(x.dtype, (*spec_of(x).shape[:-1], linear.out_features))
        return Tensor._of(Node("product", (x._read(),), {"axis": linear._axis}, spec), network)

    return {"_product": product} | {
        name: Tensor._of(Node("parameter", (), {}, spec_of(parameter)), network)
        for name, parameter in linear.named_parameters(recurse=False)
    }


def _treats_channels_alone(node: Node, divided: set[Node], layout: GateLayout | None) -> bool:
    if node.op == "part":  # `Split` provides for the block's own layout
        return node.attrs["layout"] == layout
    return node.op in OPS and all(
        not OPS[node.op].mixed_axes(position, spec_of(x), node.attrs)
        and (x in divided or x.shape[-1:] in ((), (1,)))
        for position, x in enumerate(node.inputs)
        if x
    )


def _no_tensorrt(network: Network) -> NoReturn:
    raise ArgumentError("TensorRT's own layers do not say which axes they mix")
