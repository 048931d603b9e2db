"""Weights that an accelerated model no longer computes with, and that say so when they are used."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from glulam.errors import ArgumentError

REPLACED = (
    "glulam.accelerate has replaced this weight with its own layer, codes, shard or engine; "
    "change it, train it or merge an adapter into it before that"
)


class Retired(torch.nn.Parameter):
    """What an old parameter becomes. Whoever holds it may read it, but not write to or train it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        first = next(iter((*args, *kwargs.values())), None)
        with torch._C.DisableTorchFunctionSubclass():
            if not isinstance(first, cls):
                return func(*args, **kwargs)
            in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
            writes = in_place or name == "__setitem__" or func == torch.Tensor.data.__set__  # type: ignore[attr-defined]
            if writes or (func == torch.Tensor.grad.__get__ and first.requires_grad):  # type: ignore[union-attr]
                raise ArgumentError(REPLACED)
            result = func(*args, **kwargs)
            if type(result) is torch.Tensor and torch._C._is_alias_of(result, first):  # type: ignore[attr-defined]
                return result.as_subclass(cls)
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class Absent(torch.Tensor):
    """The shape, dtype and device of a weight, which PEFT and T5 ask for, without its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentError(REPLACED)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a replaced weight of {list(self.shape)}>"
