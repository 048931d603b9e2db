"""An MLP inside a transformers model, and making ours from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from glulam.checkpoint.config import Config
from glulam.checkpoint.families import Family, refuse_strangers
from glulam.dtypes import FLOATS, as_float_dtype
from glulam.errors import CheckpointError
from glulam.layers.mlp import MLP, MLPConfig
from glulam.parameter import check_finite
from glulam.transforms.calibrate import evaluating
from glulam.transforms.report import random_tokens, relative_error


@dataclass(frozen=True)
class HostMLP:
    """One MLP of `model`. It holds no layer, so that a swapped one's weights are freed at once."""

    model: torch.nn.Module
    path: str
    family: Family
    config: Config

    @property
    def hidden_act(self) -> str:
        return self.family.hidden_act(self.config)

    @property
    def paths(self) -> dict[str, str]:
        """The paths of transformers' linears, by our names."""
        return {ours: f"{self.path}.{theirs}" for ours, theirs in self.family.linears.items()}

    @property
    def linears(self) -> dict[str, Any]:
        """transformers' linears, by path, with fc first."""
        return {path: self.model.get_submodule(path) for path in self.paths.values()}

    @property
    def _owners(self) -> list[str]:
        """The modules that compute the MLP, one after the other."""
        if not self.family.others:
            return [self.path]
        return [self.paths["fc"].rpartition(".")[0], self.paths["proj"]]

    @property
    def module(self) -> torch.nn.Module:
        """The module that is given the MLP's input."""
        return self.model.get_submodule(self._owners[0])

    @property
    def parts(self) -> dict[str, torch.nn.Module]:
        """The children of `module` that belong to the MLP."""
        return dict(self.module.named_children())

    @property
    def first(self) -> torch.nn.Module:
        """The module to watch for the MLP's input."""
        return next(iter(self.linears.values()))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """What the model computes here, before the swap or after."""
        for path in self._owners:
            x = self.model.get_submodule(path)(x)
        return x

    def layer(self) -> MLP:
        """Our MLP, on the same memory where it can be.

        T5 keeps its last linear in float32 to avoid overflow; the whole MLP then works in float32.
        """
        theirs = dict(zip(self.paths, self.linears.values(), strict=True))
        weights = {n: x.weight.T if self.family.transposed else x.weight for n, x in theirs.items()}
        dtypes = {weight.dtype for weight in weights.values()}
        dtype = as_float_dtype(dtypes.pop() if len(dtypes) == 1 else torch.float32)
        hidden_size, ffn_hidden_size = weights["proj"].shape
        bias, schemes = theirs["proj"].bias is not None, dict.fromkeys(theirs)
        options = self.family.options(self.config)
        described = MLPConfig(
            hidden_size, ffn_hidden_size, self.hidden_act, bias, dtype, schemes, options
        )
        mlp = described.empty()
        for name, linear in mlp.named_linears().items():
            linear.weight.adopt(weights[name].detach().contiguous())
            if linear.bias is not None:
                linear.bias.adopt(theirs[name].bias.detach())
            linear.requires_grad_(theirs[name].weight.requires_grad)
        return mlp

    def check(self) -> None:
        """Refuse an MLP that holds or computes anything else than ours would."""
        block = self.model.get_submodule(self.path)
        plain = {f"{x}.{leaf}" for x in self.family.linears.values() for leaf in ("weight", "bias")}
        others = tuple(f"{child}." for child in self.family.others)
        names = [name for name, _ in (*block.named_parameters(), *block.named_buffers())]
        refuse_strangers(self.path, [n for n in names if not (n in plain or n.startswith(others))])
        for name in self.family.linears.values():
            if f"{name}.weight" not in names:
                raise CheckpointError(f"{self.path} has no {name}.weight")
        for path, linear in self.linears.items():
            if linear.weight.dtype not in FLOATS:
                raise CheckpointError(f"{path} is quantized already; read it with load_mlp")
            check_finite(path, linear.weight)
        with evaluating(block):
            mlp, fc = self.layer(), self.linears[self.paths["fc"]]
            x = random_tokens(fc.weight, mlp.hidden_size).to(fc.weight.dtype)
            # Scale fc's results to about 1, since near 0 all activations look alike.
            x = x / fc(x).float().std().clamp(min=1e-3)
            error = relative_error(mlp(x.to(mlp.dtype)), self(x))
        if not error <= max(5e-3, 4 * torch.finfo(x.dtype).eps):
            raise CheckpointError(
                f"{self.path} differs by {error:.1%} from the {self.hidden_act} MLP that its "
                "config describes; undo what has changed it (a patch, a hook or an adapter)"
            )
