"""TensorRT's layers as plain functions from tensors to a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from glulam.backends.tensorrt import api

ITensor: TypeAlias = Any


class Layers:
    """Adds layers to `network`. `weights` keeps every constant's data alive until the build."""

    def __init__(self, network: Any) -> None:
        self.trt, self.network = api.library(), network
        self.path = ""
        self.weights: list[torch.Tensor] = []

    def add(self, method: str, *arguments: Any, **settings: Any) -> Any:
        """The layer that `network.<method>` adds, with these attributes, named after its origin."""
        layer = getattr(self.network, method)(*arguments)
        if layer is None:
            raise api.failure(f"{method.replace('_', ' ')} for {self.path or 'the network'}")
        layer.name = f"{self.path}/{method.removeprefix('add_')}_{self.network.num_layers}"
        for name, value in settings.items():
            setattr(layer, name, value)
        return layer

    def output(self, method: str, *arguments: Any, **settings: Any) -> ITensor:
        return self.add(method, *arguments, **settings).get_output(0)

    def trt_weights(self, data: torch.Tensor, dtype: Any = None) -> Any:
        """`data`, contiguous and on the CPU, as `trt.Weights`, which point at it."""
        dtype = api.str_dtype_to_trt(data.dtype) if dtype is None else dtype
        return self.trt.Weights(dtype, data.data_ptr(), math.prod(self.shape_of(data, dtype)))

    def shape_of(self, data: torch.Tensor, dtype: Any = None) -> tuple[int, ...]:
        """That of the constant that holds `data`, in which a byte may be two values of `dtype`."""
        if getattr(dtype, "name", None) in ("INT4", "FP4"):
            return *data.shape[:-1], 2 * data.shape[-1]
        return tuple(data.shape)

    def constant(self, data: torch.Tensor) -> ITensor:
        self.weights.append(data)
        return self.output("add_constant", tuple(data.shape), self.trt_weights(data))

    def number(self, value: float, rank: int = 0) -> ITensor:
        return self.constant(torch.full((1,) * rank, value, dtype=torch.float32))

    def indices(self, values: Sequence[int]) -> ITensor:
        return self.constant(torch.tensor(values, dtype=torch.int64))

    def cast(self, x: ITensor, dtype: torch.dtype) -> ITensor:
        wanted = api.str_dtype_to_trt(dtype)
        return x if x.dtype == wanted else self.output("add_cast", x, wanted)

    def guard_casts(self) -> None:
        """Keep the casts of floats out of products' kernels, by selects that change nothing."""
        trt, layers = self.trt, map(self.network.get_layer, range(self.network.num_layers))
        for cast in [layer for layer in layers if layer.type == trt.LayerType.CAST]:
            x = cast.get_input(0)
            if x.dtype in (trt.float16, trt.bfloat16, trt.float32) and not x.is_shape_tensor:
                # With x on both sides, the builder would see through it where shapes are static.
                cast.set_input(0, self.select(self.unary("ISNAN", x), self.unary("NEG", x), x))

    def reshape(self, x: ITensor, shape: Sequence[int]) -> ITensor:
        """0 keeps an axis's length, and -1 takes what is left."""
        return self.output("add_shuffle", x, reshape_dims=tuple(shape))

    def reshape_to(self, x: ITensor, lengths: ITensor) -> ITensor:
        layer = self.add("add_shuffle", x, zero_is_placeholder=False)
        layer.set_input(1, lengths)
        return layer.get_output(0)

    def permute(self, x: ITensor, axes: Sequence[int]) -> ITensor:
        return self.output("add_shuffle", x, first_transpose=tuple(axes))

    def concat(self, parts: Sequence[ITensor], axis: int) -> ITensor:
        return self.output("add_concatenation", list(parts), axis=axis)

    def lengths(self, x: ITensor, axes: Sequence[int | tuple[int]]) -> ITensor:
        """A shape made at run time: an int is an axis of `x`, and `(n,)` the length n."""
        shape = self.output("add_shape", x)
        parts = [
            self.indices(axis)
            if isinstance(axis, tuple)
            else self.output("add_slice", shape, (axis,), (1,), (1,))
            for axis in axes
        ]
        return self.concat(parts, 0)

    def with_rank(self, x: ITensor, rank: int) -> ITensor:
        """`x` with leading axes of length 1, as broadcasting needs."""
        missing = rank - len(x.shape)
        if not missing:
            return x
        if list(x.shape).count(-1) > 1:
            return self.reshape_to(x, self.lengths(x, [*[(1,)] * missing, *range(len(x.shape))]))
        return self.reshape(x, (1,) * missing + tuple(x.shape))

    def narrow(self, x: ITensor, axis: int, start: int, length: int) -> ITensor:
        axes = range(len(x.shape))
        size = [length if a == axis else x.shape[a] for a in axes]
        starts = [start if a == axis else 0 for a in axes]
        layer = self.add("add_slice", x, starts, [max(n, 0) for n in size], [1] * len(size))
        if -1 in size:
            layer.set_input(2, self.lengths(x, [(length,) if a == axis else a for a in axes]))
        return layer.get_output(0)

    def resize_last(self, x: ITensor, *lengths: int, merge: int = 1) -> ITensor:
        """The last `merge` axes of `x` as axes of these lengths."""
        return self.reshape(x, (0,) * (len(x.shape) - merge) + lengths)

    def reduce(self, op: str, x: ITensor, axes: Sequence[int]) -> ITensor:
        """The reduced axes stay, with a length of 1."""
        kind = getattr(self.trt.ReduceOperation, op)
        return self.output("add_reduce", x, kind, sum(1 << axis for axis in axes), True)

    def cumsum(self, x: ITensor, axis: int) -> ITensor:
        along = self.constant(torch.tensor(axis, dtype=torch.int32))
        return self.output(
            "add_cumulative", x, along, self.trt.CumulativeOperation.SUM, False, False
        )

    def arange(self, length: ITensor) -> ITensor:
        """0, 1, 2 and so on, as int64. `length` has the shape [1]."""
        layer = self.add("add_fill", (0,), self.trt.FillOperation.LINSPACE, self.trt.int64)
        for index, operand in enumerate(
            [length, self.constant(torch.tensor(0)), self.indices([1])]
        ):
            layer.set_input(index, operand)
        return layer.get_output(0)

    def unary(self, op: str, x: ITensor) -> ITensor:
        return self.output("add_unary", x, getattr(self.trt.UnaryOperation, op))

    def activation(self, op: str, x: ITensor) -> ITensor:
        return self.output("add_activation", x, getattr(self.trt.ActivationType, op))

    def binary(self, op: str, a: ITensor | float, b: ITensor | float) -> ITensor:
        kind = getattr(self.trt.ElementWiseOperation, op)
        return self.output("add_elementwise", *self._aligned(a, b), kind)

    def select(self, condition: ITensor, a: ITensor | float, b: ITensor | float) -> ITensor:
        return self.output("add_select", *self._aligned(condition, a, b))

    def _aligned(self, *operands: ITensor | float) -> list[ITensor]:
        rank = max(len(x.shape) for x in operands if not isinstance(x, float))
        return [
            self.number(x, rank) if isinstance(x, float) else self.with_rank(x, rank)
            for x in operands
        ]

    # TensorRT's own relu, min and max turn a NaN into the bound. A select keeps it.
    def clamp_min(self, x: ITensor, bound: ITensor | float) -> ITensor:
        return self.select(self.binary("LESS", x, bound), bound, x)

    def clamp_max(self, x: ITensor, bound: ITensor | float) -> ITensor:
        return self.select(self.binary("GREATER", x, bound), bound, x)

    def log1p(self, x: ITensor) -> ITensor:
        """Where 1 + x would round x away, the first terms of the series."""
        series = self.binary("PROD", x, self.binary("SUB", 1.0, self.binary("PROD", x, 0.5)))
        small = self.binary("LESS", self.unary("ABS", x), 2.0**-8)
        return self.select(small, series, self.unary("LOG", self.binary("SUM", x, 1.0)))

    def mirrored(self, odd: Callable[[str, ITensor], ITensor], op: str, x: ITensor) -> ITensor:
        """An odd function as -f(-x), so that TensorRT-RTX 1.6 does not recognize a GELU in it.

        It would fuse that with a float32 linear, and could then drop the bias.
        """
        return self.unary("NEG", odd(op, self.unary("NEG", x)))

    def power(self, base: ITensor, exponent: ITensor, dtype: torch.dtype) -> ITensor:
        """TensorRT's own takes no integers, so those are squared and multiplied, bit by bit."""
        if dtype.is_floating_point:
            return self.binary("POW", base, exponent)
        zero, one, two = (self.constant(torch.tensor(n, dtype=dtype)) for n in range(3))
        result, negative = one, self.binary("LESS", exponent, zero)
        whole = self.binary("EQUAL", self.binary("PROD", base, base), one)
        for _ in range(6):  # any greater power overflows
            half = self.binary("FLOOR_DIV", exponent, two)
            odd = self.binary("GREATER", exponent, self.binary("SUM", half, half))
            result = self.select(odd, self.binary("PROD", result, base), result)
            base, exponent = self.binary("PROD", base, base), half
        return self.select(self.binary("AND", negative, self.unary("NOT", whole)), zero, result)

    def primitives(self) -> dict[str, Callable[..., ITensor]]:
        """Each op of a formula, on float32 tensors."""
        unary = {name: name.upper() for name in ("abs", "exp", "log", "neg", "sqrt")}
        binary = {"add": "SUM", "sub": "SUB", "mul": "PROD", "div": "DIV", "gt": "GREATER"}
        return {
            **{name: partial(self.unary, op) for name, op in unary.items()},
            **{name: partial(self.binary, op) for name, op in binary.items()},
            "erf": partial(self.mirrored, self.unary, "ERF"),
            "tanh": partial(self.mirrored, self.activation, "TANH"),
            "sigmoid": partial(self.activation, "SIGMOID"),
            "clamp_min": self.clamp_min,
            "clamp_max": self.clamp_max,
            "ge": lambda a, b: self.binary(
                "OR", self.binary("GREATER", a, b), self.binary("EQUAL", a, b)
            ),
            "log1p": self.log1p,
            "relu": lambda x: self.clamp_min(x, 0.0),
            "where": self.select,
        }
