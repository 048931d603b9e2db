"""What MLPs and whole models share of a TensorRT-LLM checkpoint: its rank files and their names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from glulam.checkpoint import smooth_quant
from glulam.checkpoint.assemble import (
    claim,
    fill,
    fill_from_whole,
    is_linear,
    own_tensors,
    scheme_of,
)
from glulam.checkpoint.config import MOST_RANKS, Config, describing, section, size_in
from glulam.checkpoint.files import Files
from glulam.checkpoint.quantized import Quantization, patterns_in
from glulam.checkpoint.tensors import Stored, read_header
from glulam.dtypes import FP8
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers.sharded import SMOOTHER, WEIGHT_SCALE
from glulam.layers.weights import Stacked
from glulam.mapping import Mapping
from glulam.models.config import OUR_KEYS, QuantConfig
from glulam.quantization.schemes import by_algo

PRODUCER = "glulam"
MODEL, MLPS, TOKENIZER = "model", "mlps", "tokenizer_files"
"""The keys that a whole model adds to the config's `producer`: its class, the settings of its MLPs
if `load_mlp` can make those, and the files that were saved with it."""


def is_ours(config: Config) -> bool:
    """Whether `save_checkpoint` wrote this config."""
    return isinstance(config.get("producer"), dict) and config["producer"].get("name") == PRODUCER


def is_our_model(config: Config) -> bool:
    """Whether `save_checkpoint` wrote it for a whole model."""
    return is_ours(config) and MODEL in config["producer"]


def rank_file(rank: int) -> str:
    return f"rank{rank}.safetensors"


def names_of(path: str, layer: torch.nn.Module, held: Collection[str] = ()) -> dict[str, str]:
    """The names of a layer's tensors, by parameter: of those `held`, or else of its own."""
    names = {name: f"{path}.{name}".lstrip(".") for name in held or own_tensors(layer)}
    scheme = scheme_of(layer)
    if scheme and (scheme.weight.rows, scheme.weight.columns) == (1, None):
        names[WEIGHT_SCALE] = f"{path}.per_channel_scale"
    return names


def algo_in(config: Config, ours: bool) -> Any:
    """The `quant_algo` as which a checkpoint is read."""
    algo: Any = section(config, "quantization").get("quant_algo") or "NO_QUANT"
    return algo if ours or not isinstance(algo, str) else smooth_quant.BY_ROW.get(algo, algo)


def quantization_in(config: Config, ours: bool) -> Quantization:
    """What a config says of its linears. `ours` is whether `save_checkpoint` wrote it."""
    settings, algo = section(config, "quantization"), algo_in(config, ours)
    if algo == "NO_QUANT":
        return Quantization()
    if not ours and str(algo).startswith(("W4A", "NVFP4")):
        raise CheckpointError(
            f"quant_algo is {algo!r}, whose codes TensorRT-LLM has laid out for its own kernels; "
            "load the Hugging Face checkpoint that it was converted from"
        )
    known = by_algo()
    if not isinstance(algo, str) or algo not in known:
        raise CheckpointError(
            f"quant_algo is {algo!r}, which glulam does not read; "
            f"it reads {', '.join(reversed(known))}"
        )
    keys = ["group_size", "has_zero_point", "pre_quant_scale"] * known[algo].is_packed
    for key in ("has_zero_point", "pre_quant_scale", "clamp_val"):
        if settings.get(key) and key not in keys:
            raise CheckpointError(f"{key} is {settings[key]}, which glulam does not implement")
    joined, options = patterns_in(settings, OUR_KEYS[0]), section(settings, OUR_KEYS[1])
    with describing("quantization"):
        given = {key: settings[key] for key in keys if key in settings}
        named = QuantConfig(algo, row_scale_modules=joined, module_options=options, **given)
        schemes = {path: named.scheme_of(path) for path in (*joined, *options, "*")}
    targets = [(path, scheme) for path, scheme in schemes.items() if scheme]
    return Quantization(targets, patterns_in(settings, "exclude_modules"))


