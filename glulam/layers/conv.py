"""Convolutions of [batch, channels, ...]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, unknown, whole_number
from glulam.functional.images import Steps, conv1d, conv2d, conv_transpose2d, per_axis
from glulam.functional.indexing import pad
from glulam.functional.tensor import Value
from glulam.module import Module
from glulam.parameter import Parameter

__all__ = ["Conv1d", "Conv2d", "ConvTranspose2d"]


class _Conv(Module):
    _axes: ClassVar[int] = 2
    _padding_modes: ClassVar[tuple[str, ...]] = ("zeros", "reflect", "replicate", "circular")

    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Steps,
        stride: Steps = 1,
        padding: Steps = 0,
        dilation: Steps = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__()
        self.in_channels = whole_number("in_channels", in_channels)
        self.out_channels = whole_number("out_channels", out_channels)
        self.groups = whole_number("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(f"groups={groups} must divide {in_channels} and {out_channels}")
        if padding_mode not in self._padding_modes:
            raise unknown("padding_mode", padding_mode, self._padding_modes)
        self.kernel_size = per_axis("kernel_size", kernel_size, self._axes)
        self.stride = per_axis("stride", stride, self._axes)
        self.padding = per_axis("padding", padding, self._axes, least=0)
        self.dilation = per_axis("dilation", dilation, self._axes)
        self.padding_mode, dtype = padding_mode, as_float_dtype(dtype)
        self.weight = Parameter(shape=self._weight_shape(), dtype=dtype)
        offsets = Parameter(shape=[self.out_channels], dtype=dtype) if bias else None
        self.register_parameter("bias", offsets)

    def _weight_shape(self) -> tuple[int, ...]:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel_size, 1)[:4]

    def _convolve(self, convolution: Any, x: Value) -> Any:
        padding: Steps = self.padding
        if self.padding_mode != "zeros":
            margins = [n for n in reversed(self.padding) for _ in range(2)]
            x, padding = pad(x, margins, self.padding_mode), 0
        return convolution(
            x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups
        )

    def extra_repr(self) -> str:
        return f"{self.in_channels} -> {self.out_channels}, {list(self.kernel_size)}"


class Conv1d(_Conv):
    """Its weight is [out, in / groups, k, 1]. A state dict may hold torch's, without the 1."""

    _axes = 1

    def forward(self, input: Value) -> Any:
        return self._convolve(conv1d, input)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        if getattr(weight := state_dict.get(f"{prefix}weight"), "ndim", 0) == 3:
            state_dict[f"{prefix}weight"] = weight[..., None]
        super()._load_from_state_dict(state_dict, prefix, *args)


class Conv2d(_Conv):
    """Its weight is [out, in / groups, rows, columns]."""

    def forward(self, input: Value) -> Any:
        return self._convolve(conv2d, input)


class ConvTranspose2d(_Conv):
    """Its weight is [in, out / groups, rows, columns]."""

    _padding_modes = ("zeros",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Steps,
        stride: Steps = 1,
        padding: Steps = 0,
        output_padding: Steps = 0,
        dilation: Steps = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        dtype: DTypeLike = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, dtype)
        self.output_padding = per_axis("output_padding", output_padding, least=0)

    def _weight_shape(self) -> tuple[int, ...]:
        return self.in_channels, self.out_channels // self.groups, *self.kernel_size

    def forward(self, input: Value, output_size: Sequence[int] | None = None) -> Any:
        """`output_size` ends in the result's height and width, and so sets the output padding."""
        extras = self.output_padding
        if output_size is not None:
            if len(output_size) not in (2, len(input.shape)):
                raise ArgumentError(f"output_size needs a height and a width, not {output_size}")
            extras = tuple(output_size[a] - self._unpadded(input.shape[a], a) for a in (-2, -1))
        geometry = self.stride, self.padding, extras, self.dilation
        return conv_transpose2d(input, self.weight, self.bias, *geometry, self.groups)

    def _unpadded(self, length: int, axis: int) -> int:
        reach = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
        return (length - 1) * self.stride[axis] + reach - 2 * self.padding[axis]
