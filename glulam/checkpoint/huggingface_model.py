"""A whole decoder from a Hugging Face checkpoint's tensors."""

from __future__ import annotations

import re
from typing import Any

import torch

from glulam.checkpoint import text
from glulam.checkpoint.assemble import claim, fill_from_whole, holders, is_linear, refuse_unclaimed
from glulam.checkpoint.config import Config, describing, size_in
from glulam.checkpoint.decoder_config import llama_config, settings_of
from glulam.checkpoint.decoders import decoder_of
from glulam.checkpoint.families import FAMILIES
from glulam.checkpoint.files import Files
from glulam.checkpoint.huggingface_experts import Claimed, ExpertTensors, names_in
from glulam.checkpoint.linears import Linears, float_dtype, stack
from glulam.checkpoint.tensors import Stored
from glulam.errors import CheckpointError
from glulam.layers.channels import realign
from glulam.mapping import Mapping
from glulam.models.llama import LLaMAConfig, LLaMAForCausalLM
from glulam.transforms.shard import divide

_HARMLESS = re.compile(r"\.(rotary_emb\.inv_freq|attn\.(masked_)?bias|(k|v|kv)_scale)$")
"""Buffers that follow from the config, and the scales of an 8-bit cache, where ours is floats."""

OTHER_TOWERS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)(\.|$)")
"""The parts of a multimodal model that no text passes through, and that are not loaded."""

_ROWS_AT_ONCE = 1024


def read_files(
    files: Files, dtype: torch.dtype | None, mapping: Mapping | None
) -> LLaMAForCausalLM:
    settings = settings_of(files.config(nulls=True))
    llama_config(settings, torch.float32)  # to refuse what it can before any weight is fetched
    ends = text.end_tokens(text.generation_config(files), settings)
    model = HuggingFaceReader(Linears.in_files(files, settings), settings).read(dtype, mapping)
    model.config.eos_token_id, model.tokenizer_files = ends, text.tokenizer_files(files)
    return model


class HuggingFaceReader:
    """Matches every tensor with a layer, and only then reads the weights. It is used once."""

    def __init__(self, linears: Linears, settings: Config) -> None:
        self._linears, self._settings = linears, settings
        self._family, tensors = FAMILIES[settings["model_type"]], linears.tensors
        mlp = {f"mlp.{ours}": f"mlp.{theirs}" for ours, theirs in self._family.linears.items()}
        self._names = decoder_of(settings).names | mlp
        blocks, count = self._family.blocks(tensors), settings["num_hidden_layers"]
        self._layers = {index: f"{path.rpartition('.')[0]}." for index, path in blocks.items()}
        for index in range(count):
            if index not in blocks:
                raise CheckpointError(f"the tensors of layer {index} are missing")
        self._blocks = {index: blocks[index] for index in range(count)}
        drafts = range(count, count + _draft_layers(settings))
        skipped = tuple(path for index, path in self._layers.items() if index in drafts)
        self._start = re.sub(r"\w+\.0\.$", "", self._layers[0])
        nested = any(name.startswith("language_model.lm_head.") for name in tensors)
        self._head = "language_model.lm_head" if nested else "lm_head"
        towers = "text_config" in settings
        wanted = (name for name in tensors if not (towers and OTHER_TOWERS.match(name)))
        wanted = (name for name in wanted if not name.startswith(skipped))
        self._unclaimed = {name: tensors[name] for name in wanted if not _HARMLESS.search(name)}

    def read(self, dtype: torch.dtype | None, mapping: Mapping | None) -> LLaMAForCausalLM:
        config = llama_config(self._settings, dtype or float_dtype(self._unclaimed, self._settings))
        config.tie_word_embeddings = config.tie_word_embeddings and self._tie()
        with describing("model"), torch.device("meta"):
            model = LLaMAForCausalLM(config)
        claimed = self._claim(model)
        refuse_unclaimed([name for name in self._unclaimed if not _HARMLESS.search(name)])
        realign(model)
        model.quantized_()
        if mapping:
            divide(model, mapping)
        for path, layer in holders(model).items():
            fill_from_whole(layer, *claimed.pop(path), mapping.tp_rank if mapping else 0)
        return model.eval()

    def _paths(self, ours: str) -> list[str]:
        """transformers' paths for one of our layers."""
        if ours == "lm_head":
            return [self._head]
        start, inner = self._start, ours.removeprefix("transformer.")
        if match := re.fullmatch(r"layers\.(\d+)\.(.*)", inner):
            start, inner = self._layers[int(match[1])], match[2]
        return [start + name for name in self._names[inner].split()]

    def _tie(self) -> bool:
        """Whether the head shares the embedding's weight. If so, its own tensor is dropped.

        As in transformers, a head that is stored with other values stays a weight of its own.
        """
        embedding = f"{self._paths('transformer.vocab_embedding')[0]}.weight"
        head, stored = f"{self._head}.weight", self._unclaimed
        if self._linears.has_scale(self._head):
            return False
        if head in stored and not _same(stored.setdefault(embedding, stored[head]), stored[head]):
            return False
        stored.pop(head, None)
        return True

    def _claim(self, model: LLaMAForCausalLM) -> dict[str, Claimed]:
        """Each whole layer's tensors, by path. A linear is given the scheme that they have."""
        claimed, unclaimed = dict[str, Claimed](), self._unclaimed
        for index, block in self._blocks.items():
            ours = f"transformer.layers.{index}.mlp"
            if model.config.has_experts(index):
                moe: Any = model.get_submodule(ours)
                stored = {name: unclaimed.pop(name) for name in names_in(block, unclaimed)}
                found = ExpertTensors(block, stored, self._linears.quantization, self._family)
                claimed |= {f"{ours}.{path}": x for path, x in found.claim(moe).items()}
        for path, layer in holders(model).items():
            if path not in claimed:
                each = [self._linears.names(theirs) for theirs in self._paths(path)]
                names = {key: " or ".join(x[key] for x in each) for key in each[0]}
                claimed[path] = Claimed(self._tensors(path, layer, model.config), names)
        return claimed

    def _tensors(self, path: str, layer: Any, config: LLaMAConfig) -> dict[str, Any]:
        linears, paths, unclaimed = self._linears, self._paths(path), self._unclaimed
        is_head = path == "lm_head"  # which many configs leave in floats without saying so
        if not is_linear(layer) or (is_head and not linears.has_scale(paths[0])):
            return claim(layer, linears.names(paths[0]), unclaimed)
        heads = config.num_attention_heads, *[config.num_key_value_heads] * 2
        rows = [x * config.head_size for x in heads] if paths[1:] else layer.whole_shape[:1]
        transposed = self._family.transposed and not is_head
        tensors, scheme = stack(*linears.claim(paths, rows, layer, transposed, unclaimed))
        if scheme:
            with torch.device("meta"):
                layer.allocate_(scheme)
        return tensors


def _draft_layers(settings: Config) -> int:
    """How many layers after the last only guess further tokens, for speculative decoding."""
    key = "num_nextn_predict_layers"
    has_some = key in decoder_of(settings).defaults and settings[key] != 0
    return (has_some and size_in(settings, key)) or 0


def _same(a: Stored, b: Stored) -> bool:
    if a.shape != b.shape or len(a.shape) != 2 or a.dtype != b.dtype:
        return False
    cuts = (slice(row, row + _ROWS_AT_ONCE) for row in range(0, a.shape[0], _ROWS_AT_ONCE))
    return all(torch.equal(a[cut], b[cut]) for cut in cuts)
