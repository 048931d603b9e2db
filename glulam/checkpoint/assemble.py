"""Matching a checkpoint's tensors with a linear's parameters."""

from __future__ import annotations

from dataclasses import replace

from glulam.checkpoint.tensors import Stored
from glulam.dtypes import FLOATS, dtype_name
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers.sharded import ShardedLinear
from glulam.parameter import Scale


def claim(
    linear: ShardedLinear, names: dict[str, str], unclaimed: dict[str, Stored]
) -> dict[str, Stored]:
    """Take a tensor for each of `linear`'s parameters out of `unclaimed`, if it fits.

    `names` are the tensors' names, by parameter.
    """
    claimed = {}
    for name, parameter in linear.named_parameters(recurse=False):
        if names[name] not in unclaimed:
            raise CheckpointError(f"the tensor {names[name]} is missing")
        stored, shape = unclaimed.pop(names[name]), tuple(parameter.shape)
        if isinstance(parameter, Scale) and _squeezed(stored.shape) == _squeezed(shape):
            stored = replace(stored, shape=shape)
        if stored.shape != shape:
            order = -1 if stored.transposed else 1
            raise CheckpointError(
                f"{stored.name} has the shape {list(stored.shape[::order])}, but the config's "
                f"sizes and quantization ask for {list(shape[::order])}"
            )
        allowed = [*FLOATS] if parameter.dtype in FLOATS else [parameter.dtype]
        if name == "weight" and linear.scheme:
            allowed.insert(0, linear.scheme.weight.dtype)
        if stored.dtype not in allowed:
            raise CheckpointError(
                f"{stored.name} is {dtype_name(stored.dtype)}, but the config's quantization "
                f"({linear.scheme.name if linear.scheme else 'none'}) asks for "
                f"{'floats' if allowed[0] in FLOATS else dtype_name(allowed[0])}"
            )
        is_cast = allowed[0] in FLOATS and not isinstance(parameter, Scale)
        claimed[name] = replace(stored, cast_to=parameter.dtype) if is_cast else stored
    return claimed


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def finish(linear: ShardedLinear, names: dict[str, str]) -> None:
    """Check a loaded linear's scales. A float weight that came with scales becomes their codes."""
    for name, parameter in linear.named_parameters(recurse=False):
        if isinstance(parameter, Scale):
            try:
                parameter.checked()
            except ArgumentError as error:
                raise CheckpointError(f"{names[name]} must be finite and positive") from error
    if linear.scheme:
        try:
            linear.weight.adopt(linear.stored_tensors()["weight"])
        except ArgumentError as error:
            raise CheckpointError(f"in {names['weight']}, {error}") from error
