"""The linears of a Hugging Face checkpoint: the scheme of each, and its tensors in our form."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import torch

from glulam import logger
from glulam.checkpoint.assemble import claim
from glulam.checkpoint.config import Config, section
from glulam.checkpoint.files import Files
from glulam.checkpoint.packings import GPTQ
from glulam.checkpoint.quantized import (
    GPTQ_CONFIG,
    MODELOPT_CONFIG,
    Quantization,
    modelopt,
    quantization_of,
)
from glulam.checkpoint.recoded import as_scale, unpacked
from glulam.checkpoint.tensors import Stored, Tensors
from glulam.dtypes import DTYPES, FLOATS
from glulam.errors import CheckpointError
from glulam.layers.linear import ColumnLinear
from glulam.layers.sharded import INPUT_SCALE, PRE_QUANT_SCALE, WEIGHT_SCALE
from glulam.layers.weights import Stacked
from glulam.models.config import by_row
from glulam.quantization.formats import Quantized, with_row_scales
from glulam.quantization.schemes import SCHEMES, Scheme

_MATRIX = re.compile(r"(\.weight|_proj)$")
_ROUTER = re.compile(r"[._](gate|router|router\.layer)\.weight$")


@dataclass(frozen=True)
class Linears:
    """All of a checkpoint's `tensors`, and what its config says of their `quantization`."""

    tensors: Mapping[str, Stored]
    quantization: Quantization

    @classmethod
    def in_files(cls, files: Files, config: Config) -> Linears:
        quantization = quantization_of(config)  # which may refuse before any weight is fetched
        tensors = Tensors(files, lambda: _gptq_file(files, config))
        unexplained = not quantization.targets and any("scale" in name for name in tensors)
        if unexplained and files.find(MODELOPT_CONFIG):
            quantization = modelopt(files.config(MODELOPT_CONFIG))
        elif unexplained or quantization.packing in GPTQ.values():
            quantization = quantization_of({"quantization_config": _gptq_settings(files, config)})
        if quantization.has_fp4_inputs:
            logger.warning(
                "%s also quantizes inputs to FP4, and runs weight-only here: inputs stay floats",
                files.name,
            )
        return cls(tensors, quantization)

    def names(self, path: str) -> dict[str, str]:
        """The names of a layer's tensors, by parameter."""

        def present(*leaves: str) -> str:
            names = [f"{path}.{leaf}" for leaf in leaves]
            return next((name for name in names if name in self.tensors), names[0])

        return {
            "weight": present("weight"),
            "bias": present("bias"),
            "sinks": present("sinks"),
            WEIGHT_SCALE: present(*self.quantization.scale_names),
            INPUT_SCALE: present(*self.quantization.input_scale_names),
        } | {ours: present(x) for ours, x in self.quantization.leaves.items() if ours != "weight"}

    def has_scale(self, path: str) -> bool:
        """Whether it has a weight's scale, or packed codes that need one."""
        packed = self.quantization.leaves.get("weight")
        return self.names(path)[WEIGHT_SCALE] in self.tensors or f"{path}.{packed}" in self.tensors

    def find(self, path: str, transposed: bool, unclaimed: dict[str, Stored]) -> Scheme | None:
        """Put a linear's tensors into `unclaimed`, still unread, and give its scheme."""
        cls = "Conv1D" if transposed else "Linear"
        scheme = self.quantization.scheme(path, cls, self.has_scale(path))
        packing = self.quantization.packing if scheme and scheme.is_packed else None
        transposed = transposed and not (packing and packing.turns_weights)
        if scheme and transposed and scheme.name != "fp8":
            raise CheckpointError(f"{path} is stored [in, out], so its scales could lie either way")
        for name in filter(operator.methodcaller("startswith", f"{path}."), self.tensors):
            stored = self.tensors[name]
            unclaimed[name] = stored.t() if transposed and len(stored.shape) == 2 else stored
        if scheme and packing:
            return packing.adapt(scheme, path, unclaimed)
        return scheme and self._adapt(scheme, self.names(path), unclaimed)

    def claim(
        self,
        paths: Sequence[str],
        rows: Sequence[int],
        layer: Any,
        transposed: bool,
        unclaimed: dict[str, Stored],
    ) -> tuple[list[dict[str, Stored]], Scheme | None]:
        """The tensors and the scheme of the linears, of so many `rows`, that make up `layer`."""
        scheme, *others = (self.find(path, transposed, unclaimed) for path in paths)
        if any(other != scheme for other in others):
            found = ", ".join(map(_described, (scheme, *others)))
            raise CheckpointError(f"{', '.join(paths)} need one scheme, but are in {found}")
        columns, kind = layer.whole_shape[1], (layer.bias is not None, layer.dtype, scheme)
        each = zip(paths, rows, strict=True)
        return [claim(_like(columns, n, *kind), self.names(x), unclaimed) for x, n in each], scheme

    def _adapt(
        self, scheme: Scheme, names: dict[str, str], stored: dict[str, Stored]
    ) -> Scheme | None:
        """Put a linear's tensors in our form, and give the scheme that they turn out to have."""
        packing = f"{names['weight']}_packed", f"{names['weight']}_shape"
        if all(name in stored for name in packing) and names["weight"] not in stored:
            stored[names["weight"]] = unpacked(*map(stored.pop, packing))
        weight, scale = stored.get(names["weight"]), stored.get(names[WEIGHT_SCALE])
        if weight is None or scale is None or len(weight.shape) != 2:
            return scheme
        if self.quantization.by_transformers and scheme.weight.columns:
            block = scheme.weight.rows or 1, scheme.weight.columns
            if weight.dtype in FLOATS and any(map(operator.mod, weight.shape, block)):
                del stored[names[WEIGHT_SCALE]]  # transformers skipped the weight, and never set it
                return None
            if math.prod(scale.shape) == 1 and any(map(operator.gt, weight.shape, block)):
                scheme = SCHEMES["fp8_rowwise"]  # the weight has one scale, and each token its own
        stored[names[WEIGHT_SCALE]] = as_scale(scale, scheme.weight, weight.shape[0])
        return scheme


