"""From a whole MLP's tensors, wherever they are, to one rank's layer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.layers.mlp import MLP, GatedMLP
from glulam.mapping import Mapping
from glulam.quantization.schemes import Scheme
from glulam.transforms import parts
from glulam.transforms.rebuild import units


@dataclass(frozen=True)
class Blueprint:
    """An MLP without its weights. `schemes` and `biases` go by the names of its linears."""

    hidden_size: int
    ffn_hidden_size: int
    hidden_act: str
    dtype: torch.dtype
    schemes: dict[str, Scheme | None]
    bias: bool
    options: dict[str, Any] = field(default_factory=dict)

    def empty(self, mapping: Mapping | None = None) -> MLP:
        """One rank's layer, on the meta device."""
        if not isinstance(mapping, Mapping | None):
            raise ArgumentError(f"mapping must be a glulam.Mapping, not {mapping!r}")
        cls = GatedMLP if "gate" in self.schemes else MLP
        sizes = self.hidden_size, self.ffn_hidden_size
        with torch.device("meta"):
            mlp = cls(*sizes, self.hidden_act, self.bias, self.dtype, **self.options)
        for name, linear in next(units(mlp)).variants(self.schemes, mapping).items():
            setattr(mlp, name, linear)
        return mlp

    def filled(self, tensors: dict[str, dict[str, Any]], mapping: Mapping | None) -> MLP:
        """One rank's layer, with its part of each linear's whole `tensors`."""
        mlp = self.empty(mapping)
        for name, linear in mlp._linears().items():
            parts.take(linear, tensors[name], mapping.tp_rank if mapping else 0)
        return mlp
