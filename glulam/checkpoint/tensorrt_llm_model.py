"""A whole model from a TensorRT-LLM checkpoint, at any TP size."""

from __future__ import annotations

import copy
import re
from functools import partial
from typing import Any, TypeVar

import torch

from glulam.checkpoint import text
from glulam.checkpoint.assemble import fill, holders, is_divisible, own_tensors, refuse_unclaimed
from glulam.checkpoint.config import (
    MOST_LAYERS,
    Config,
    describing,
    number_in,
    refuse_others,
    section,
    size_in,
    without_nulls,
)
from glulam.checkpoint.files import Files
from glulam.checkpoint.ranks import (
    MODEL,
    RankFiles,
    algo_in,
    fill_from_ranks,
    is_our_model,
    is_ours,
    names_of,
    quantization_in,
)
from glulam.checkpoint.tensors import Stored
from glulam.dtypes import dtype_name
from glulam.errors import CheckpointError
from glulam.mapping import Mapping
from glulam.models.config import PretrainedConfig
from glulam.models.llama import LLaMAForCausalLM
from glulam.models.pretrained import PretrainedModel

M = TypeVar("M", bound=PretrainedModel)

_LAYER = re.compile(r"^transformer\.layers\.(\d{1,9})(?=\.)")
_CACHE_SCALE = re.compile(r"\.kv_cache_(rcp_)?scaling_factor$")
_QWEN = {"attn_bias": True, "dense_bias": False}
_ARCHITECTURES: dict[str, Config] = {
    "LlamaForCausalLM": {"model_type": "llama"},
    "LLaMAForCausalLM": {"model_type": "llama"},
    "MistralForCausalLM": {"model_type": "mistral"},
    "QWenForCausalLM": _QWEN | {"model_type": "qwen2"},
    "Qwen2ForCausalLM": _QWEN | {"model_type": "qwen2"},
    "Qwen3ForCausalLM": {"model_type": "qwen3", "dense_bias": False, "qk_layernorm": True},
}
"""TensorRT-LLM's architectures that are our decoder, each with what its code takes for granted."""

_FIXED: Config = {
    "apply_query_key_layer_scaling": False,
    "clip_qkv": None,
    "fc_after_embed": False,
    "has_partial_lora_mask": False,
    "layer_idx_offset": 0,
    "moe_num_experts": 0,
    "rotary_pct": 1,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_logn_attn": False,
}


def class_name(cls: type) -> str:
    """The name in a checkpoint. Our own class goes without its module, which may move."""
    return cls.__name__ if cls is LLaMAForCausalLM else f"{cls.__module__}.{cls.__qualname__}"


def refuse_other_classes(config: Config) -> None:
    """Only its own class knows what a user's model computes."""
    if is_our_model(config) and (name := config["producer"][MODEL]) != class_name(LLaMAForCausalLM):
        raise CheckpointError(f"it holds a {name}; load it with that class's from_checkpoint")


def empty(cls: type[M], config: PretrainedConfig) -> M:
    """A model to fill. It is on the meta device, unless it computes tensors that no file holds."""
    with torch.device("meta"):
        model = cls(config)
    for layer in model.modules():
        computed = (
            *vars(layer).values(),
            *map(layer._buffers.get, layer._non_persistent_buffers_set),
        )
        if any(isinstance(x, torch.Tensor) and x.is_meta for x in computed):
            return cls(config)
    return model


def read_decoder(
    files: Files, dtype: torch.dtype | None, mapping: Mapping | None
) -> LLaMAForCausalLM:
    settings = files.config(nulls=True)
    refuse_other_classes(settings)
    mapping = mapping or Mapping()
    reader = TensorRTLLMReader(files, settings, LLaMAForCausalLM, mapping.tp_rank, mapping.tp_size)
    config = reader.config()
    config.mapping, config.dtype = mapping, dtype_name(dtype) if dtype else config.dtype
    config.use_parallel_embedding, config.embedding_sharding_dim = mapping.has_tp(), 0
    return reader.read(config)


