"""Weights and scales: torch parameters with TensorRT-LLM's `.value`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from glulam.arrays import torch_to_numpy
from glulam.dtypes import FLOATS, FP8, DTypeLike, as_dtype, as_tensor, dtype_name
from glulam.errors import ArgumentError
from glulam.functional.tensor import Tensor, lift
from glulam.graph.network import current
from glulam.quantization.formats import NAN_BYTE

__all__ = ["Parameter"]


class Parameter(torch.nn.Parameter):
    """A weight, given as data or as a shape. One that is never set is random (Xavier).

    One that `is_buffer` takes no gradient. `prefer_managed` is a hint that changes no result.
    """

    is_buffer = _given = False

    def __new__(
        cls,
        value: Any = None,
        shape: Sequence[int] | None = None,
        dtype: DTypeLike = None,
        is_buffer: bool = False,
        prefer_managed: bool = False,
    ) -> Self:
        if value is not None:
            data = as_tensor(value)
            data = data.to(data.dtype if dtype is None else as_dtype(dtype), copy=True)
        elif shape is None:
            raise ArgumentError("a Parameter needs a value or a shape")
        else:
            data = cls._initial(tuple(shape), as_dtype(dtype))
        trainable = data.dtype in FLOATS and not is_buffer
        return cls._around(data, trainable, is_buffer=is_buffer, _given=value is not None)

    @classmethod
    def _around(cls, data: torch.Tensor, requires_grad: bool, **state: Any) -> Self:
        parameter: Self = torch.Tensor._make_subclass(cls, data, requires_grad)
        parameter.__dict__.update(state)
        return parameter

    @staticmethod
    def _initial(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        bound = math.sqrt(6 / max(1, sum(shape))) if len(shape) == 2 else 0.1
        if dtype in FLOATS:
            return torch.empty(shape, dtype=dtype).uniform_(-bound, bound)
        if dtype == torch.uint8:
            return torch.randint(256, shape, dtype=dtype)
        return torch.empty(shape).uniform_(-1, 1).mul_(127).to(dtype)

    @property
    def value(self) -> Tensor | torch.Tensor:
        """Inside `net_guard`, this weight as a tensor of the network; outside, the weight itself.

        It takes numpy or torch data of the same shape, and keeps a copy.
        """
        return self if current.network is None else lift(self, current.network)

    @value.setter
    def value(self, value: Any) -> None:
        data = self._accepted(value)
        device = data.device if self.is_meta else self.device
        self.adopt(torch.empty(self.shape, dtype=self._dtype_for(data), device=device).copy_(data))

    def _accepted(self, value: Any) -> torch.Tensor:
        """`value` as a tensor of this shape. It raises if a copy of that cannot be kept."""
        data = as_tensor(value)
        if {data.shape, self.shape} == {(), (1,)}:
            data = data.reshape(self.shape)
        narrowed = self._dtype_for(data) == torch.float16 != data.dtype and not data.is_meta
        if narrowed and (data.half().isinf() & data.isfinite()).any():
            raise ArgumentError(
                f"this data reaches {data.nan_to_num(0, 0, 0).abs().max().item():.6g}, which "
                "float16 cannot hold; give the layer bfloat16 or float32"
            )
        return data

    @property
    def raw_value(self) -> torch.Tensor:
        """The data, inside `net_guard` too."""
        return self.detach()

    @property
    def _value(self) -> Any:
        """The data as numpy's, which TensorRT-LLM's loaders read. A GPU's is a read-only copy."""
        if self.is_meta:
            return None
        array = torch_to_numpy(self)
        array.flags.writeable = self.is_cpu
        return array

    @_value.setter
    def _value(self, value: Any) -> None:
        self.value = value

    def is_inited(self) -> bool:
        """Whether it was made of data, or has been given some by `value` or a loader."""
        return self._given and not self.is_meta

    def _dtype_for(self, data: torch.Tensor) -> torch.dtype:
        """The dtype in which `data` is kept, if it can be this parameter's value at all."""
        if data.shape != self.shape:
            raise ArgumentError(
                f"a parameter of shape {list(self.shape)} cannot take data of shape "
                f"{list(data.shape)}; weights are [out, in], and hold this rank's part only"
            )
        if data.dtype != self.dtype and not (data.dtype in FLOATS and self.dtype in FLOATS):
            raise ArgumentError(
                f"a parameter of dtype {dtype_name(self.dtype)} cannot take "
                f"{dtype_name(data.dtype)} data; codes need a layer with their quant_mode"
            )
        return self.dtype

    def adopt(self, data: torch.Tensor) -> None:
        """Take `data` as the value, without a copy where its dtype is right."""
        data = data.to(self._dtype_for(data))
        if self.is_meta or data.is_meta:
            torch.utils.swap_tensors(self, self._around(data, self.requires_grad, **self.__dict__))
        else:
            self.data = data
        self._given = True

    def _prepare_for(self, data: torch.Tensor) -> torch.Tensor:
        """`data` as `load_state_dict` may copy or assign it, which it does with no checks."""
        self._dtype_for(data)
        self._given = True
        return data

    def read(self) -> torch.Tensor:
        """The value that goes into an engine."""
        return self

    def _converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """The data after `Module.to`, `half` or the like, which never casts codes."""
        return convert(self.data) if self.dtype in FLOATS else _moved(self.data, convert)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = self._around(self.data.clone(), self.requires_grad, **self.__dict__)
        memo[id(self)] = copy
        return copy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickle, (type(self), self.data, self.requires_grad, self.__dict__)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{self.data!r}"


