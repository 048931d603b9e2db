"""Quantized data in a form that autograd can carry from one layer to the next."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from glulam.errors import ArgumentError
from glulam.ops import operators
from glulam.ops.compute import FORMATS
from glulam.quantization.formats import Format


class QuantizedTensor(torch.Tensor):
    """`codes` and `scale` in a `format`, which pass for a read-only tensor of a float `dtype`.

    The activations of `glulam.ops` read the codes. Every other operation dequantizes them first.
    """

    codes: torch.Tensor
    scale: torch.Tensor
    format_name: str

    @staticmethod
    def __new__(
        cls: Any, codes: torch.Tensor, scale: torch.Tensor, format: str, dtype: torch.dtype
    ) -> QuantizedTensor:
        return torch.Tensor._make_wrapper_subclass(
            cls, codes.shape, dtype=dtype, device=codes.device
        )

    def __init__(
        self, codes: torch.Tensor, scale: torch.Tensor, format: str, dtype: torch.dtype
    ) -> None:
        self.codes, self.scale, self.format_name = codes, scale, format

    @property
    def format(self) -> Format:
        return FORMATS[self.format_name]

    def dequantize(self) -> torch.Tensor:
        """The values as an ordinary tensor, through which gradients flow."""
        return self.clone()

    def _values(self) -> torch.Tensor:
        block = self.format.columns or 1
        return operators.activate(self.codes, None, [self.scale], block, "identity", "", self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.format}, shape={list(self.shape)}, dtype={self.dtype})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale, args[0].format_name, args[0].dtype)
        names = [parameter.name for parameter in op._schema.arguments]
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        for parameter in op._schema.arguments:
            written = parameter.alias_info is not None and parameter.alias_info.is_write
            if written and isinstance(given.get(parameter.name), cls):
                raise ArgumentError(f"{op} cannot write to a QuantizedTensor; dequantize it first")
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return op(*args, **kwargs)

    # What follows lets torch.compile take the tensor apart, and mix it with ordinary gradients.

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return ["codes", "scale"], (self.format_name, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: Any, constants: Any, size: Any, stride: Any) -> QuantizedTensor:
        return QuantizedTensor(parts["codes"], parts["scale"], *constants)

    def __coerce_tangent_metadata__(self) -> torch.Tensor:
        plain = self._values()  # the compiler goes on to ask this for its parts
        vars(plain)["__tensor_flatten__"] = lambda: ([], None)
        return plain

    def __coerce_same_metadata_as_tangent__(self, constants: Any, kind: Any = None) -> torch.Tensor:
        return self._values()
