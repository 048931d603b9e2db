"""The activations as `torch.nn.Module`s, for training."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from glulam.ops.autograd import Call, apply
from glulam.ops.compute import find_format
from glulam.ops.inputs import Input, Scale, result_dtype, static_scale
from glulam.ops.recipe import encode_options, find_recipe


class Activation(torch.nn.Module):
    """Any activation of `ACT2FN`, with autograd. Its input may be quantized already.

    `params` are the activation's own, and for a gated one `layout` and `glu_interleave_size`.
    `cache_quantized_input` saves the input for backward as FP8, with a scale from its maximum.
    `output_format` and `gradient_format` make the output, or the input's gradient, a
    `QuantizedTensor`; they are formats of `activate_and_quantize`. `output_scale` makes "fp8"
    static. Under autocast the output has autocast's dtype.
    """

    def __init__(
        self,
        name: str,
        *,
        cache_quantized_input: bool = False,
        glu_interleave_size: int | None = None,
        output_format: str | None = None,
        output_scale: Scale | None = None,
        gradient_format: str | None = None,
        **params: Any,
    ) -> None:
        super().__init__()
        self.name, self.params, self.glu_interleave_size = name, params, glu_interleave_size
        self.cache_quantized_input = cache_quantized_input
        self.output_format, self.output_scale = output_format, output_scale
        self.gradient_format = gradient_format
        find_recipe(name, self._options())  # wrong arguments fail here, not at the first call
        for format in filter(None, (output_format, gradient_format)):
            find_format(format)
        static_scale(output_scale, output_format, torch.device("cpu"))

    def _options(self) -> str:
        size = self.glu_interleave_size
        return encode_options(self.params | ({} if size is None else {"glu_interleave_size": size}))

    def forward(self, x: Input) -> torch.Tensor:
        dtype, device = result_dtype(x), (x if isinstance(x, torch.Tensor) else x.codes).device
        if (
            dtype != torch.float64
            and device.type != "meta"
            and torch.is_autocast_enabled(device.type)
        ):
            dtype = torch.get_autocast_dtype(device.type)
        formats = self.output_format, self.gradient_format
        call = Call(self.name, self._options(), dtype, self.cache_quantized_input, *formats)
        return apply(x, static_scale(self.output_scale, self.output_format, device), call)

    def extra_repr(self) -> str:
        keys = ("cache_quantized_input", "glu_interleave_size", "output_format", "output_scale")
        chosen = {key: getattr(self, key) for key in (*keys, "gradient_format")}
        shown = self.params | {key: value for key, value in chosen.items() if value}
        return ", ".join([self.name, *(f"{key}={value!r}" for key, value in shown.items())])


class _Preset(Activation):
    _activation: ClassVar[str]

    def __init_subclass__(cls, name: str | None = None) -> None:
        cls._activation = name or cls._activation

    def __init__(self, **keywords: Any) -> None:
        super().__init__(self._activation, **keywords)


class GELU(_Preset, name="gelu"):
    """The tanh form, or with `approximate="none"` the exact one."""


class SiLU(_Preset, name="silu"):
    """x sigmoid(x)."""


class ReLU(_Preset, name="relu"):
    """max(x, 0)."""


class QGELU(_Preset, name="qgelu"):
    """x sigmoid(1.702 x)."""


class SReLU(_Preset, name="srelu"):
    """max(x, 0)^2."""


class GLU(_Preset, name="glu"):
    """sigmoid(g) u, of [g, u]."""


class SwiGLU(_Preset, name="swiglu"):
    """silu(g) u, of [g, u]."""


class GEGLU(_Preset, name="geglu"):
    """gelu(g) u, of [g, u]. It takes `approximate`."""


class ReGLU(_Preset, name="reglu"):
    """relu(g) u, of [g, u]."""


class SReGLU(_Preset, name="sreglu"):
    """relu(g)^2 u, of [g, u]."""


class QGEGLU(_Preset, name="qgeglu"):
    """g sigmoid(1.702 g) u, of [g, u]."""


class ClampedSwiGLU(_Preset, name="clamped_swiglu"):
    """SwiGLU-OAI, of [g, u]. It takes `limit`, `alpha` and `glu_linear_offset`."""
