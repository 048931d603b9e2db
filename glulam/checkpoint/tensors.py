"""Tensors that stay in their safetensors files until a part of them is asked for."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import overload

import torch

from glulam.checkpoint.files import Files
from glulam.dtypes import FP8, dtype_name
from glulam.errors import CheckpointError, require

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": FP8,
    "F8_E8M0": torch.uint8,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
_TYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. Slicing it reads those bytes and no others.

    safetensors' own slices map the file, and a slice of columns then touches every page, so that
    each rank's resident memory would grow by the whole tensor. What is read must be
    within the range of `cast_to`, if the reader is going to convert it.
    """

    name: str
    path: Path
    offset: int
    type_name: str
    shape: tuple[int, ...]
    transposed: bool = False
    cast_to: torch.dtype | None = None

    @property
    def dtype(self) -> torch.dtype:
        if self.type_name not in _DTYPES:
            raise CheckpointError(f"{self.name} is {self.type_name}, which glulam does not read")
        return _DTYPES[self.type_name]

    def t(self) -> Stored:
        return replace(self, shape=self.shape[::-1], transposed=not self.transposed)

    @overload
    def __getitem__(self, index: int) -> Stored: ...
    @overload
    def __getitem__(self, index: slice | tuple[slice, ...]) -> torch.Tensor: ...
    def __getitem__(self, index: int | slice | tuple[slice, ...]) -> Stored | torch.Tensor:
        """A number picks an entry of the first axis, such as an expert, and reads nothing."""
        if isinstance(index, int):
            return replace(self._entry(index), name=f"{self.name}[{index}]", shape=self.shape[1:])
        cuts = (*(index if isinstance(index, tuple) else (index,)), slice(None))
        if self.transposed:
            return self.t()[cuts[1], cuts[0]].t().contiguous()
        if len(self.shape) == 2:
            return self._read(range(self.shape[0])[cuts[0]], range(self.shape[1])[cuts[1]])
        flat = replace(self, shape=(1, math.prod(self.shape)))[:].view(self.shape)
        return flat[index] if self.shape else flat

    def _entry(self, index: int) -> Stored:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, offset=self.offset + index * size)

    def _read(self, rows: range, columns: range) -> torch.Tensor:
        part = self._copy(rows, columns)
        if part.numel() == 0:
            return part
        if self.cast_to and torch.finfo(self.cast_to).max < torch.finfo(self.dtype).max:
            largest = part.nan_to_num(0, 0, 0).abs_().max()
            if largest.to(self.cast_to).isinf():
                raise CheckpointError(
                    f"{self.name} reaches {largest.item():.6g}, which {dtype_name(self.cast_to)} "
                    f"cannot hold; load it with dtype={dtype_name(self.dtype)!r}"
                )
        return part

    def _copy(self, rows: range, columns: range) -> torch.Tensor:
        part = torch.empty((len(rows), len(columns)), dtype=self.dtype, device="cpu")
        if part.numel() == 0:
            return part
        width, buffer = self.shape[1], part.view(torch.uint8).numpy()
        runs = buffer.reshape(1, -1) if len(columns) == width else buffer
        with self.path.open("rb") as file:
            for row, run in zip(rows, runs, strict=False):
                file.seek(self.offset + (row * width + columns.start) * part.itemsize)
                if file.readinto(run) != len(run):
                    raise CheckpointError(f"{self.path} ends inside {self.name}")
        return part


@dataclass(frozen=True)
class InMemory(Stored):
    """A tensor that is in no file. A slice of it is a copy, on its device."""

    data: torch.Tensor = field(kw_only=True)

    @classmethod
    def of(cls, name: str, data: torch.Tensor) -> InMemory:
        type_name = _TYPE_NAMES.get(data.dtype, dtype_name(data.dtype))
        return cls(name, Path(), 0, type_name, tuple(data.shape), data=data)

    def _entry(self, index: int) -> Stored:
        return replace(self, data=self.data.reshape(self.shape)[index])

    def _copy(self, rows: range, columns: range) -> torch.Tensor:
        part = self.data.reshape(self.shape)[rows.start : rows.stop, columns.start : columns.stop]
        return part.clone(memory_format=torch.contiguous_format)


def read_header(path: Path) -> dict[str, Stored]:
    """The tensors of one file, after safetensors has checked that it is whole."""
    safetensors = require("safetensors", "reading a checkpoint")
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}); fetch or save it again"
        ) from None
    header.pop("__metadata__", None)
    return {
        name: Stored(name, path, 8 + length + x["data_offsets"][0], x["dtype"], tuple(x["shape"]))
        for name, x in header.items()
    }


class Tensors(Mapping[str, Stored]):
    """A Hugging Face checkpoint's tensors. A file is fetched when one of its own is looked up."""

    def __init__(self, files: Files, other_name: Callable[[], str | None] = lambda: None) -> None:
        """`other_name` is asked for the one file of weights if there is none of a usual name."""
        self._files = files
        self._headers: dict[str, dict[str, Stored]] = {}
        if files.find(WEIGHTS):
            self._homes = dict.fromkeys(self._header(WEIGHTS), WEIGHTS)
        elif files.find(INDEX):
            self._homes = _weight_map(files)
        elif (name := other_name()) and files.find(name):
            self._homes = dict.fromkeys(self._header(name), name)
        else:
            raise files.missing(
                f"{WEIGHTS} or {INDEX}",
                "pickled weights (pytorch_model.bin, .pt) can run code and are never loaded, so "
                "save the model as safetensors",
            )

    def _header(self, file: str) -> dict[str, Stored]:
        if file not in self._headers:
            self._headers[file] = read_header(self._files.path(file))
        return self._headers[file]

    def __getitem__(self, name: str) -> Stored:
        header = self._header(self._homes[name])
        if name not in header:
            raise CheckpointError(f"{name} is missing from {self._homes[name]}, despite {INDEX}")
        return header[name]

    def __contains__(self, name: object) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


def _weight_map(files: Files) -> dict[str, str]:
    homes = files.config(INDEX).get("weight_map")
    if not isinstance(homes, dict):
        raise CheckpointError(f"{INDEX} has no weight_map")
    for file in homes.values():
        if (
            not isinstance(file, str)
            or PurePath(file).is_absolute()
            or ".." in PurePath(file).parts
        ):
            raise CheckpointError(f"{INDEX} names {file!r}, which is not a file of this checkpoint")
    return homes
