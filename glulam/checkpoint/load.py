"""`load_model` and `load_mlp`: a whole decoder, or one layer's MLP, from a checkpoint."""

from __future__ import annotations

import copy
from numbers import Real
from typing import TypeVar

import torch

from glulam.checkpoint.config import MOST_RANKS, Config, as_size
from glulam.checkpoint.files import CONFIG, Files, Location, reading
from glulam.checkpoint.hub import ADAPTER_CONFIG
from glulam.checkpoint.huggingface import HuggingFaceCheckpoint
from glulam.checkpoint.huggingface_model import read_files
from glulam.checkpoint.in_memory import mlps_in, read_module
from glulam.checkpoint.peft.adapter import Adapter
from glulam.checkpoint.tensorrt_llm import TensorRTLLMCheckpoint
from glulam.checkpoint.tensorrt_llm_model import TensorRTLLMReader, read_decoder
from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, CheckpointError, whole_number
from glulam.layers.arguments import refuse
from glulam.layers.moe import Block
from glulam.mapping import Mapping
from glulam.models.config import PretrainedConfig
from glulam.models.llama import LLaMAForCausalLM
from glulam.models.pretrained import PretrainedModel
from glulam.runtime.storage.config import FORMAT as ENGINE_FORMAT
from glulam.transforms.shard import divide

M = TypeVar("M", bound=PretrainedModel)


def load_model(
    model: Location | torch.nn.Module,
    dtype: DTypeLike = None,
    mapping: Mapping | None = None,
    *,
    revision: str | None = None,
    adapter: Location | None = None,
) -> LLaMAForCausalLM:
    """The decoder in a hub id, a Hugging Face or TensorRT-LLM folder, or a transformers model.

    It keeps the checkpoint's float dtype unless given another, and a quantized checkpoint's codes
    and scales. With a `mapping`, only that rank's part is read. Files are read to the CPU, and a
    transformers model's weights are copied on their device. `adapter` is as in `apply_lora`.
    """
    kept = _checked(dtype, mapping)
    refuse("pipeline stages; use tp_size", pp_size=mapping is not None and mapping.has_pp())
    if adapter is None:
        return _read(model, kept, mapping, revision)
    found = Adapter(adapter)
    later = mapping if found.config.use_dora else None  # DoRA needs whole rows, so divide after it
    loaded = _read(model, kept, None if later else mapping, revision)
    found.apply_(loaded)
    if later:
        divide(loaded, later)
    return loaded


def _read(
    model: Location | torch.nn.Module,
    dtype: torch.dtype | None,
    mapping: Mapping | None,
    revision: str | None,
) -> LLaMAForCausalLM:
    if isinstance(model, torch.nn.Module):
        _refuse_revision(revision)
        return read_module(model, dtype, mapping)
    with reading(model, revision) as files:
        if files.folder and files.find(ADAPTER_CONFIG) and not files.find(CONFIG):
            raise CheckpointError("this is an adapter; name its model, and give this as adapter")
        read = read_decoder if _is_tensorrt_llm(files.config()) else read_files
        return read(files, dtype, mapping)


def read_as(
    cls: type[M],
    ckpt_dir: Location,
    rank: int | None = None,
    config: PretrainedConfig | None = None,
) -> M:
    """One rank of a TensorRT-LLM checkpoint as a `cls`, for `PretrainedModel.from_checkpoint`.

    A `config` takes the place of the checkpoint's, and may ask for another dtype or TP size.
    """
    if not isinstance(config, PretrainedConfig | None):
        raise ArgumentError(f"config must be a PretrainedConfig, not a {type(config).__name__}")
    if config is not None:
        _checked(None, config.mapping)
        refuse("pipeline stages; use tp_size", pp_size=config.mapping.has_pp())
    if rank is None:
        rank = config.mapping.rank if config else 0
    rank = whole_number("rank", rank, least=0)
    with reading(ckpt_dir) as files:
        if not _is_tensorrt_llm(settings := files.config(nulls=True)):
            raise CheckpointError("this is a Hugging Face checkpoint; read it with load_model")
        reader = TensorRTLLMReader(
            files, settings, cls, rank, config.mapping.tp_size if config else None
        )
        config = copy.copy(config) if config else reader.config()
        config.set_rank(rank)
        return reader.read(config)


def load_mlp(
    model: Location | torch.nn.Module,
    layer: int = 0,
    dtype: DTypeLike = None,
    mapping: Mapping | None = None,
    *,
    revision: str | None = None,
) -> Block:
    """One layer's MLP, or its block of experts, from whatever `load_model` takes.

    It keeps the checkpoint's float dtype unless given another, and a quantized checkpoint's codes
    and scales. With a `mapping`, only that rank's part is read. A decoder's layers are numbered
    after its encoder's. `revision` is a hub id's branch, tag or commit.
    """
    kept = _checked(dtype, mapping)
    if isinstance(model, torch.nn.Module):
        _refuse_revision(revision)
        with mlps_in(model) as module:
            return module.read(check_layer(layer, module.layers), kept, mapping)
    with reading(model, revision) as files:
        checkpoint = open_checkpoint(files)
        return checkpoint.read(check_layer(layer, checkpoint.layers), kept, mapping)


def _refuse_revision(revision: str | None) -> None:
    if revision is not None:
        raise ArgumentError(f"revision={revision!r} is for a hub id; a model in memory has none")


def _checked(dtype: DTypeLike, mapping: Mapping | None) -> torch.dtype | None:
    """Check both arguments, and give the dtype as torch's."""
    kept = None if dtype is None else as_float_dtype(dtype)
    if not isinstance(mapping, Mapping | None):
        raise ArgumentError(f"mapping must be a glulam.Mapping, not {mapping!r}")
    as_size("tp_size", mapping.tp_size if mapping else 1, MOST_RANKS, ArgumentError)
    return kept


def _is_tensorrt_llm(config: Config) -> bool:
    if config.get("format") == ENGINE_FORMAT:
        raise CheckpointError("this is a built engine, not a checkpoint; open it with load_engine")
    return "mapping" in config or ("architecture" in config and "model_type" not in config)


def open_checkpoint(files: Files) -> HuggingFaceCheckpoint | TensorRTLLMCheckpoint:
    """A checkpoint's MLPs."""
    config = files.config()
    kind = TensorRTLLMCheckpoint if _is_tensorrt_llm(config) else HuggingFaceCheckpoint
    return kind(files, config)


def check_layer(layer: int, layers: int) -> int:
    if not (hasattr(layer, "__index__") or isinstance(layer, Real)) or layer not in range(layers):
        raise CheckpointError(
            f"there is no layer {layer!r}; it has {layers}, so choose from 0 to {layers - 1}"
        )
    return int(layer)
