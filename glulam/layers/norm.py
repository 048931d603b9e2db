"""Layer, RMS and group norms, with weights that start as ones and biases as zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, whole_number
from glulam.functional.elementwise import cast
from glulam.functional.norms import group_norm, layer_norm, normalize, rms_norm
from glulam.functional.tensor import Value
from glulam.module import Module
from glulam.parameter import Parameter


class _Norm(Module):
    weight: Parameter | None
    bias: Parameter | None

    def __init__(
        self, shape: int | Sequence[int], eps: float, weight: bool, bias: bool, dtype: DTypeLike
    ) -> None:
        super().__init__()
        lengths = shape if isinstance(shape, Sequence) else [shape]
        self.normalized_shape = tuple(whole_number("normalized_shape", n) for n in lengths)
        self.eps = eps
        for name, present, start in (("weight", weight, 1.0), ("bias", bias, 0.0)):
            data = torch.full(self.normalized_shape, start, dtype=as_float_dtype(dtype))
            self.register_parameter(name, Parameter(data) if present else None)

    def extra_repr(self) -> str:
        return f"{list(self.normalized_shape)}, eps={self.eps}"


class LayerNorm(_Norm):
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes.

    As in TensorRT-LLM 0.6, `dtype` may come fourth.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: Any = True,
        dtype: DTypeLike = None,
        tp_size: int = 1,
        tp_dim: int = -1,
    ) -> None:
        if type(bias) not in (bool, int):
            bias, dtype = True, dtype if bias is None else bias
        if tp_size != 1:
            raise ArgumentError("a LayerNorm is whole on every rank, so tp_size must be 1")
        affine = self.elementwise_affine = elementwise_affine
        super().__init__(normalized_shape, eps, affine, affine and bias, dtype)

    def forward(self, x: Value, normalized_shape: int | Sequence[int] | None = None) -> Any:
        shape = normalized_shape or self.normalized_shape
        return layer_norm(x, shape, self.weight, self.bias, self.eps)


class RmsNorm(_Norm):
    """x / sqrt(mean(x^2) + eps) * weight, over the last axes.

    The arguments after the shape are `num_groups`, `eps`, `elementwise_affine` and `dtype`. As in
    TensorRT-LLM 0.6, they may start with `eps`, which is then a float. With an `offset`, as in
    Gemma, the factor is `offset + weight`, and is applied in float32.
    """

    def __init__(self, normalized_shape: int | Sequence[int], *args: Any, **keywords: Any) -> None:
        args = (1, *args) if args and isinstance(args[0], float) else args
        self._set_up(normalized_shape, *args, **keywords)

    def _set_up(
        self,
        normalized_shape: int | Sequence[int],
        num_groups: int = 1,
        eps: float = 1e-6,
        elementwise_affine: bool = True,
        dtype: DTypeLike = None,
        *,
        offset: float | None = None,
    ) -> None:
        self.num_groups, self.elementwise_affine = num_groups, elementwise_affine
        super().__init__(normalized_shape, eps, elementwise_affine, False, dtype)
        self.offset = offset
        if offset and self.weight is not None:
            self.weight.detach().sub_(offset)

    def forward(self, x: Value, normalized_shape: int | Sequence[int] | None = None) -> Any:
        shape = normalized_shape or self.normalized_shape
        if self.offset is None or self.weight is None:
            return rms_norm(x, shape, self.num_groups, self.weight, self.eps)
        y = normalize(x, shape, self.eps, centered=False, groups=self.num_groups)
        return cast(y * (cast(self.weight, torch.float32) + self.offset), x.dtype)


class GroupNorm(_Norm):
    """A layer norm over each group of the channels of [batch, channels, ...]."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(num_channels, eps, affine, affine, dtype)
        self.num_groups, self.num_channels, self.affine = num_groups, num_channels, affine

    def forward(self, x: Value) -> Any:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
