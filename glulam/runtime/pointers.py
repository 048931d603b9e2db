"""A buffer that is given by its address, as a torch tensor over the same memory."""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace

import torch

from glulam.errors import ArgumentError
from glulam.graph.shapes import Spec

_MEMORY_TYPE, _DEVICE_ORDINAL, _DEVICE_MEMORY = 2, 9, 2  # from the CUDA driver's cuda.h


def tensor_at(name: str, address: int, spec: Spec) -> torch.Tensor:
    """The contiguous, non-empty tensor at `address`, in host or GPU memory."""
    size = math.prod(spec.shape) * spec.dtype.itemsize
    if address <= 0 or not size:
        raise ArgumentError(
            f"the address {address} cannot hold {name}, which is {spec}; pass a torch tensor"
        )
    if _attribute(address, _MEMORY_TYPE) == _DEVICE_MEMORY:
        interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 2}
        gpu = torch.device("cuda", _attribute(address, _DEVICE_ORDINAL))
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=gpu)
    else:
        raw = torch.frombuffer((ctypes.c_ubyte * size).from_address(address), dtype=torch.uint8)
    return raw.view(spec.dtype).view(spec.shape)


def _attribute(address: int, attribute: int) -> int:
    """What the CUDA driver knows of an address; -1 for memory that is not CUDA's."""
    value = ctypes.c_int(-1)
    if torch.cuda.is_available():
        query = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
        query(ctypes.byref(value), attribute, ctypes.c_uint64(address))
    return value.value