class RankFiles:
    """`tp_size` files for each pipeline stage. One is opened when its header is asked for."""

    def __init__(self, files: Files, config: Config) -> None:
        sizes = section(config, "mapping")
        self.tp_size = size_in(sizes, "tp_size", MOST_RANKS) or 1
        self.pp_size = size_in(sizes, "pp_size", MOST_RANKS) or 1
        if size_in(sizes, "world_size") not in (None, self.tp_size * self.pp_size):
            raise CheckpointError(f"world_size must be tp_size times pp_size, not as in {sizes}")
        self._files, self.is_ours = files, is_ours(config)
        self._ep_size = (self.is_ours and size_in(sizes, "moe_ep_size", MOST_RANKS)) or 1
        if self.tp_size % self._ep_size:
            raise CheckpointError(f"moe_ep_size must divide tp_size, not be as in {sizes}")
        self._is_smoothed = not self.is_ours and "_SQ_" in str(algo_in(config, ours=False))
        self._headers: dict[int, dict[str, Stored]] = {}

    def mapping(self, rank: int = 0) -> Mapping:
        """That of one of the files, within its stage."""
        return Mapping(self.tp_size, rank, tp_size=self.tp_size, moe_ep_size=self._ep_size)

    def header(self, stage: int, rank: int) -> dict[str, Stored]:
        if (file := stage * self.tp_size + rank) not in self._headers:
            header = read_header(self._files.path(rank_file(file)))
            self._headers[file] = smooth_quant.in_our_form(header) if self._is_smoothed else header
        return self._headers[file]

    def smoothed(self, names: Collection[str]) -> list[str]:
        """The linears among these tensors that have a `smoother`, which no config tells."""
        paths = [name.removesuffix(f".{SMOOTHER}") for name in names if name.endswith(SMOOTHER)]
        return paths if self._is_smoothed else []

    def layers_of(self, stage: int, layers: int) -> Sequence[int]:
        """The layers that a stage holds. Its files number them from 0."""
        return Mapping(self.pp_size, stage, pp_size=self.pp_size).pp_layers(layers)

    def claim(self, path: str, layer: Any, unclaimed: dict[str, Stored]) -> dict[str, Stored]:
        """Take the tensors of one rank's `layer` out of those of its file."""
        names = names_of(path, layer)
        weight = unclaimed.get(names["weight"]) if is_linear(layer) else None
        if weight and layer.scheme and weight.dtype == torch.int8:
            turned = weight.shape[::-1] == layer.weight.shape and not self.is_ours
            if layer.scheme.weight.dtype == FP8:  # older writers had no FP8 in safetensors
                unclaimed[weight.name] = replace(weight, type_name="F8_E4M3")
            elif turned and not layer.scheme.activation:
                raise CheckpointError(
                    f"{weight.name} is [in, out], as TensorRT-LLM stores W8A16 codes once it has "
                    "permuted them for its own kernel; quantize the float checkpoint instead"
                )
        return claim(layer, names, unclaimed)


def fill_from_ranks(
    path: str, layer: Any, saved: Any, held_by: Callable[[int], dict[str, Stored]], rank: int
) -> None:
    """Fill `rank`'s part of a linear or an embedding, which the files divide as `saved` is.

    `held_by` gives the tensors of one of the files' ranks, and is asked only for those needed.
    """
    names = names_of(path, layer)
    if layer.division == saved.division:
        fill(layer, held_by(rank if saved.tp_size > 1 else 0), names)
        return
    try:  # experts are joined only as they are read
        whole = saved.join_ranks([held_by(each) for each in range(saved.tp_size)])
        fill_from_whole(layer, _resized(path, whole, layer, saved), names, rank)
    except ArgumentError as error:
        raise CheckpointError(f"in {path}, {error}") from error


def _resized(path: str, whole: dict[str, Any], layer: Any, saved: Any) -> dict[str, Any]:
    (rows, columns), (saved_rows, saved_columns) = layer.whole_shape, saved.whole_shape
    if (rows, columns) != (saved_rows, saved_columns):
        if path != "lm_head" or len(whole) > 1 or columns != saved_columns:
            raise CheckpointError(f"{path} has other sizes at this TP size than in the files")
        extra = max(0, rows - saved_rows)  # rows that only pad the vocabulary
        zeros = torch.zeros(extra, columns, dtype=layer.dtype, device="cpu")
        whole["weight"] = Stacked([whole["weight"], zeros])
    return whole
