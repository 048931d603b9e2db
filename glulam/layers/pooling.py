"""Pooling of [batch, channels, height, width]."""

from __future__ import annotations

from typing import Any

from glulam.functional.images import Steps, avg_pool2d
from glulam.functional.tensor import Value
from glulam.module import Module


class AvgPool2d(Module):
    """`functional.avg_pool2d` with these arguments."""

    def __init__(
        self,
        kernel_size: Steps,
        stride: Steps | None = None,
        padding: Steps | None = (0, 0),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def forward(self, input: Value) -> Any:
        window = self.kernel_size, self.stride, self.padding
        return avg_pool2d(input, *window, self.ceil_mode, self.count_include_pad)
