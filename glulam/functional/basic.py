"""Matrix products, joining and dividing, and collectives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from glulam.errors import ArgumentError
from glulam.functional.tensor import Value, apply, axis_of, split, transpose


def matmul(input: Value, mat2: Value, transa: bool = False, transb: bool = False) -> Any:
    """[..., m, k] x [..., k, n] -> [..., m, n], after the transposes that are asked for."""
    a = transpose(input, -1, -2) if transa else input
    b = transpose(mat2, -1, -2) if transb else mat2
    return apply("matmul", a, b)


def chunk(tensor: Value, chunks: int, dim: int = 0) -> list[Any]:
    """`chunks` equal pieces of a fixed axis."""
    length = tensor.shape[axis_of(tensor, dim)]
    if chunks < 1 or length < 0 or length % chunks:
        raise ArgumentError(f"axis {dim} of {list(tensor.shape)} is not {chunks} equal chunks")
    return split(tensor, [length // chunks] * chunks, dim)


def concat(inputs: Sequence[Value], dim: int = 0) -> Any:
    """The inputs joined along one axis."""
    if not inputs:
        raise ArgumentError("concat needs at least one tensor")
    return apply("concat", *inputs, axis=axis_of(inputs[0], dim))


def allreduce(
    tensor: Value, group: Sequence[int], workspace: Any = None, instance_id: int = 0
) -> Any:
    """The sum of `tensor` over the ranks of `group`. NCCL needs no workspace or instance id."""
    group = as_group(group)
    return tensor if len(group) == 1 else apply("allreduce", tensor, group=group)


def allgather(tensor: Value, group: Sequence[int], gather_dim: int = 0) -> Any:
    """Every rank's `tensor`, joined along `gather_dim` in the order of `group`."""
    group, axis = as_group(group), axis_of(tensor, gather_dim)
    return tensor if len(group) == 1 else apply("allgather", tensor, group=group, axis=axis)


def as_group(ranks: Sequence[int]) -> tuple[int, ...]:
    """A checked group of ranks."""
    group = tuple(int(rank) for rank in ranks)
    if not group or min(group) < 0 or len(set(group)) < len(group):
        raise ArgumentError(f"a group is a list of distinct ranks, not {ranks!r}")
    return group
