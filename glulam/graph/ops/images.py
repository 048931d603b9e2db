"""The convolution of [batch, channels, height, width]."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from glulam.dtypes import FLOATS
from glulam.graph.ops.record import (
    Draw,
    N,
    Op,
    Sample,
    all_but_the_first_axis,
    define,
    every_axis,
    expect,
    sample,
)
from glulam.graph.shapes import Dim, Spec


def _convolution_rule(
    x: Spec,
    weight: Spec,
    bias: Spec | None,
    *,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    transposed: bool,
) -> Spec:
    """The weight is torch's: [out, in / groups, ...], or [in, out / groups, ...] if transposed."""
    sound = {len(stride), len(padding), len(dilation)} == {2} and min(padding) >= 0
    expect(sound and min(*stride, *dilation, groups) >= 1, "expected positive pairs of steps", x)
    expect(not transposed or dilation == (1, 1), "a transposed one takes a dilated weight", weight)
    alike = {(t.dtype, len(t.shape)) for t in (x, weight)} == {(x.dtype, 4)} and x.dtype in FLOATS
    alike = alike and not any(isinstance(n, Dim) for n in weight.shape)
    expect(alike, "a convolution needs four axes, one float dtype and a fixed weight", x, weight)
    outputs, inputs = weight.shape[0], weight.shape[1] * groups
    outputs, inputs = (inputs, outputs) if transposed else (outputs, inputs)
    fits = x.shape[1] == inputs and weight.shape[0] % groups == 0
    expect(fits, f"this weight in {groups} groups needs {inputs} channels", x)
    expect(bias in (None, (x.dtype, (outputs,))), "the bias must match the outputs", bias)
    lengths = []
    for n, size, step, pad, gap in zip(
        x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True
    ):
        reach = gap * (size - 1) + 1 - 2 * pad
        lengths.append((n - 1) * step + reach if transposed else (n - reach) // step + 1)
    expect(all(isinstance(n, Dim) or n > 0 for n in lengths), "the kernel must fit the input", x)
    return Spec(x.dtype, (x.shape[0], outputs, *lengths))


def _convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    *,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    transposed: bool,
) -> torch.Tensor:
    """Only this form can keep float32 from TF32 without changing a setting of the process."""
    geometry: Any = stride, padding, dilation, transposed, (0, 0), groups
    cudnn: Any = {
        "benchmark": False,
        "deterministic": True,
        "cudnn_enabled": True,
        "allow_tf32": False,
    }
    return torch._convolution(x, weight, bias, *geometry, **cudnn)


def _convolution_samples(draw: Draw) -> Iterator[Sample]:
    plain = {
        "stride": (1, 1),
        "padding": (0, 0),
        "dilation": (1, 1),
        "groups": 1,
        "transposed": False,
    }
    odd = plain | {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
    yield sample(draw(N, 4, 5, 6), draw(6, 4, 3, 2), draw(6), **plain)
    yield sample(draw(2, 4, N, N), draw(6, 2, 3, 3), None, **odd)
    yield sample(draw(N, 2, N, 6), draw(4, 1, 3, 2), draw(4), **odd)
    yield sample(
        draw(2, 4, N, 5),
        draw(4, 3, 3, 3),
        draw(6),
        **odd | {"transposed": True, "dilation": (1, 1)},
    )


define(
    Op(
        name="convolution",
        rule=_convolution_rule,
        compute=_convolution,
        mixes=[all_but_the_first_axis, every_axis],
        samples=_convolution_samples,
    )
)
