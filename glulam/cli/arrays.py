"""A command's tensors: one in a .npy or a .safetensors file, or a random one."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch

from glulam.dtypes import FLOATS, as_tensor, dtype_name
from glulam.errors import ArgumentError, require
from glulam.hf.inputs import rounded

_MOST_RANDOM_TOKENS, _MOST_RANDOM_VALUES = 2**20, 2**31


def check_name(path: Path) -> None:
    """Refuse a file that could be neither read nor written."""
    if path.suffix not in (".npy", ".safetensors"):
        raise ArgumentError(f"{path} must end in .npy or .safetensors")
    if not path.parent.is_dir():
        raise ArgumentError(f"there is no folder {path.parent} for {path.name}")


def read_input(path: Path, dtype: torch.dtype) -> torch.Tensor:
    """The file's only tensor, or the one named "x". Floats are rounded to a float `dtype`."""
    check_name(path)
    if not path.is_file():
        raise ArgumentError(f"there is no file {path}")
    try:
        if path.suffix == ".npy":
            tensors = {"x": as_tensor(np.load(path, allow_pickle=False))}
        else:
            tensors = require("safetensors.torch", "reading a tensor").load_file(path)
    except Exception as error:  # each library has several kinds for a damaged file
        raise ArgumentError(f"{path} is not a {path.suffix} file of numbers: {error}") from error
    if len(tensors) != 1 and "x" not in tensors:
        raise ArgumentError(f'{path} holds {sorted(tensors)}; save one tensor, or name it "x"')
    x: torch.Tensor = tensors["x"] if "x" in tensors else tensors.popitem()[1]
    if x.dtype != dtype and not (x.dtype in FLOATS and dtype in FLOATS):
        raise ArgumentError(f"{path} holds {dtype_name(x.dtype)}, not {dtype_name(dtype)}")
    return rounded(x, dtype, str(path))


def random_input(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    if math.prod(shape[:-1]) > _MOST_RANDOM_TOKENS or math.prod(shape) > _MOST_RANDOM_VALUES:
        raise ArgumentError(
            f"a random input has at most {_MOST_RANDOM_TOKENS:,} tokens and "
            f"{_MOST_RANDOM_VALUES:,} values, not the shape {shape}; lower --tokens"
        )
    return torch.randn(shape, generator=generator)


def write_tensor(path: Path, name: str, tensor: torch.Tensor) -> None:
    """numpy has no bfloat16, so a .npy file gets the same values in float32."""
    tensor = tensor.cpu().contiguous()
    if path.suffix == ".npy":
        np.save(path, (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())
    else:
        path.write_bytes(require("safetensors.torch", "writing a tensor").save({name: tensor}))
