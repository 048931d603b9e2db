"""The helpers that TensorRT-LLM's tests import from `_utils`. Each takes any kind of dtype."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.api import str_dtype_to_trt
from glulam.distributed.mpi import mpi_rank, mpi_world_size
from glulam.dtypes import FP8, DTypeLike, as_dtype, as_tensor, dtype_name

__all__ = [
    "fp16_array",
    "fp32_array",
    "int32_array",
    "mpi_rank",
    "mpi_world_size",
    "np_bfloat16",
    "np_dtype_to_trt",
    "np_float8",
    "numpy_to_torch",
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

# numpy has neither of these types, so their values travel as raw bytes with a tag.
np_bfloat16 = np.dtype("V2", metadata={"dtype": "bfloat16"})
np_float8 = np.dtype("V1", metadata={"dtype": "float8"})
_TAGGED = {torch.bfloat16: np_bfloat16, FP8: np_float8}

fp16_array = partial(np.array, dtype=np.float16)
fp32_array = partial(np.array, dtype=np.float32)
int32_array = partial(np.array, dtype=np.int32)


def str_dtype_to_np(dtype: DTypeLike) -> Any:
    """A numpy scalar type, or the tagged dtype of bfloat16 or FP8."""
    dtype = as_dtype(dtype)
    return _TAGGED[dtype] if dtype in _TAGGED else np.dtype(dtype_name(dtype)).type


def trt_dtype_to_str(dtype: DTypeLike) -> str:
    return dtype_name(as_dtype(dtype))


def torch_to_numpy(x: torch.Tensor) -> Any:
    """The same bits as a numpy array on the CPU."""
    x = x.detach().cpu()
    if x.dtype not in _TAGGED:
        return x.numpy()
    return x.view(torch.int8 if x.dtype == FP8 else torch.int16).numpy().view(_TAGGED[x.dtype])


def trt_version() -> str:
    return api.library().__version__


torch_dtype_to_np = trt_dtype_to_np = str_dtype_to_np
torch_dtype_to_str = trt_dtype_to_str
str_dtype_to_torch = trt_dtype_to_torch = as_dtype
np_dtype_to_trt = torch_dtype_to_trt = str_dtype_to_trt
numpy_to_torch = as_tensor
