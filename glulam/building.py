"""`build`: a module as an engine, in one call."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import torch

from glulam.builder import Builder
from glulam.distributed.mpi import mpi_rank, mpi_world_size
from glulam.errors import ArgumentError
from glulam.functional.tensor import Tensor
from glulam.graph.network import Network, net_guard
from glulam.graph.rules import DYNAMIC, Spec, spec_of
from glulam.layers.mlp import MLP
from glulam.layers.sharded import ShardedLinear
from glulam.mapping import Mapping
from glulam.runtime.engine import Engine


def build(
    module: torch.nn.Module,
    max_tokens: int = 8192,
    backend: str = "auto",
    *,
    example: torch.Tensor | None = None,
    opt_tokens: int | None = None,
) -> Engine:
    """A snapshot of `module`, which takes one tensor and returns one, as an engine.

    `backend` is "tensorrt", "triton", "torch" or "auto". TensorRT tunes for `opt_tokens`. A module
    other than an MLP or a linear needs an `example` input. If it treats each token alone, the
    engine takes any leading shape; if not, the example's shape with any first axis that fits.
    """
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise ArgumentError(f"max_tokens must be an integer of at least 1, not {max_tokens!r}")
    opt_tokens = min(max_tokens, 128) if opt_tokens is None else opt_tokens
    if not isinstance(opt_tokens, int) or not 1 <= opt_tokens <= max_tokens:
        raise ArgumentError(
            f"build needs 1 <= opt_tokens <= max_tokens, not {opt_tokens!r} and {max_tokens!r}"
        )
    builder = Builder()
    dtype, shape = _input_of(module) if example is None else spec_of(example)
    inner = shape[1:] or shape

    def record(inner: Sequence[int]) -> Network:
        per_row = math.prod(inner[:-1]) or 1
        rows = (1, *(max(1, tokens // per_row) for tokens in (opt_tokens, max_tokens)))
        dim_range = {"tokens": [rows]} | {f"axis{i}": [n] for i, n in enumerate(inner, 1)}
        with net_guard(builder.create_network()) as network, network._inside(module):
            y = module(Tensor("x", dtype, (DYNAMIC, *inner), dim_range))
            if not isinstance(y, Tensor):
                raise ArgumentError(
                    f"build needs a module that returns one tensor, not {type(y).__name__}; "
                    "define others with Builder"
                )
            y.mark_output("y")
        return network

    network = record(inner)
    if len(inner) > 1 and network._graph().is_tokenwise():
        flat = record([*[1] * (len(inner) - 1), inner[-1]])
        if _operations(flat) != _operations(network):
            raise ArgumentError(
                f"{type(module).__name__} computes something else for another input shape; "
                "define its network with Builder"
            )
        network = flat
    mapping = _mapping_of(module, network._graph().groups)
    return Engine(
        builder._program(network, builder.create_builder_config(backend=backend)), mapping
    )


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


def _input_of(module: torch.nn.Module) -> Spec:
    first = module
    while isinstance(first, torch.nn.Sequential) and len(first):
        first = first[0]
    first = first.fc if isinstance(first, MLP) else first
    if not isinstance(first, ShardedLinear):
        raise ArgumentError(f"cannot tell what {type(module).__name__} takes; pass example=x")
    return Spec(first.dtype, (DYNAMIC, first.in_features))


def _mapping_of(module: torch.nn.Module, groups: Sequence[Sequence[int]]) -> Mapping:
    """The rank that `shard` or `load_mlp` made the module for, or else this process's."""
    linears = [m for m in module.modules() if isinstance(m, ShardedLinear)]
    mappings = {linear.mapping for linear in linears if linear.mapping}
    if len(mappings) > 1:
        raise ArgumentError(f"one engine cannot hold the parts of several ranks: {mappings}")
    groups = groups or [x.tp_group for x in linears if x.tp_group and x.tp_size > 1]
    if mappings or not groups:
        return mappings.pop() if mappings else Mapping()
    world = max(mpi_world_size(), max(groups[0]) + 1)
    rank = mpi_rank() if mpi_rank() in groups[0] else groups[0][0]
    return Mapping(world + -world % len(groups[0]), rank, tp_size=len(groups[0]))
