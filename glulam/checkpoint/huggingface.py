"""The MLPs and the blocks of experts of a Hugging Face checkpoint."""

from __future__ import annotations

import torch

from glulam.checkpoint.assemble import claim, fill_from_whole
from glulam.checkpoint.config import MOST_LAYERS, Config, size_in
from glulam.checkpoint.families import family_of, refuse_strangers, text_config
from glulam.checkpoint.files import Files
from glulam.checkpoint.huggingface_experts import has_experts, read_experts
from glulam.checkpoint.linears import Linears, float_dtype
from glulam.checkpoint.tensors import Stored
from glulam.errors import CheckpointError
from glulam.layers.mlp import MLPConfig
from glulam.layers.moe import Block
from glulam.mapping import Mapping
from glulam.quantization.schemes import Scheme


class HuggingFaceCheckpoint:
    """A checkpoint with `layers` MLPs. What the config alone rules out is refused unfetched."""

    def __init__(self, source: Files | Linears, config: Config) -> None:
        self._config = text_config(config)
        family = family_of(self._config)
        layers = size_in(self._config, family.layers_key, MOST_LAYERS)
        family.hidden_act(self._config)
        if isinstance(source, Files):
            source = Linears.in_files(source, self._config)
        self._linears, self._family = source, family.stored_as(source.tensors)
        self._blocks = self._family.blocks(self._linears.tensors)
        self.layers = layers or max(self._blocks) + 1

    def read(self, layer: int, dtype: torch.dtype | None, mapping: Mapping | None) -> Block:
        if layer not in self._blocks:
            raise CheckpointError(f"the tensors of layer {layer}'s MLP are missing")
        block, family, tensors = self._blocks[layer], self._family, self._linears.tensors
        if family.experts and has_experts(block, tensors):
            return read_experts(self._linears, family, self._config, block, dtype, mapping)
        inside = [n.removeprefix(f"{block}.") for n in tensors if n.startswith(f"{block}.")]
        paths = {ours: f"{block}.{theirs}" for ours, theirs in family.linears.items()}
        refuse_strangers(block, family.strangers(inside))
        unclaimed: dict[str, Stored] = {}
        schemes = {n: self._linears.find(x, family.transposed, unclaimed) for n, x in paths.items()}
        names = {name: self._linears.names(path) for name, path in paths.items()}
        described = self._mlp_config(paths, unclaimed, schemes, dtype)
        whole = {
            n: claim(x, names[n], unclaimed) for n, x in described.empty().named_linears().items()
        }
        refuse_strangers(block, unclaimed)
        mlp = described.empty(mapping)
        for name, linear in mlp.named_linears().items():
            fill_from_whole(linear, whole[name], names[name], mapping.tp_rank if mapping else 0)
        return mlp

    def _mlp_config(
        self,
        paths: dict[str, str],
        stored: dict[str, Stored],
        schemes: dict[str, Scheme | None],
        dtype: torch.dtype | None,
    ) -> MLPConfig:
        config, family = self._config, self._family
        proj = stored.get(f"{paths['proj']}.weight")
        if proj is None or len(proj.shape) != 2:
            raise CheckpointError(f"the matrix {paths['proj']}.weight is missing")
        per_byte = 2 if (scheme := schemes["proj"]) and scheme.is_packed else 1
        side = "decoder" if "decoder." in paths["proj"] else "encoder"
        return MLPConfig(
            size_in(config, family.hidden_key) or proj.shape[0],
            size_in(config, family.ffn_key.format(side=side)) or proj.shape[1] * per_byte,
            family.hidden_act(config),
            family.has_bias(config),
            dtype or float_dtype(stored, config),
            schemes,
            family.options(config),
        )