class TensorRTLLMReader:
    """Reads the files as a `cls`. At the files' own TP size, `rank` opens only its own file."""

    def __init__(
        self, files: Files, settings: Config, cls: Any, rank: int, tp_size: int | None = None
    ) -> None:
        """`settings` are the config with its nulls, since in a config of ours null is a value."""
        self._files, self._cls = files, cls
        self._written, self._settings = settings, without_nulls(settings)
        if is_ours(self._settings) and not is_our_model(self._settings):
            raise CheckpointError("it holds only MLPs; read one with load_mlp")
        self._ranks = ranks = RankFiles(files, self._settings)
        self._quantization = quantization_in(self._settings, ranks.is_ours)
        self._layers = size_in(self._settings, "num_hidden_layers", MOST_LAYERS) or 0
        self._home = rank % ranks.tp_size if tp_size in (None, ranks.tp_size) else 0
        self._claimed: dict[int, dict[str, dict[str, Stored]]] = {}

    def config(self) -> PretrainedConfig:
        """The config of the files, with their pipeline stages joined into one."""
        is_llama = issubclass(self._cls, LLaMAForCausalLM)
        settings = dict(self._written if self._ranks.is_ours else self._settings)
        settings.pop("producer", None)
        if not self._ranks.is_ours:
            settings = self._from_upstream(settings) if is_llama else settings
            settings["quantization"] = self._upstream_quantization()
        if is_llama:  # before any time is spent on layers that are not there
            held = {int(x[1]) for x in map(_LAYER.match, self._tensors(self._home)) if x}
            for index in range(self._layers):
                if index not in held:
                    raise CheckpointError(f"the tensors of layer {index} are missing")
        with describing("model"):
            config = self._cls.config_class.from_dict(settings)
        config.mapping = self._ranks.mapping(self._home)
        config.eos_token_id = text.end_tokens(text.generation_config(self._files), settings)
        return config

    def _from_upstream(self, settings: Config) -> Config:
        architecture = settings.get("architecture")
        if not isinstance(architecture, str) or architecture not in _ARCHITECTURES:
            raise CheckpointError(
                f"architecture is {architecture!r}, whose whole model glulam does not read; "
                f"it reads {', '.join(_ARCHITECTURES)}, and load_mlp may read a layer's MLP"
            )
        implied = _ARCHITECTURES[architecture]
        refuse_others(settings, _FIXED | {"qwen_type": implied["model_type"]})
        if section(settings, "moe").get("num_experts"):
            raise CheckpointError("glulam does not read TensorRT-LLM's own checkpoints of experts")
        settings |= implied | {"tie_word_embeddings": self._is_headless}
        if settings.get("attention_multiplier", 1) != 1:
            scaling = 1 / number_in(settings, "attention_multiplier")
            settings["layer_options"] = [{"q_scaling": scaling}] * self._layers
        return settings

    def _upstream_quantization(self) -> Config:
        """The `QuantConfig` settings of a checkpoint that TensorRT-LLM wrote.

        Its quantized cache is ignored, and its head is in floats unless that has scales.
        """
        if not self._quantization.targets:
            return {}
        scaled = any(re.match(r"lm_head\..*scal", name) for name in self._tensors(self._home))
        excluded = self._quantization.ignored + ["lm_head"] * (not scaled)
        smoothed = self._ranks.smoothed(self._tensors(self._home))
        return {
            "quant_algo": algo_in(self._settings, ours=False),
            "exclude_modules": excluded,
            "module_options": {path: {"smoother": True} for path in smoothed} or None,
        }

    @property
    def _is_headless(self) -> bool:
        return not self._ranks.is_ours and "lm_head.weight" not in self._tensors(self._home)

    def _tensors(self, rank: int) -> dict[str, Stored]:
        """Those of one rank of every stage, with the layers numbered as the whole model's."""
        found = {}
        for stage in range(self._ranks.pp_size):
            held = self._ranks.layers_of(stage, self._layers)
            for name, stored in self._ranks.header(stage, rank).items():
                if (match := _LAYER.match(name)) and self._ranks.pp_size > 1:
                    if int(match[1]) >= len(held):
                        refuse_unclaimed([name])
                    name = f"transformer.layers.{held[int(match[1])]}{name[match.end() :]}"
                found[name] = stored
        return found

    def as_saved(self, config: PretrainedConfig) -> Any:
        """An empty model of `config`, divided as the files are."""
        own, config = self.config(), copy.copy(config)
        for key in ("mapping", "use_parallel_embedding", "embedding_sharding_dim"):
            setattr(config, key, getattr(own, key))
        with describing("model"):
            saved = empty(self._cls, config)
        embedding = dict(saved.named_modules()).get("transformer.vocab_embedding")
        if embedding is not None and hasattr(saved, "lm_head") and self._is_headless:
            saved.lm_head._parameters["weight"] = embedding.weight
        return saved

    def claimed(self, saved: torch.nn.Module, rank: int) -> dict[str, dict[str, Stored]]:
        """Each layer's tensors in one rank's files, still unread. None may be left over."""
        if rank not in self._claimed:
            unclaimed, layers = self._tensors(rank), holders(saved).items()
            self._claimed[rank] = {
                path: self._ranks.claim(path, x, unclaimed) for path, x in layers
            }
            refuse_unclaimed([name for name in unclaimed if not _CACHE_SCALE.search(name)])
        return self._claimed[rank]

    def read(self, config: PretrainedConfig) -> Any:
        saved = self.as_saved(config)
        self.claimed(saved, self._home)
        with describing("model"):
            model = empty(self._cls, config)
        sources = holders(saved)
        owners = {
            x: path for path in reversed(sources) for x in own_tensors(sources[path]).values()
        }
        for path, layer in holders(model).items():
            first = next(iter(own_tensors(saved.get_submodule(path)).values()))
            source = path if path in sources else owners[first]  # as a tied head is the embedding
            held_by = partial(self._held_by, saved, source)
            if is_divisible(layer):
                fill_from_ranks(path, layer, sources[source], held_by, config.mapping.tp_rank)
                continue
            if any(x.shape != held_by(0)[name].shape for name, x in own_tensors(layer).items()):
                raise CheckpointError(
                    f"{path} divides its own weights, so it loads only at "
                    f"tp_size={self._ranks.tp_size}"
                )
            fill(layer, held_by(0), names_of(path, layer))
        for name, x in model.state_dict().items():
            if x.is_meta:
                raise CheckpointError(f"{name} can be loaded only at tp_size={self._ranks.tp_size}")
        model.tokenizer_files = text.tokenizer_files(self._files)
        return model.eval()

    def _held_by(self, saved: torch.nn.Module, path: str, rank: int) -> dict[str, Stored]:
        layer = saved.get_submodule(path)
        divided = is_divisible(layer) and getattr(layer, "tp_size", 1) > 1
        return self.claimed(saved, rank if divided else self._home)[path]
