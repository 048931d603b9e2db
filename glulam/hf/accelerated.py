"""An MLP of transformers after `accelerate`: the same module, computed by our layer or engine."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, MutableMapping
from contextlib import nullcontext
from typing import Any, Self

import torch

from glulam.backward_guard import without_gradient
from glulam.builder import build
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError, installed
from glulam.hf.blocks import HostMLP
from glulam.hf.grafts import Graft
from glulam.hf.linears import Alias
from glulam.layers.mlp import MLP
from glulam.layers.probes import all_are_hooked, only_observes
from glulam.runtime.engine import Engine

_BY_HANDLE: MutableMapping[int, AcceleratedMLP] = weakref.WeakValueDictionary()


# An engine keeps buffers and CUDA graphs of its own, which must stay out of the compiler's pool.
@torch.library.custom_op("glulam::mlp", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _run_engine(x: torch.Tensor, handle: torch.Tensor) -> torch.Tensor:
    """The handle is a tensor so that all the layers of a model can share compiled code."""
    return _BY_HANDLE[int(handle)]._built()(x).contiguous()


_run_engine.register_fake(lambda x, handle: x.new_empty(x.shape))


def _build(mlp: MLP, backend: str | None) -> Engine:
    device = mlp.fc.weight.device
    place = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with place, torch.inference_mode(False), torch.no_grad():
        engine = build(mlp, backend=backend or ("triton" if installed("triton") else "auto"))
        if engine.device not in (None, device):
            raise ArgumentError(
                f"the model is on {device}, but its {engine.backend} engine runs on "
                f"{engine.device}; move the model there first"
            )
    return engine


def _is_hooked(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


class AcceleratedMLP(Graft):
    """It holds either our layer `mlp`, or its `engine`.

    While a hook, an adapter or dropout needs the MLP's parts, transformers' own `forward` calls
    them. Otherwise the engine is built once the layer is on a GPU, and the layer is then dropped.
    What would need the parts or the weights after that (moving, casting, `state_dict`) raises.
    """

    mlp: MLP | None
    engine: Engine | None
    _path: str
    _backend: str | None
    _dropout = ""

    @classmethod
    def swap(cls, host: HostMLP, mlp: MLP, backend: str | None) -> None:
        """Put `mlp` to work in `host`, which is left as it was if the engine cannot be built."""
        engine = _build(mlp, backend) if backend or mlp.fc.weight.is_cuda else None
        self = cls.onto(host.module)
        self._path, self._backend, self.engine = host.path, backend, None
        self._take_parts(host, mlp.train(self.training))
        self._register()
        if engine and not self._needs_parts():
            self._become(engine, mlp)

    def _take_parts(self, host: HostMLP, mlp: MLP) -> None:
        """Remember where each part is. BERT's last linear is `_outside` this module."""
        self._parts = [(self._modules, name, part) for name, part in host.parts.items()]
        self._aliases, self._outside = [], []
        self.mlp, self._dropout = mlp, host.family.dropout
        for _, name, _ in self._parts:  # after `mlp`, so that the parameters go by our names
            self._modules[name] = self._modules.pop(name)
        for name, ours in mlp.named_linears().items():
            parent, _, leaf = host.paths[name].rpartition(".")
            siblings = host.model.get_submodule(parent)._modules
            self._aliases.append(alias := Alias.onto(host.linears[host.paths[name]]))
            alias.follow(ours, leaf, host.family.transposed)
            if siblings is not self._modules:
                self._parts.append((siblings, leaf, alias))
                self._outside.append(alias)
                alias.done = True

    def _register(self) -> None:
        _BY_HANDLE[id(self)] = self
        with torch.inference_mode(False):
            self._handle = torch.tensor(id(self), device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _wants_engine(self, mlp: MLP) -> bool:
        wanted = bool(self._backend) or mlp.fc.weight.is_cuda
        return wanted and not any(_is_hooked(module) for module in mlp.modules())

    def _wrapped(self) -> str:
        """The name of a part that something else has taken the place of."""
        for siblings, name, part in self._parts:
            if siblings.get(name) is not part:
                return name
        return ""

    def _needs_parts(self) -> str:
        """What our layer or engine would skip, if anything."""
        if name := self._wrapped():
            return f"the adapter or wrapper of {name}"
        if self.engine is None and all_are_hooked():
            return "a global hook"
        if self._outside and self.engine is None and _is_hooked(self):
            return "a hook on BERT's activations"
        if self.training and self._dropout and getattr(self, self._dropout):
            return "dropout in training mode"
        for siblings, name, part in self._parts:
            if isinstance(part, torch.nn.Dropout) and part.training and part.p:
                return "dropout in training mode"
            # BERT still calls its last linear, and a tool that hooks all modules sees `result`.
            if _is_hooked(part) and (
                self.engine is None or (siblings is self._modules and not _is_hooked(self.result))
            ):
                return f"a hook on {name}"
        return ""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        needed, mlp = self._needs_parts(), self.mlp
        for alias in self._outside:
            if alias.done == bool(needed):
                alias.done = not needed
        if needed:
            return self._by_parts(hidden_states, needed)
        if mlp is not None and not self._wants_engine(mlp):
            return mlp(hidden_states.to(mlp.dtype))
        x = hidden_states.to(self._dtype if mlp is None else mlp.dtype)
        if torch.compiler.is_compiling():
            y = without_gradient(_run_engine(x.detach(), self._handle), x, "an engine")
        else:
            y = self._built()(x)
        watched = mlp is None and (_is_hooked(self.result) or all_are_hooked())
        return self.result(y) if watched else y

    def _by_parts(self, x: torch.Tensor, needed: str) -> torch.Tensor:
        if self.mlp is None:
            raise self._refusal(f"run {needed}")
        if self.mlp.tp_size > 1 and self._wrapped():
            raise ArgumentError(f"{self._path} is divided among ranks, and cannot run {needed}")
        if not _is_hooked(self.mlp):
            return self._call_parts(x)
        hooked = copy.copy(self.mlp)  # which runs the hooks on our layer around the parts
        vars(hooked)["forward"] = self._call_parts
        return hooked(x)

    def _call_parts(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x)

    def _built(self) -> Any:
        if self.mlp is not None:
            self._become(_build(self.mlp, self._backend), self.mlp)
        return self.engine

    def _become(self, engine: Engine, mlp: MLP) -> None:
        self.engine, self._dtype, self._device = engine, engine.dtype, mlp.fc.weight.device
        self.result = torch.nn.Identity().train(self.training)
        del self.mlp
        self.mlp = None
        for alias in self._aliases:
            alias.release()

    def check_savable(self) -> None:
        """Refuse what `save_checkpoint` would lose, since it writes only `mlp`."""
        if self.mlp is None:
            raise self._refusal("give its weights to a checkpoint")
        if name := self._wrapped():
            raise ArgumentError(f"a checkpoint cannot hold the adapter of {name}; merge it first")
        proj = self.mlp.named_linears()["proj"]
        hidden, inner = proj.out_features, proj.in_features
        widths: dict[torch.nn.Module, tuple[int, int]] = {
            alias: (alias.ours.in_features, alias.ours.out_features) for alias in self._aliases
        }
        widths[self] = hidden, inner if self._outside else hidden
        for _, name, part in [(None, "the MLP", self), *self._parts]:
            sizes = widths.get(part, (inner, inner))
            if "forward" in vars(part) or not only_observes(part, sizes, proj):
                raise ArgumentError(
                    f"in {self._path}, {name} has a forward of its own or a hook that changes it, "
                    "which a checkpoint cannot hold; remove that first"
                )

    def _apply(self, fn: Callable[..., torch.Tensor], recurse: bool = True) -> Self:
        if self.engine is not None:
            probe = fn(torch.empty(0, dtype=self._dtype, device=self._device))
            if (probe.dtype, probe.device) != (self._dtype, self._device):
                raise self._refusal(f"become {dtype_name(probe.dtype)} on {probe.device}")
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self.engine is not None:
            raise self._refusal("give its weights to state_dict")

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self.engine is not None:
            raise self._refusal("take other weights")

    def _refusal(self, what: str) -> ArgumentError:
        return ArgumentError(
            f"{self._path} is an engine on {self._device}, which cannot {what}; "
            "do that before glulam.accelerate"
        )

    def extra_repr(self) -> str:
        return repr(self.engine) if self.engine else ""