def _unpickle(
    cls: type[Parameter], data: torch.Tensor, requires_grad: bool, state: dict[str, Any]
) -> Parameter:
    return cls._around(data, requires_grad, **state)


def _moved(data: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    probe = convert(data.new_empty(0))
    return convert(data) if probe.dtype == data.dtype else data.to(probe.device)


class Float32Parameter(Parameter):
    """One that `half` and the like leave in float32, since a router's choice may hang on a bit."""

    def _converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return _moved(self.data, convert)

    def _prepare_for(self, data: torch.Tensor) -> torch.Tensor:
        return super()._prepare_for(data.float() if data.dtype in FLOATS else data)


class QuantizedWeight(Parameter):
    """Holds codes, or float values that wait to be quantized with the layer's scale.

    The setter never quantizes, since weight and scale may be set in either order.
    """

    codes_dtype: torch.dtype

    @classmethod
    def random(cls, shape: tuple[int, ...], dtype: torch.dtype, codes: torch.dtype) -> Self:
        return cls._around(cls._initial(shape, dtype), False, codes_dtype=codes)

    def _dtype_for(self, data: torch.Tensor) -> torch.dtype:
        if data.dtype not in (*FLOATS, self.codes_dtype):
            raise ArgumentError(
                f"this weight takes floats or {dtype_name(self.codes_dtype)} codes, "
                f"not {dtype_name(data.dtype)} data"
            )
        return super()._dtype_for(data) if data.shape != self.shape else data.dtype

    def _prepare_for(self, data: torch.Tensor) -> torch.Tensor:
        self.adopt(torch.empty_like(self.data, dtype=self._dtype_for(data)))
        return data


class PackedWeight(Parameter):
    """Holds 4-bit codes, two to a byte. Floats have another shape, so none can wait in it."""

    def _dtype_for(self, data: torch.Tensor) -> torch.dtype:
        if data.dtype != torch.uint8:
            raise ArgumentError(
                f"this weight takes 4-bit codes in uint8, not {dtype_name(data.dtype)} data; "
                "give floats to a float layer, and that to glulam.quantize_model"
            )
        return super()._dtype_for(data)


class Scale(Parameter):
    """A quantization scale. Until it is set it holds NaN, and using it is an error.

    It is positive, unless it has `bounds`, as the zero points and other parts of a format do.
    """

    label: str
    verified: bool
    bounds: tuple[float, float] | None = None

    @classmethod
    def unset(
        cls,
        label: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        bounds: tuple[float, float] | None = None,
    ) -> Self:
        data = _fill_unset(torch.empty(shape, dtype=dtype))
        return cls._around(data, False, label=label, verified=False, bounds=bounds)

    @property
    def requirement(self) -> str:
        """What each entry must be, in words."""
        if self.bounds is None:
            return "finite and positive"
        least, most = self.bounds
        if most < math.inf:
            return f"from {least:.0f} to {most:.0f}"
        return "finite" if least < 0 else "finite and not negative"

    def _dtype_for(self, data: torch.Tensor) -> torch.dtype:
        self.verified = False
        return super()._dtype_for(data)

    def _prepare_for(self, data: torch.Tensor) -> torch.Tensor:
        return super()._prepare_for(data).to(self.dtype)

    def read(self) -> torch.Tensor:
        data = self.data.float() if self.dtype == FP8 else self.data
        unset = data.isnan() if data.is_floating_point() else data == _UNSET[data.dtype]
        if data.numel() and unset.all():
            raise ArgumentError(
                f"{self.label} was never set; assign its .value, "
                "or make the layer with glulam.quantize_model"
            )
        wrong = unset if data.dtype == torch.uint8 else ~(data.isfinite() & (data > 0))
        if self.bounds:
            wrong = ~(data.isfinite() & (data >= self.bounds[0]) & (data <= self.bounds[1]))
        if wrong.any():
            raise ArgumentError(
                f"{self.label} must be {self.requirement}, but holds {data[wrong][0].item()}"
            )
        self.verified = True
        return self

    def checked(self) -> torch.Tensor:
        """The scale for an eager call. Only the first checks it, since that waits for the GPU."""
        return self if torch.compiler.is_compiling() or self.verified else self.read()

    def _converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        moved = _moved(self.data, convert)
        if not moved.is_meta and (self.is_meta or not _equal(moved, self.data)):
            self.verified = False
            _fill_unset(moved)  # `to_empty` leaves bytes that could pass for a scale
        return moved


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(*(x.cpu().float() if x.dtype == FP8 else x.cpu() for x in (a, b)))


_UNSET = {torch.uint8: NAN_BYTE, torch.int32: -1}


def _fill_unset(data: torch.Tensor) -> torch.Tensor:
    return data.fill_(_UNSET.get(data.dtype, math.nan))


def check_finite(name: str, weight: torch.Tensor) -> None:
    if weight.is_meta or not torch.stack(weight.detach().aminmax()).isfinite().all():
        fault = "is on the meta device" if weight.is_meta else "is not finite"
        raise ArgumentError(f"the weight of {name} {fault}; load real weights")