def _gptq_settings(files: Files, config: Config) -> Config:
    """They may be in the config, in a file of their own, or some in each."""
    own = {"quant_method": "gptq"} | files.config(GPTQ_CONFIG) if files.find(GPTQ_CONFIG) else {}
    return own | section(config, "quantization_config")


def _gptq_file(files: Files, config: Config) -> str | None:
    """auto-gptq's name for its file of weights."""
    if (settings := _gptq_settings(files, config)).get("quant_method") != "gptq":
        return None
    usual = f"gptq_model-{settings.get('bits', 4)}bit-{settings.get('group_size', 128)}g"
    return PurePath(f"{settings.get('model_file_base_name', usual)}.safetensors").name


def _described(scheme: Scheme | None) -> str:
    return "floats" if scheme is None else str(scheme) if scheme.is_packed else scheme.name


@functools.lru_cache(16)
def _like(inputs: int, outputs: int, bias: bool, dtype: torch.dtype, scheme: Any) -> ColumnLinear:
    """An empty linear to check tensors against. A model may have tens of thousands alike."""
    with torch.device("meta"):
        return ColumnLinear(inputs, outputs, bias, dtype, quant_mode=scheme)


def stacked_scheme(parts: list[dict[str, Stored]], scheme: Scheme | None) -> Scheme | None:
    """The scheme of these linears once they are joined into one.

    If a block of scales would then span two of them, every row gets scales of its own.
    """
    if scheme is None:
        return None
    rows = scheme.weight.rows
    crosses = any(rows is None or part["weight"].shape[0] % rows for part in parts[:-1])
    return by_row(scheme) if crosses else scheme


def stack(
    parts: list[dict[str, Stored]], scheme: Scheme | None, merging: bool = True
) -> tuple[dict[str, Any], Scheme | None]:
    """Linears of one input as one linear, and its `stacked_scheme`. No weight changes its value.

    With `merging`, weights that have the same single scale keep it, and so their scheme.
    """
    if len(parts) == 1:
        return parts[0], scheme
    weights = [part["weight"] for part in parts]
    tensors: dict[str, Any] = {"weight": Stacked(weights)}
    small = {name: [part[name][:] for part in parts] for name in parts[0] if name != "weight"}
    for name in small.keys() & {"bias", "zero_points", "global_scale"}:
        tensors[name] = torch.cat(small[name])
    for name in small.keys() & {"group_index", PRE_QUANT_SCALE}:
        tensors[name], *others = small[name]
        if not all(map(tensors[name].equal, others)):
            differing = ", ".join(part[name].name for part in parts)
            raise CheckpointError(f"{differing} must be equal, as their linears become one")
    if INPUT_SCALE in small:
        tensors[INPUT_SCALE] = torch.stack(small[INPUT_SCALE]).amax(0)
    if scheme is None:
        return tensors, None
    if len({weight.dtype for weight in weights}) > 1:
        raise CheckpointError(f"{', '.join(x.name for x in weights)} must have one dtype")
    scales, format = small[WEIGHT_SCALE], scheme.weight
    if merging and format.rows is None and all(scale == scales[0] for scale in scales):
        return tensors | {WEIGHT_SCALE: scales[0]}, scheme
    if (stacked := stacked_scheme(parts, scheme)) != scheme:
        codes = (torch.empty(weight.shape, device="meta") for weight in weights)
        pairs = zip(codes, scales, strict=True)
        scales = [with_row_scales(Quantized(*x, format)).scale for x in pairs]
    return tensors | {WEIGHT_SCALE: torch.cat(scales)}, stacked


def float_dtype(stored: Mapping[str, Stored], config: Config) -> torch.dtype:
    """The dtype of the float matrices: float32 if they differ, and the config's if there are none.

    Routers do not count, since many narrower models keep theirs in float32.
    """
    weights = (x for name, x in stored.items() if _MATRIX.search(name) and not _ROUTER.search(name))
    if kept := {x.dtype for x in weights if len(x.shape) > 1} & set(FLOATS):
        return kept.pop() if len(kept) == 1 else torch.float32
    named = config.get("dtype", config.get("torch_dtype"))
    dtype = DTYPES.get(str(named).removeprefix("torch."))
    return dtype if dtype is not None and dtype in FLOATS else torch.float32
