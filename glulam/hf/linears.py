"""transformers' linears in an accelerated model: other names for ours, on the same parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch

from glulam.errors import ArgumentError
from glulam.hf.grafts import Graft
from glulam.hf.weights import REPLACED, Absent, Retired
from glulam.parameter import Parameter

_TRANSPOSED = "transposed_weight"


class _InEngineError(ArgumentError, AttributeError):
    """An `AttributeError` too, so that `hasattr(module, "weight")` has an answer."""


class Alias(Graft):
    """A linear of transformers that is computed by `ours`, which is None once it is an engine.

    BERT calls its last linear from outside the MLP. That one is `done` while the MLP includes it.
    """

    ours: Any
    done = False

    def follow(self, ours: Any, name: str, transposed: bool) -> None:
        """Give `ours` the very parameters if it holds their floats whole, or else retire them."""
        old = vars(self)["_parameters"]
        self._name, self._shape = name, old["weight"].shape
        self._outputs = self._shape[transposed]
        self._leaves = {"weight": _TRANSPOSED if transposed else "weight", "bias": "bias"}
        vars(self).update(ours=ours, _parameters=dict.fromkeys(old))
        kept = ours.scheme is None and ours.mapping is None
        for leaf, parameter in old.items():
            if parameter is not None:
                parameter.__class__ = Parameter if kept else Retired
                if kept:
                    parameter.data = parameter.data.to(ours.dtype)
                    setattr(ours, self._leaves[leaf], parameter)
        if kept and transposed:
            del ours.weight
            _Transposed.onto(ours)

    def release(self) -> None:
        """Let go of the parameters, which an engine has copied."""
        for parameter in self.ours.parameters():
            parameter.__class__ = Retired
        vars(self)["ours"] = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.done and x.shape[-1] == self._outputs:
            return x
        if self.ours is None:
            raise ArgumentError(f"{self._name} is part of an engine; call the whole MLP")
        return self.ours(x.to(self.ours.dtype))

    @property
    def _has_floats(self) -> bool:
        ours = self.ours
        return hasattr(ours, self._leaves["weight"]) and not (ours.scheme or ours.mapping)

    @property
    def _parameters(self) -> dict[str, Any]:  # type: ignore[override]
        """What torch finds in this module. Only `ours` holds them, so none is ever out of date."""
        return {leaf: getattr(self, leaf) for leaf in self._leaves if self._has_floats}

    def __getattr__(self, name: str) -> Any:
        if name not in ("weight", "bias"):
            return super().__getattr__(name)
        if self.ours is None:
            raise _InEngineError(REPLACED)
        if name == "bias" or self._has_floats:
            return getattr(self.ours, self._leaves[name])
        like = {"dtype": self.ours.dtype, "device": self.ours.weight.device}
        return torch.Tensor._make_wrapper_subclass(Absent, self._shape, **like)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name not in self._parameters:
            raise ArgumentError(REPLACED)
        self.ours.register_parameter(self._leaves[name], param)

    def __delattr__(self, name: str) -> None:
        if name in self._leaves:  # as a parametrization does, which `ours` would not see
            raise ArgumentError(REPLACED)
        super().__delattr__(name)

    def _apply(self, fn: Callable[..., torch.Tensor], recurse: bool = True) -> Self:
        if self.ours is not None:
            self.ours._apply(fn)
        return self

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        """In its own place the weights go by our names, and inside a wrapper by both."""
        if not prefix.endswith(f"{self._name}."):
            super()._save_to_state_dict(state, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state):
            if not self._has_floats:
                raise ArgumentError(f"cannot load {prefix}weight: {REPLACED}")
            super()._load_from_state_dict(state, prefix, *args)

    def extra_repr(self) -> str:
        return "part of an engine" if self.ours is None else self.ours.extra_repr()


class _View(Parameter):
    def adopt(self, data: torch.Tensor) -> None:
        self.detach().copy_(data)


class _Transposed(Graft):
    """One of our linears on a parameter of GPT-2's, which an optimizer knows as [in, out]."""

    @property
    def weight(self) -> torch.Tensor:
        view = getattr(self, _TRANSPOSED).T
        return view if torch.compiler.is_compiling() else view.as_subclass(_View)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name != "weight":
            return super().register_parameter(name, param)
        delattr(self, _TRANSPOSED)
        self.__class__ = type(self).__bases__[1]  # with a weight of its own, it is as any other
        return self.register_parameter(name, param)

    def _save_to_state_dict(self, state: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight"] = state.pop(prefix + _TRANSPOSED).T.contiguous()

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state:
            state[prefix + _TRANSPOSED] = state.pop(f"{prefix}weight").T
        super()._load_from_state_dict(state, prefix, *args)
