"""Matching a checkpoint's tensors with a layer's parameters, and filling those."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from glulam.checkpoint.tensors import Stored
from glulam.dtypes import FLOATS, dtype_name
from glulam.errors import ArgumentError, CheckpointError
from glulam.parameter import Parameter, Scale
from glulam.quantization.schemes import Scheme


def is_divisible(layer: torch.nn.Module) -> bool:
    """Whether it can take a rank's part out of whole tensors, and join the ranks' parts."""
    return hasattr(layer, "load_whole")


def is_linear(layer: torch.nn.Module) -> bool:
    return hasattr(layer, "stored_tensors")


def scheme_of(layer: Any) -> Scheme | None:
    return layer.scheme if is_linear(layer) else None


def own_tensors(layer: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers that a checkpoint holds of a layer, without its children's."""
    found = *layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)
    return {name: x for name, x in found if name not in layer._non_persistent_buffers_set}


def holders(model: torch.nn.Module) -> dict[str, Any]:
    """The layers that hold tensors, by path, except any that only shares an earlier one's."""
    found, seen = {}, set[torch.Tensor]()
    for path, layer in model.named_modules():
        if set(own_tensors(layer).values()) - seen:
            found[path] = layer
        seen.update(own_tensors(layer).values())
    return found


def claim(layer: Any, names: dict[str, str], unclaimed: dict[str, Stored]) -> dict[str, Stored]:
    """Take a tensor for each of `layer`'s own out of `unclaimed`, if it fits.

    `names` are the tensors' names, by parameter.
    """
    claimed, scheme = {}, scheme_of(layer)
    for name, parameter in own_tensors(layer).items():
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
        if name == "weight" and scheme and not scheme.is_packed:
            allowed.insert(0, scheme.weight.dtype)
        if stored.dtype not in allowed:
            raise CheckpointError(
                f"{stored.name} is {dtype_name(stored.dtype)}, but the config's quantization "
                f"({scheme.name if scheme else 'none'}) asks for "
                f"{'floats' if allowed[0] in FLOATS else dtype_name(allowed[0])}"
            )
        is_cast = allowed[0] in FLOATS and not isinstance(parameter, Scale)
        claimed[name] = replace(stored, cast_to=parameter.dtype) if is_cast else stored
    spare = unclaimed.get(names.get("bias", "")) if scheme and scheme.is_packed else None
    if spare and spare.dtype in FLOATS and not spare[:].any():  # GPTQ gave every linear a bias
        del unclaimed[names["bias"]]
    return claimed


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")


def refuse_unclaimed(names: Collection[str], holder: str = "it") -> None:
    """Refuse a checkpoint that holds more than our model would compute with."""
    if names:
        raise CheckpointError(
            f"{holder} holds tensors that its config does not explain, or that glulam does not "
            f"implement: {listed(names)}"
        )


def fill_from_whole(layer: Any, tensors: dict[str, Any], names: dict[str, str], rank: int) -> None:
    """Give `layer` the part of the whole layer's tensors that it holds on `rank`."""
    if not is_divisible(layer):
        fill(layer, tensors, names)
        return
    layer.load_whole(tensors, rank if layer.tp_size > 1 else 0)
    _finish(layer, names)


def fill(layer: Any, tensors: dict[str, Stored], names: dict[str, str]) -> None:
    """Give `layer` these tensors as they are."""
    for name, stored in tensors.items():
        target = getattr(layer, name)
        if isinstance(target, Parameter):
            target.adopt(stored[:])
            continue
        data = stored[:].to(target.dtype, copy=True)
        if isinstance(target, torch.nn.Parameter):
            data = torch.nn.Parameter(data, target.requires_grad)
        torch.utils.swap_tensors(target, data)
    _finish(layer, names)


def _finish(layer: Any, names: dict[str, str]) -> None:
    """Check a loaded layer's scales. A float weight that came with scales becomes their codes."""
    for name, parameter in layer.named_parameters(recurse=False):
        if isinstance(parameter, Scale):
            try:
                parameter.checked()
            except ArgumentError as error:
                raise CheckpointError(f"{names[name]} must be {parameter.requirement}") from error
    if scheme_of(layer):
        try:
            layer.weight.adopt(layer.stored_tensors()["weight"])
        except ArgumentError as error:
            raise CheckpointError(f"in {names['weight']}, {error}") from error
