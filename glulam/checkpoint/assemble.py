"""From an MLP's tensors, wherever they are, to one rank's layer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from glulam.checkpoint.tensors import Stored
from glulam.dtypes import FLOATS, dtype_name
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers.mlp import MLP, GatedMLP
from glulam.layers.sharded import ShardedLinear
from glulam.mapping import Mapping
from glulam.parameter import Scale
from glulam.quantization.schemes import Scheme
from glulam.transforms.rebuild import Unit


@dataclass(frozen=True)
class Blueprint:
    """An MLP without its weights. `schemes` has an entry for each linear, by its name."""

    hidden_size: int
    ffn_hidden_size: int
    hidden_act: str
    bias: bool
    dtype: torch.dtype
    schemes: dict[str, Scheme | None]
    options: dict[str, Any] = field(default_factory=dict)

    def empty(self, mapping: Mapping | None = None) -> MLP:
        """One rank's layer, on the meta device."""
        cls = GatedMLP if "gate" in self.schemes else MLP
        sizes = self.hidden_size, self.ffn_hidden_size
        with torch.device("meta"):
            mlp = cls(*sizes, self.hidden_act, self.bias, self.dtype, **self.options)
        for name, linear in Unit.of(mlp).variants(self.schemes, mapping).items():
            setattr(mlp, name, linear)
        return mlp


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
        claimed[name] = stored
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
        linear.weight._adopt(linear._codes().detach())
