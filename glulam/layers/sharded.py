"""What the two linears share: one rank's part of a weight, in any scheme."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeAlias

import torch

from glulam.backward_guard import without_gradient
from glulam.distributed.split import Split
from glulam.dtypes import FLOATS, DTypeLike, as_float_dtype, dtype_name
from glulam.errors import ArgumentError
from glulam.functional.basic import as_group
from glulam.functional.quantized import linear, quantize_to
from glulam.functional.tensor import Tensor, Value
from glulam.graph.node import Node
from glulam.mapping import Mapping
from glulam.module import Module
from glulam.parameter import Parameter, QuantizedWeight, Scale
from glulam.quantization.formats import Format, Quantized
from glulam.quantization.schemes import Scheme, SchemeLike, as_scheme

Group: TypeAlias = Sequence[int] | None

WEIGHT_SCALE, INPUT_SCALE = "weights_scaling_factor", "activation_scaling_factor"


class ShardedLinear(Module):
    """A weight [out, in] whose axis `_axis` is divided among `tp_size` ranks.

    `in_features` and `out_features` are this rank's. A quantized layer adds
    `weights_scaling_factor`, and in a static scheme `activation_scaling_factor`. `mapping` is the
    rank whose part it holds, where `shard` or `load_mlp` made it, and otherwise None.
    """

    _axis: ClassVar[int]
    _preset: ClassVar[SchemeLike] = None

    weight: Parameter
    bias: Parameter | None
    weights_scaling_factor: Scale
    activation_scaling_factor: Scale

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        dtype: DTypeLike,
        tp_group: Group,
        tp_size: int,
        quant_mode: SchemeLike,
    ) -> None:
        super().__init__()
        sizes = {"in_features": in_features, "out_features": out_features, "tp_size": tp_size}
        for name, size in sizes.items():
            if not hasattr(size, "__index__") or size < 1:
                raise ArgumentError(f"{name} must be a positive integer, not {size!r}")
        if tp_size > 1 and tp_group is not None and len(as_group(tp_group)) != tp_size:
            raise ArgumentError(f"tp_group={list(tp_group)} must list tp_size={tp_size} ranks")
        self._whole = int(out_features), int(in_features)
        self._dtype = as_float_dtype(dtype)
        self.tp_group = None if tp_group is None else list(tp_group)
        self.mapping: Mapping | None = None
        scheme = as_scheme(self._preset if quant_mode is None else quant_mode)
        granule = scheme.granule if scheme else 1
        self._allocate(Split(self._whole[self._axis], int(tp_size), granule), scheme, bool(bias))

    def _allocate(self, split: Split, scheme: Scheme | None, bias: bool) -> None:
        """Give this layer new parameters, for one rank's part of `split` in `scheme`."""
        self._split, self.scheme, self.tp_size = split, scheme, split.ranks
        shape = tuple(split.local_size if a == self._axis else self._whole[a] for a in (0, 1))
        self.out_features, self.in_features = shape
        for name in ("weight", "bias", WEIGHT_SCALE, INPUT_SCALE):
            self._parameters.pop(name, None)
        if scheme is None:
            self.weight = Parameter(shape=shape, dtype=self._dtype)
        else:
            self.weight = QuantizedWeight.random(shape, self._dtype, scheme.weight.dtype)
        self.register_parameter(
            "bias", Parameter(shape=shape[:1], dtype=self._dtype) if bias else None
        )
        if format := self._format:
            self.requires_grad_(False)
            scales = format.scale_shape(shape)
            self.weights_scaling_factor = Scale.unset(WEIGHT_SCALE, scales, format.scale_dtype)
        if scheme and scheme.static:
            self.activation_scaling_factor = Scale.unset(INPUT_SCALE, (1,), torch.float32)

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the input and the output."""
        return self._dtype if self.scheme else self.weight.dtype

    @property
    def _format(self) -> Format | None:
        """The weight's format. A block that lies across two halves gives its scale to each row."""
        if self.scheme is None:
            return None
        format, split = self.scheme.weight, self._split
        straddles = split.halves and split.channels % (format.rows or 1)
        return replace(format, rows=1) if straddles else format

    def _codes(self) -> torch.Tensor:
        if self._format is None or self.weight.dtype not in FLOATS:
            return self.weight
        if not torch.compiler.is_compiling() and not self.weight.isfinite().all():
            raise ArgumentError("the weight holds a NaN or an infinity, which has no code")
        return self._format.encode(self.weight, self.weights_scaling_factor.checked())

    def _product(self, x: Value, bias: Parameter | None) -> Any:
        """x W^T + bias on this rank."""
        self._check(x)
        scheme, format = self.scheme, self._format
        if scheme is None or format is None:
            return linear(x, self.weight, bias, self.dtype)
        codes: Value
        scales: dict[str, Any] = {n: self._parameters.get(n) for n in (WEIGHT_SCALE, INPUT_SCALE)}
        if isinstance(x, Tensor):  # the weight and its scale are read when the engine is built
            attrs = {"value": self.weight, "read": self._codes}
            spec = format.dtype, tuple(self.weight.shape)
            codes = Tensor._of(Node("constant", (), attrs, *spec, x.network._path), x.network)
        else:
            scales = {name: s if s is None else s.checked() for name, s in scales.items()}
            codes = self._codes()
        weight = Quantized(codes, scales[WEIGHT_SCALE], format)
        input = quantize_to(x, scheme.activation, scales[INPUT_SCALE]) if scheme.activation else x
        return without_gradient(linear(input, weight, bias, self.dtype), x, "a quantized linear")

    def _check(self, x: Value) -> None:
        if not isinstance(x, Tensor | torch.Tensor):
            raise ArgumentError(f"expected a torch tensor or a Tensor, not {type(x).__name__}")
        if tuple(x.shape[-1:]) != (self.in_features,):
            raise ArgumentError(
                f"the input needs a last axis of {self.in_features}, not {list(x.shape)}"
            )
        eager = isinstance(x, torch.Tensor)
        if isinstance(x, torch.Tensor) and x.device != self.weight.device:
            raise ArgumentError(
                f"the input is on {x.device} and the weight on {self.weight.device}; "
                "move one of them with .to()"
            )
        autocast = (
            eager and x.dtype in FLOATS and torch.is_autocast_enabled(self.weight.device.type)
        )
        if x.dtype != self.dtype and not autocast:
            raise ArgumentError(
                f"the input is {dtype_name(x.dtype)} and the layer {dtype_name(self.dtype)}; "
                "cast the input, or give the layer that dtype"
            )

    def _apply(self, fn: Callable[..., torch.Tensor], recurse: bool = True) -> Self:
        self._dtype = as_float_dtype(fn(self.weight.new_empty(0, dtype=self.dtype)).dtype)
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        parts = (
            f"{self.in_features} -> {self.out_features}",
            dtype_name(self.dtype),
            self.bias is not None and "bias",
            self.scheme and self.scheme.name,
            self.tp_size > 1 and f"tp_size={self.tp_size}",
        )
        return ", ".join(part for part in parts if part)
