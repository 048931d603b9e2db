"""The tensors in which each quantizer stores a 4-bit linear, as the parameters of ours."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from glulam.checkpoint.assemble import refuse_unclaimed
from glulam.checkpoint.nibbles import Words
from glulam.checkpoint.tensors import InMemory, Stored
from glulam.errors import CheckpointError
from glulam.layers.sharded import PRE_QUANT_SCALE, WEIGHT_SCALE
from glulam.quantization.packed import MIDDLE
from glulam.quantization.schemes import Scheme

_ALONG_INPUTS, _ALONG_OUTPUTS = Words(torch.int32, 1), Words(torch.int32, 0)


@dataclass(frozen=True)
class Packing:
    """`leaves` are the quantizer's names for our parameters, and `read` puts them in our form.

    One that `turns_weights` stores a layer that is [in, out] in floats as it does any other.
    """

    leaves: dict[str, str]
    read: Callable[[_Linear], None]
    turns_weights: bool = False

    def adapt(self, scheme: Scheme, path: str, stored: dict[str, Stored]) -> Scheme:
        """Recode a linear's tensors in `stored`, and give the scheme that they turn out to have."""
        linear = _Linear(scheme, path, self.leaves, stored)
        self.read(linear)
        return linear.scheme


@dataclass
class _Linear:
    """One linear's entries in `stored`, by our parameter's name or else by their own."""

    scheme: Scheme
    path: str
    leaves: dict[str, str]
    stored: dict[str, Stored]

    def _name(self, key: str) -> str:
        return f"{self.path}.{self.leaves.get(key, key)}"

    def __contains__(self, key: str) -> bool:
        return self._name(key) in self.stored

    def pop(self, key: str) -> Stored:
        if key not in self:
            raise CheckpointError(f"the tensor {self._name(key)} is missing")
        return self.stored.pop(self._name(key))

    def put(self, key: str, tensor: Stored) -> None:
        name = f"{self.path}.weight" if key == "weight" else self._name(key)
        refuse_unclaimed([name] * (name in self.stored), self.path)
        self.stored[name] = tensor

    def drop(self, key: str) -> None:
        self.stored.pop(self._name(key), None)

    def put_zero_points(self, words: Words, shape: tuple[int, int]) -> None:
        """Keep the zero points if the config is asymmetric, or if any of them is not 8."""
        groups = -(-shape[1] // (self.scheme.weight.columns or shape[1] or 1))
        zeros = words.as_bytes(self.pop("zero_points"), (shape[0], groups), 1)
        if self.scheme.options["zero_points"] or (zeros[:] != MIDDLE).any():
            self.scheme = self.scheme.varied(zero_points=True)
            self.put("zero_points", zeros)

    def put_order(self, columns: int) -> None:
        """Keep each column's group if the config has an order, or if the columns are out of order.

        A -1 among them means that the order was never set.
        """
        ordered = self.scheme.options["ordered"]
        if not (ordered or "group_index" in self):
            return
        stored, size = self.pop("group_index"), self.scheme.weight.columns or columns
        if stored.shape != (columns,) or stored.dtype not in (torch.int32, torch.int64):
            raise CheckpointError(
                f"{stored.name} must have an integer for each of {columns} inputs"
            )
        index, plain = stored[:], torch.arange(columns, device="cpu") // size
        index = plain if (index == -1).any() else index
        if not ((index >= 0) & (index <= plain[-1:])).all():
            raise CheckpointError(f"{stored.name} must be from 0 to {(columns - 1) // size}")
        if ordered or not torch.equal(index.long(), plain):
            self.scheme = self.scheme.varied(ordered=True)
            self.put("group_index", InMemory.of(stored.name, index.int()))

    def put_global_scale(self, rows: int) -> None:
        """Repeat the one global scale for each row, so that linears can be joined."""
        stored = self.pop("global_scale")
        if math.prod(stored.shape) != 1:
            raise CheckpointError(f"{stored.name} must be one number, not {list(stored.shape)}")
        self.put("global_scale", InMemory.of(stored.name, stored[:].reshape(1, 1).expand(rows, 1)))


def _in_words(codes: Words, zeros: Words, linear: _Linear) -> None:
    """GPTQ and AWQ, whose tensors are all transposed."""
    weight, scale = linear.pop("weight"), linear.pop(WEIGHT_SCALE)
    rows, columns = codes.shape_of(weight)
    linear.put("weight", codes.as_bytes(weight, (rows, columns), 2))
    linear.put(WEIGHT_SCALE, scale.t() if len(scale.shape) == 2 else scale)
    linear.put_zero_points(zeros, (rows, columns))
    linear.put_order(columns)


def _compressed_tensors(linear: _Linear) -> None:
    weight = linear.pop("weight")
    if "zero_points" in linear.scheme.options:
        sizes = linear.pop("weight_shape")
        if sizes.shape != (2,):
            raise CheckpointError(f"{sizes.name} must hold two sizes, not {list(sizes.shape)}")
        rows, columns = sizes[:].long().tolist()
        weight = _ALONG_INPUTS.as_bytes(weight, (rows, columns), 2)
        if linear.scheme.options["zero_points"]:
            linear.put_zero_points(_ALONG_OUTPUTS, (rows, columns))
        linear.put_order(columns)
    elif "global_divides" in linear.scheme.options:
        linear.put_global_scale(math.prod(weight.shape[:1]))
    linear.put("weight", weight)
    linear.drop("input_global_scale")


def _modelopt(linear: _Linear) -> None:
    weight = linear.pop("weight")
    if "zero_points" in linear.scheme.options:
        words = Words(torch.uint8, 0, twos_complement=True)
        weight = words.as_bytes(weight, words.shape_of(weight), 2)
    else:
        linear.put_global_scale(math.prod(weight.shape[:1]))
        linear.drop("input_scale")
    linear.put("weight", weight)
    linear.scheme = linear.scheme.varied(pre_quant_scale=PRE_QUANT_SCALE in linear)


def _blocks(linear: _Linear) -> None:
    weight = linear.pop("weight")
    if weight.shape[2:] != (16,):
        raise CheckpointError(f"{weight.name} is {list(weight.shape)}, not in blocks of 16 bytes")
    linear.put("weight", replace(weight, shape=(weight.shape[0], 16 * weight.shape[1])))


def _gptq(added: int) -> Packing:
    codes = replace(_ALONG_INPUTS, transposed=True)
    zeros = replace(_ALONG_OUTPUTS, transposed=True, added=added)
    return Packing(_GPTQ_LEAVES | {"group_index": "g_idx"}, partial(_in_words, codes, zeros), True)


_GPTQ_LEAVES = {"weight": "qweight", WEIGHT_SCALE: "scales", "zero_points": "qzeros"}
_AWQ_WORDS = Words(torch.int32, 0, transposed=True, places=(0, 4, 1, 5, 2, 6, 3, 7))

GPTQ = {"gptq": _gptq(0x11111111), "gptq_v2": _gptq(0)}
"""By `checkpoint_format`. The first stores each zero point less 1."""

AWQ = Packing(_GPTQ_LEAVES, partial(_in_words, _AWQ_WORDS, _AWQ_WORDS), True)
GPT_OSS = Packing({"weight": "blocks", WEIGHT_SCALE: "scales"}, _blocks, True)
MODELOPT = Packing(
    {"global_scale": "weight_scale_2", PRE_QUANT_SCALE: "pre_quant_scale"}, _modelopt
)
COMPRESSED_TENSORS = Packing(
    {
        "weight": "weight_packed",
        "zero_points": "weight_zero_point",
        "group_index": "weight_g_idx",
        "global_scale": "weight_global_scale",
    },
    _compressed_tensors,
)
