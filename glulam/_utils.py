"""The helpers that TensorRT-LLM's programs import from `_utils`. Each takes any kind of dtype."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from glulam.arrays import TAGGED, np_bfloat16, np_float8, torch_to_numpy
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.api import str_dtype_to_trt
from glulam.distributed.mpi import exchange, mpi_rank, mpi_world_size
from glulam.dtypes import DTypeLike, as_dtype, as_tensor, dtype_name
from glulam.errors import ArgumentError, whole_number

__all__ = [
    "bf16_array",
    "dim_resolve_negative",
    "dims_array",
    "fp16_array",
    "fp32_array",
    "int32_array",
    "int64_array",
    "mpi_barrier",
    "mpi_rank",
    "mpi_world_size",
    "np_bfloat16",
    "np_dtype_to_trt",
    "np_float8",
    "numpy_to_dtype",
    "numpy_to_torch",
    "pad_vocab_size",
    "release_gc",
    "set_obj_attrs",
    "str_dtype_to_np",
    "str_dtype_to_torch",
    "str_dtype_to_trt",
    "torch_dtype_to_np",
    "torch_dtype_to_str",
    "torch_dtype_to_trt",
    "torch_to_numpy",
    "trt_dtype_to_np",
    "trt_dtype_to_str",
    "trt_dtype_to_torch",
    "trt_version",
]

fp16_array = partial(np.array, dtype=np.float16)
fp32_array = partial(np.array, dtype=np.float32)
int32_array = partial(np.array, dtype=np.int32)
int64_array = dims_array = partial(np.array, dtype=np.int64)


def numpy_to_dtype(x: Any, dtype: DTypeLike) -> Any:
    """The values of `x` as an array of `dtype`, which may be a tagged one."""
    return torch_to_numpy(as_tensor(x).to(as_dtype(dtype)))


bf16_array = partial(numpy_to_dtype, dtype="bfloat16")


def str_dtype_to_np(dtype: DTypeLike) -> Any:
    """A numpy scalar type, or the tagged dtype of bfloat16 or FP8."""
    dtype = as_dtype(dtype)
    return TAGGED[dtype] if dtype in TAGGED else np.dtype(dtype_name(dtype)).type


def trt_dtype_to_str(dtype: DTypeLike) -> str:
    return dtype_name(as_dtype(dtype))


def pad_vocab_size(vocab_size: int, tp_size: int) -> int:
    """The next multiple of `tp_size`."""
    return vocab_size + -vocab_size % whole_number("tp_size", tp_size)


def dim_resolve_negative(dim: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    """One axis or several, as a tuple that counts from the first."""
    dims = dim if isinstance(dim, Sequence) else [dim]
    return tuple(whole_number("dim", d, ndim - 1, -ndim) % ndim for d in dims)


def set_obj_attrs(obj: Any, attrs: Mapping[str, Any] | None) -> None:
    """Give `obj` attributes that it does not have yet."""
    for name, value in (attrs or {}).items():
        if hasattr(obj, name):
            raise ArgumentError(f"this {type(obj).__name__} already has an attribute {name}")
        setattr(obj, name, value)


def mpi_barrier() -> None:
    """Wait until every rank of the job is here."""
    if mpi_world_size() > 1:
        exchange(tuple(range(mpi_world_size())), "a barrier", None)


def release_gc() -> None:
    """Free what nothing refers to, and hand torch's spare GPU memory back."""
    gc.collect()
    torch.cuda.empty_cache()


def trt_version() -> str:
    return api.library().__version__


torch_dtype_to_np = trt_dtype_to_np = str_dtype_to_np
torch_dtype_to_str = trt_dtype_to_str
str_dtype_to_torch = trt_dtype_to_torch = as_dtype
np_dtype_to_trt = torch_dtype_to_trt = str_dtype_to_trt
numpy_to_torch = as_tensor
