"""`build`: a module as an engine, in one call."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from glulam.builder import decoders
from glulam.builder.decoders import BuildConfig
from glulam.builder.examples import Example
from glulam.builder.networks import Builder
from glulam.builder.verify import verify
from glulam.distributed.mpi import mpi_rank, mpi_world_size
from glulam.dtypes import as_tensor
from glulam.errors import ArgumentError, GlulamError, whole_number
from glulam.functional.from_torch import SizesInTorch
from glulam.functional.tensor import Tensor, constant
from glulam.graph.network import Network, net_guard
from glulam.graph.passes.tokens import is_tokenwise
from glulam.graph.ports import Port, ShapeRange
from glulam.graph.shapes import DYNAMIC
from glulam.mapping import Mapping
from glulam.module import name_layer_in
from glulam.runtime.decoder import DecoderEngine
from glulam.runtime.engine import Engine
from glulam.runtime.signature import Signature, Tree, describe


def build(
    module: torch.nn.Module,
    max_tokens: int | BuildConfig = 8192,
    backend: str = "auto",
    *,
    example: Any = None,
    opt_tokens: int | None = None,
    dynamic_shapes: Any = None,
    max_batch_size: int | None = None,
    max_seq_len: int | None = None,
    build_config: BuildConfig | None = None,
) -> Engine:
    """A snapshot of `module` as an engine, which is called as the module is.

    `backend` is "tensorrt", "triton", "torch", "auto" or "fastest". A module other than an MLP, a
    linear or a decoder needs an `example`: a tensor, a tuple of arguments or a dict of keywords.
    `dynamic_shapes` says which of its axes vary, as in `torch.export`. The recording is checked
    against the module on the example, unless that is on the meta device.

    For one tensor and no `dynamic_shapes`, the first axis varies, up to `max_tokens` tokens, and
    TensorRT tunes for `opt_tokens`. If the module treats each token alone, the engine takes any
    leading shape and any number of tokens.

    A decoder gets a cache for `max_batch_size` sequences of `max_seq_len` tokens, and runs prompts
    in pieces of at most `max_tokens`. A `BuildConfig`, which may come second, can say the same.
    """
    if isinstance(max_tokens, BuildConfig):
        build_config, max_tokens = max_tokens, 8192
    max_tokens = whole_number("max_tokens", max_tokens)
    if decoders.is_decoder(module) and example is None and dynamic_shapes is None:
        options = decoders.limits_of(build_config, max_batch_size, max_seq_len)
        return _build_decoder(module, options, max_tokens, backend)
    if (build_config, max_batch_size, max_seq_len) != (None, None, None):
        raise ArgumentError(
            "max_batch_size, max_seq_len and a BuildConfig are for a DecoderModelForCausalLM, with "
            "no example; give the range of any other module in dynamic_shapes"
        )
    opt_tokens = min(max_tokens, 128) if opt_tokens is None else opt_tokens
    if (opt_tokens := whole_number("opt_tokens", opt_tokens)) > max_tokens:
        raise ArgumentError(
            f"build needs opt_tokens <= max_tokens, not {opt_tokens} and {max_tokens}"
        )
    builder = Builder()
    example = _input_of(module) if example is None else example
    example = as_tensor(example) if isinstance(example, np.ndarray) else example
    if isinstance(example, torch.Tensor) and dynamic_shapes is None:
        network, signature = _record_tokens(builder, module, example, opt_tokens, max_tokens)
    else:
        call = Example.of(module, example)
        bare = isinstance(example, torch.Tensor) and isinstance(dynamic_shapes, dict)
        bare = bare and all(isinstance(axis, int) for axis in dynamic_shapes)
        ports = call.ports([dynamic_shapes] if bare else dynamic_shapes, max_tokens)
        network, result = _record(builder, module, ports, call.call, call.tensors)
        signature = Signature(call.arguments, call.positional, result)
    mapping = _mapping_of(module, network._graph().groups)
    program = builder._program(network, builder.create_builder_config(backend=backend))
    return Engine(program, mapping, signature=signature)


def _build_decoder(
    model: torch.nn.Module, options: BuildConfig, max_tokens: int, backend: str
) -> DecoderEngine:
    builder, capacity = Builder(), decoders.capacity_of(model, options)
    config = builder.create_builder_config(backend=backend)
    piece = min(max_tokens, whole_number("max_num_tokens", options.max_num_tokens))
    ports = decoders.ports_for(capacity, piece)
    network, _ = _record(builder, model, ports, partial(decoders.call, capacity), None)
    decoders.check_graph(network._graph())
    network._drop_unused_inputs()
    mapping, language = _mapping_of(model, network._graph().groups), decoders.language_of(model)
    return DecoderEngine(builder._program(network, config), mapping, language)


def _record(
    builder: Builder,
    module: torch.nn.Module,
    ports: Sequence[Port],
    call: Callable[..., Any],
    example: dict[str, torch.Tensor] | None,
) -> tuple[Network, Tree]:
    """The network of `call(module, tensors)`, and the tree of its result, whose root is "y"."""

    def mark(path: str, value: Any) -> bool:
        if isinstance(value, Tensor | torch.Tensor):
            (value if isinstance(value, Tensor) else constant(value)).mark_output(path)
        return isinstance(value, Tensor | torch.Tensor)

    root = "y'" if any(port.name.partition(".")[0] == "y" for port in ports) else "y"
    with net_guard(builder.create_network()) as network, network._inside(module):
        network._follows_torch, network._device = True, _device_of(module, example or {})
        tensors = {port.name: Tensor._of(network._add_input(port), network) for port in ports}
        try:
            with SizesInTorch():
                returned = call(module, tensors)
        except GlulamError as error:
            name_layer_in(error, module)
            raise
        result = describe(returned, root, mark)
    if example:
        verify(module, network, example, call, root)
    return network, result


def _device_of(module: torch.nn.Module, example: dict[str, torch.Tensor]) -> torch.device:
    tensors = (*module.parameters(), *module.buffers(), *example.values())
    return next((x.device for x in tensors if not x.is_meta), torch.device("cpu"))


def _record_tokens(
    builder: Builder, module: torch.nn.Module, x: torch.Tensor, opt_tokens: int, max_tokens: int
) -> tuple[Network, Signature]:
    """The network for one tensor "x", whose first axis varies."""

    def port(inner: Sequence[int], per_row: int) -> Port:
        rows = (1, *(max(1, tokens // per_row) for tokens in (opt_tokens, max_tokens)))
        bounds = ShapeRange(*((count, *inner) for count in rows))
        return Port("x", x.dtype, (DYNAMIC, *inner), (bounds,), ("tokens",))

    def call(module: torch.nn.Module, tensors: dict[str, Any]) -> Any:
        return module(tensors["x"])

    x = x if x.dim() > 1 else x[None]
    inner, per_row = x.shape[1:], math.prod(x.shape[1:-1]) or 1
    network, result = _record(builder, module, [port(inner, per_row)], call, {"x": x})
    tokenwise = result == "y" and not network._has_raw_parts() and is_tokenwise(network._graph())
    if tokenwise and len(inner) > 1:  # one token to a row, so that any number of them can run
        inner = torch.Size([*[1] * (len(inner) - 1), inner[-1]])
        flat, _ = _record(builder, module, [port(inner, per_row)], call, None)
        flat._ports = [port(inner, 1)]
        if _operations(flat) != _operations(network):
            raise ArgumentError(
                f"{type(module).__name__} computes something else for another input shape; "
                "give build its dynamic_shapes"
            )
        network = flat
    return network, Signature({"x": "x"}, 1, result, tokenwise)


def _operations(network: Network) -> list[object]:
    """What a network computes, apart from its input's shape and its parameters."""
    operations: list[object] = []
    for node in network._graph().nodes:
        value = node.attrs.get("value")
        if node.inputs:
            operations.append((node.op, node.attrs))
        elif value is not None and not isinstance(value, torch.nn.Parameter):
            operations.append(zlib.crc32(value.cpu().double().numpy().tobytes()))
    return operations


