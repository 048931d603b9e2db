"""A block of experts inside a transformers model, before `accelerate` and after it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from glulam.checkpoint.huggingface_experts import ExpertTensors, read_experts, shared_mlp_of
from glulam.checkpoint.in_memory import linears_of
from glulam.dtypes import FLOATS
from glulam.errors import ArgumentError, CheckpointError
from glulam.hf.accelerated import AcceleratedMLP
from glulam.hf.blocks import HostMLP
from glulam.hf.weights import Retired
from glulam.layers.moe import MOE
from glulam.parameter import check_finite
from glulam.transforms.calibrate import Observer, evaluating
from glulam.transforms.report import random_tokens, relative_error


@dataclass(frozen=True)
class HostExperts(HostMLP):
    """The block at `path`, with Granite's shared expert, which lies beside it."""

    @property
    def _owners(self) -> list[str]:
        layer, _, name = shared_mlp_of(self.path).rpartition(".")
        has_it = getattr(self.model.get_submodule(layer), name, None) is not None
        return [self.path, *[shared_mlp_of(self.path)] * has_it]

    @property
    def modules(self) -> dict[str, torch.nn.Module]:
        """All of transformers' that compute the block, by path."""
        owners = map(self.model.get_submodule, self._owners)
        each = zip(self._owners, owners, strict=True)
        return {path: x for start, owner in each for path, x in owner.named_modules(prefix=start)}

    @property
    def _tensors(self) -> dict[str, torch.Tensor]:
        owners = {path: self.model.get_submodule(path) for path in self._owners}
        states = (owner.state_dict(prefix=f"{path}.") for path, owner in owners.items())
        return {name: x for state in states for name, x in state.items()}

    @property
    def paths(self) -> dict[str, str]:
        linears = linears_of(self._tensors)
        found = ExpertTensors(self.path, dict(linears.tensors), linears.quantization, self.family)
        names = "fc", "proj", "shared_expert.fc", "shared_expert.proj"
        paths = {name: found.paths(name)[0] for name in names}
        return {name: path for name, path in paths.items() if path in found}

    @property
    def linears(self) -> dict[str, Any]:
        """The experts are no modules, so only the block as a whole can be watched."""
        return {self.path: self.module}

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(1, -1, x.shape[-1])
        results = (self.model.get_submodule(path)(rows) for path in self._owners)
        first, *others = ((y[0] if isinstance(y, tuple) else y).view(x.shape) for y in results)
        return sum(others, first)

    def layer(self) -> MOE:  # type: ignore[override]
        """Our block, with a copy of the weights."""
        linears = linears_of(self._tensors)
        moe = read_experts(linears, self.family, self.config, self.path, None, None)
        return moe.requires_grad_(any(x.requires_grad for x in self.module.parameters()))

    def check(self) -> None:
        for name, tensor in self._tensors.items():
            if tensor.dtype not in FLOATS:
                raise CheckpointError(f"{name} is quantized already; read it with load_mlp")
            check_finite(name, tensor)
        for path, module in self.modules.items():
            hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
            if path != self.path and not all(map(_is_transformers, hooks)):
                raise CheckpointError(f"{path} has a hook, which would no longer run; remove it")
        with evaluating(self.model.get_submodule(self.path.rpartition(".")[0])):
            moe = self.layer()
            weight = moe.fc.weight[0]
            x = random_tokens(weight, moe.hidden_size)
            # Scale fc's results to about 1, since near 0 all activations look alike.
            x = (x / (x @ weight.float().T).std().clamp(min=1e-3)).to(moe.dtype)
            errors = sorted(map(relative_error, moe(x), self(x)))
        error = errors[len(errors) // 4]  # at a near tie, a 16-bit router may choose otherwise
        if not error <= max(5e-3, 4 * torch.finfo(x.dtype).eps):
            raise CheckpointError(
                f"{self.path} differs by {error:.1%} from the block of experts that its config "
                "describes; undo what has changed it (a patch, a hook or an adapter)"
            )


def _is_transformers(hook: Any) -> bool:
    """transformers leaves hooks on the routers once it has been asked for any layer's output."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


class Inputs(Observer):
    """Keeps all that a block is given, on the CPU, to calibrate our layer with afterwards."""

    def __init__(self, block: torch.nn.Module) -> None:
        super().__init__(block, keep_sample=True)
        self.batches: list[torch.Tensor] = []

    def add(self, x: Any, visible: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> None:
        self.batches.append(self._sampled(visible(x)).to("cpu", copy=True))


class AcceleratedExperts(AcceleratedMLP):
    """transformers' router and experts are gone from it, so it is always computed as a whole."""

    def _take_parts(self, host: Any, mlp: Any) -> None:
        for path, module in host.modules.items():
            for parameter in module.parameters(recurse=False):
                parameter.__class__ = Retired
            if path == shared_mlp_of(host.path):
                layer, _, name = path.rpartition(".")
                setattr(host.model.get_submodule(layer), name, None)
        self._modules.clear()
        self._buffers.clear()
        self._parts, self._aliases, self._outside = [], [], []
        self.mlp, self._returns_pair = mlp, host.family.experts.returns_pair
        for model in host.model.modules():
            is_guarded = _refuse_router_logits in model._forward_pre_hooks.values()
            if hasattr(model, "save_pretrained") and not is_guarded:
                model.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)

    def _needs_parts(self) -> str:
        return ""

    def forward(self, hidden_states: torch.Tensor) -> Any:
        y = super().forward(hidden_states)
        return (y, None) if self._returns_pair else y


def _refuse_router_logits(model: Any, args: Any, keywords: dict[str, Any]) -> None:
    asked = keywords.get("output_router_logits")
    if getattr(model.config, "output_router_logits", False) if asked is None else asked:
        raise ArgumentError(
            "an accelerated model does not give its routers' logits; set output_router_logits to "
            "False, in the call or in the model's config"
        )
