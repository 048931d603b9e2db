"""An MLP that transformers writes out inside a longer `forward`, before `accelerate` and after."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from glulam.checkpoint.in_memory import is_stock
from glulam.errors import CheckpointError
from glulam.hf.accelerated import AcceleratedMLP
from glulam.hf.blocks import HostMLP
from glulam.layers.mlp import MLP


@dataclass(frozen=True)
class HostInline(HostMLP):
    """The module at `path` calls fc, the activation and proj in turn, and does more besides."""

    @property
    def _owners(self) -> list[str]:
        return [self.paths["fc"], f"{self.path}.{self.family.inline}", self.paths["proj"]]

    @property
    def module(self) -> torch.nn.Module:
        return self.model.get_submodule(self.path)

    @property
    def parts(self) -> dict[str, torch.nn.Module]:
        return {path.rpartition(".")[2]: self.model.get_submodule(path) for path in self._owners}

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(module := self.module, AcceleratedInline):
            return AcceleratedMLP.forward(module, x)
        return super().__call__(x)

    def check(self) -> None:
        """Comparing the parts' results does not show what a `forward` does between them."""
        is_known = self.family.is_registered or is_stock(type(self.module))
        if "forward" in vars(self.module) or not is_known:
            raise CheckpointError(f"{self.path} has a forward that is not transformers'; remove it")
        super().check()


class AcceleratedInline(AcceleratedMLP):
    """transformers' `forward` runs on a view of it, in which fc is the whole MLP.

    The other parts do nothing in that view. Whoever else calls a part still gets that part.
    """

    def _take_parts(self, host: HostMLP, mlp: MLP) -> None:
        self._steps = list(host.parts)
        super()._take_parts(host, mlp)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fc, activation, proj = self._steps
        stand_ins = {fc: super().forward, activation: _same, proj: _same, self._dropout: 0.0}
        view = object.__new__(type(self))
        view.__dict__.update(self.__dict__ | stand_ins)
        return super(AcceleratedMLP, view).forward(*args, **kwargs)

    def _call_parts(self, x: torch.Tensor) -> torch.Tensor:
        fc, activation, proj = (getattr(self, name) for name in self._steps)
        rate = getattr(self, self._dropout, 0.0)
        return proj(torch.nn.functional.dropout(activation(fc(x)), rate, self.training))


def _same(x: torch.Tensor) -> torch.Tensor:
    return x
