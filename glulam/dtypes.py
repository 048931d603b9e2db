"""Data types and array data, however the caller spells them, as torch's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch

from glulam.errors import ArgumentError, unknown

DTypeLike: TypeAlias = Any
"""A name such as "float16", or a torch, numpy or TensorRT dtype. None means float32."""

FP8 = torch.float8_e4m3fn
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float64": torch.float64,
    "fp8": FP8,
    "int8": torch.int8,
    "uint8": torch.uint8,
    "int32": torch.int32,
    "int64": torch.int64,
    "bool": torch.bool,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIASES = {"float8_e4m3fn": "fp8", "float8": "fp8"}

TENSORRT_NAMES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    FP8: "FP8",
    torch.int8: "INT8",
    torch.uint8: "UINT8",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.bool: "BOOL",
}
_FROM_TENSORRT = {name: _NAMES[dtype] for dtype, name in TENSORRT_NAMES.items()}


def as_dtype(spec: DTypeLike) -> torch.dtype:
    """The torch dtype that `spec` stands for."""
    if spec is None:
        return torch.float32
    if isinstance(spec, np.dtype):  # TensorRT-LLM keeps bfloat16 and FP8 as tagged raw bytes
        name = spec.metadata.get("dtype", spec.name) if spec.metadata else spec.name
    elif isinstance(spec, type):
        name = spec.__name__
    elif type(spec).__name__ == "DataType":
        name = _FROM_TENSORRT.get(spec.name, spec.name)
    else:
        name = str(spec).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in DTYPES:
        raise unknown("dtype", spec, DTYPES)
    return DTYPES[name]


def as_float_dtype(spec: DTypeLike) -> torch.dtype:
    """Like `as_dtype`, for the precision in which a layer works."""
    dtype = as_dtype(spec)
    if dtype not in FLOATS:
        raise ArgumentError(
            f"dtype must be float32, float16 or bfloat16, not {dtype_name(dtype)}; "
            "choose 8-bit weights with quant_mode"
        )
    return dtype


def dtype_name(dtype: torch.dtype) -> str:
    """The short name of a dtype, for messages and files."""
    return _NAMES.get(dtype) or str(dtype).removeprefix("torch.")


def as_tensor(data: Any) -> torch.Tensor:
    """Torch, numpy or Python data as a torch tensor, which may share its memory."""
    if isinstance(data, torch.Tensor):
        return data.detach()
    array = np.require(data, requirements=["C", "W"])
    if min(array.strides, default=0) < 0:  # numpy calls a reversed axis of length 1 contiguous
        array = array.copy()
    dtype = as_dtype(array.dtype)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which elementwise arithmetic on `dtype` is done before it is rounded once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def in_dtype(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`x.to(dtype)`, which takes microseconds even where it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def wide_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x [..., in] times weight [out, in] transposed, with the sums left in float32."""
    if not x.is_cuda or x.itemsize != 2 or x.dtype != weight.dtype:
        return x.float() @ weight.float().T
    rows = torch.mm(x.reshape(-1, x.shape[-1]), weight.T, out_dtype=torch.float32)
    return rows.view(*x.shape[:-1], len(weight))


def together(values: Iterable[Any]) -> list[Any]:
    """These values, with the CPU's tensors moved to any other device that one of them is on."""
    values = list(values)
    devices = [x.device for x in values if isinstance(x, torch.Tensor) and not x.is_cpu]
    return [x.to(devices[0]) if devices and getattr(x, "is_cpu", False) else x for x in values]