def _input_of(module: torch.nn.Module) -> torch.Tensor:
    """An input for a module that starts with a layer which knows its own.

    It has data, and so leads to a check, only if the module has code of the user's.
    """
    first: Any = module
    while isinstance(first, torch.nn.Sequential) and len(first):
        first = first[0]
    if not (hasattr(first, "in_features") and hasattr(first, "dtype")):
        raise ArgumentError(f"cannot tell what {type(module).__name__} takes; pass example=x")
    stock = all(x.forward.__module__.startswith(("glulam.", "torch.")) for x in module.modules())
    x = torch.arange(3.0 * first.in_features).square().sin().view(3, -1)
    return x.to("meta" if stock else _device_of(module, {}), first.dtype)


def _mapping_of(module: torch.nn.Module, groups: Sequence[Sequence[int]]) -> Mapping:
    """The rank that `shard` or `load_mlp` made the module for, or else this process's."""
    layers: list[Any] = [
        layer
        for layer in module.modules()
        if hasattr(layer, "quantize_") or hasattr(layer, "shard_")
    ]
    mappings = {layer.mapping for layer in layers if getattr(layer, "mapping", None)}
    if len(mappings) > 1:
        raise ArgumentError(f"one engine cannot hold the parts of several ranks: {mappings}")
    divided = [layer for layer in layers if getattr(layer, "tp_size", 1) > 1]
    groups = groups or [x.tp_group for x in divided if getattr(x, "tp_group", None)]
    if mappings or not groups:
        return mappings.pop() if mappings else Mapping()
    world = max(mpi_world_size(), max(groups[0]) + 1)
    rank = mpi_rank() if mpi_rank() in groups[0] else groups[0][0]
    return Mapping(world + -world % len(groups[0]), rank, tp_size=len(groups[0]))
