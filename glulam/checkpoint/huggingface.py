"""Hugging Face checkpoints: config.json with one safetensors file, or an index of many."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable

import torch

from glulam.checkpoint.assemble import claim, finish
from glulam.checkpoint.config import MOST_LAYERS, Config, flag_in, size_in
from glulam.checkpoint.families import family_of, refuse_strangers, text_config
from glulam.checkpoint.files import Files
from glulam.checkpoint.quantized import MODELOPT_CONFIG, modelopt, quantization_of
from glulam.checkpoint.recoded import as_scale, unpacked
from glulam.checkpoint.tensors import Stored, Tensors
from glulam.dtypes import DTYPES, FLOATS
from glulam.errors import CheckpointError
from glulam.layers.mlp import MLP, MLPConfig
from glulam.layers.sharded import INPUT_SCALE, WEIGHT_SCALE
from glulam.mapping import Mapping
from glulam.quantization.schemes import SCHEMES, Scheme


class HuggingFaceCheckpoint:
    """A checkpoint with `layers` MLPs. What the config alone rules out is refused unfetched."""

    def __init__(self, files: Files, config: Config) -> None:
        self._config = text_config(config)
        layers = size_in(self._config, "num_hidden_layers", MOST_LAYERS)
        self._family = family_of(self._config)
        self._hidden_act = self._family.hidden_act(self._config)
        self._quantization = quantization_of(self._config)
        self._tensors = Tensors(files)
        unexplained = not self._quantization.targets and any("scale" in n for n in self._tensors)
        if unexplained and files.find(MODELOPT_CONFIG):
            self._quantization = modelopt(files.config(MODELOPT_CONFIG))
        self._blocks = self._family.blocks(self._tensors)
        self.layers = layers or max(self._blocks) + 1

    def read(self, layer: int, dtype: torch.dtype | None, mapping: Mapping | None) -> MLP:
        if layer not in self._blocks:
            raise CheckpointError(f"the tensors of layer {layer}'s MLP are missing")
        block = self._blocks[layer]
        paths = {ours: f"{block}.{theirs}" for ours, theirs in self._family.linears.items()}
        inside = [n.removeprefix(f"{block}.") for n in self._tensors if n.startswith(f"{block}.")]
        refuse_strangers(block, self._family.strangers(inside))
        names = {name: self._names(path) for name, path in paths.items()}
        schemes = {name: self._scheme(path) for name, path in paths.items()}
        unclaimed = self._stored(paths.values())
        schemes = {n: x and self._adapt(x, names[n], unclaimed) for n, x in schemes.items()}
        described = self._mlp_config(paths, unclaimed, schemes, dtype)
        whole = {
            n: claim(x, names[n], unclaimed) for n, x in described.empty().named_linears().items()
        }
        refuse_strangers(block, unclaimed)
        mlp = described.empty(mapping)
        for name, linear in mlp.named_linears().items():
            linear.load_whole(whole[name], mapping.tp_rank if mapping else 0)
            finish(linear, names[name])
        return mlp

    def _names(self, path: str) -> dict[str, str]:
        """The names of a linear's tensors, by parameter."""

        def present(*leaves: str) -> str:
            names = [f"{path}.{leaf}" for leaf in leaves]
            return next((name for name in names if name in self._tensors), names[0])

        return {
            "weight": present("weight"),
            "bias": present("bias"),
            WEIGHT_SCALE: present(*self._quantization.scale_names),
            INPUT_SCALE: present(*self._quantization.input_scale_names),
        }

    def _scheme(self, path: str) -> Scheme | None:
        has_scale = self._names(path)[WEIGHT_SCALE] in self._tensors
        cls = "Conv1D" if self._family.transposed else "Linear"
        scheme = self._quantization.scheme(path, cls, has_scale)
        if scheme and self._family.transposed and scheme.name != "fp8":
            raise CheckpointError(f"{path} is stored [in, out], so its scales could lie either way")
        return scheme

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
        if self._quantization.by_transformers and scheme.weight.columns:
            block = scheme.weight.rows or 1, scheme.weight.columns
            if weight.dtype in FLOATS and any(map(operator.mod, weight.shape, block)):
                del stored[scale.name]  # transformers skipped this weight, and never set its scale
                return None
            if math.prod(scale.shape) == 1 and any(map(operator.gt, weight.shape, block)):
                scheme = SCHEMES["fp8_rowwise"]  # the weight has one scale, and each token its own
        stored[scale.name] = as_scale(scale, scheme.weight, weight.shape[0])
        return scheme

    def _stored(self, paths: Iterable[str]) -> dict[str, Stored]:
        prefixes = tuple(f"{path}." for path in paths)
        found = {name: self._tensors[name] for name in self._tensors if name.startswith(prefixes)}
        turn = self._family.transposed
        return {name: x.t() if turn and len(x.shape) == 2 else x for name, x in found.items()}

    def _mlp_config(
        self,
        paths: dict[str, str],
        stored: dict[str, Stored],
        schemes: dict[str, Scheme | None],
        dtype: torch.dtype | None,
    ) -> MLPConfig:
        family, config = self._family, self._config
        proj = stored.get(f"{paths['proj']}.weight")
        if proj is None or len(proj.shape) != 2:
            raise CheckpointError(f"the matrix {paths['proj']}.weight is missing")
        return MLPConfig(
            size_in(config, family.hidden_key) or proj.shape[0],
            size_in(config, family.ffn_key) or proj.shape[1],
            self._hidden_act,
            flag_in(config, family.bias) if isinstance(family.bias, str) else family.bias,
            dtype or self._float_dtype(stored),
            schemes,
            family.options,
        )

    def _float_dtype(self, stored: dict[str, Stored]) -> torch.dtype:
        """That of the float weights, or one that holds them all. Codes go by the config."""
        kept = {x.dtype for name, x in stored.items() if name.endswith(".weight")} & set(FLOATS)
        if kept:
            return kept.pop() if len(kept) == 1 else torch.float32
        named = self._config.get("dtype", self._config.get("torch_dtype"))
        dtype = DTYPES.get(str(named).removeprefix("torch."))
        return dtype if dtype is not None and dtype in FLOATS else torch.float32
