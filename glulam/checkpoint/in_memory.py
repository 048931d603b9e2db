"""A transformers model in memory as a checkpoint, if it is still what its config describes."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from glulam.checkpoint.config import Config, without_nulls
from glulam.checkpoint.decoder_config import settings_of
from glulam.checkpoint.families import family_of, text_config
from glulam.checkpoint.files import naming
from glulam.checkpoint.huggingface import HuggingFaceCheckpoint
from glulam.checkpoint.huggingface_model import HuggingFaceReader
from glulam.checkpoint.likeness import first_change
from glulam.checkpoint.linears import Linears
from glulam.checkpoint.quantized import Quantization
from glulam.checkpoint.tensors import InMemory
from glulam.checkpoint.text import end_tokens
from glulam.errors import ArgumentError, CheckpointError
from glulam.mapping import Mapping
from glulam.models.llama import LLaMAForCausalLM


def read_module(model: Any, dtype: torch.dtype | None, mapping: Mapping | None) -> LLaMAForCausalLM:
    with _opened(model) as (model, config):
        if config.get("model_type") == "mistral":
            # transformers honours these only in a file, which it then loads as a Ministral.
            config.pop("layer_types", None)
        settings = settings_of(config)
        _refuse_changes(model, settings["hidden_size"], family_of(settings).is_registered)
        generation = getattr(model, "generation_config", None)
        ends = end_tokens({"eos_token_id": getattr(generation, "eos_token_id", None)}, settings)
        loaded = HuggingFaceReader(linears_of(model.state_dict()), settings).read(dtype, mapping)
    loaded.config.eos_token_id = ends
    return loaded


@contextmanager
def mlps_in(model: Any) -> Iterator[HuggingFaceCheckpoint]:
    with _opened(model) as (model, config):
        settings = text_config(without_nulls(config))
        family = family_of(settings)
        _refuse_changes(model, settings[family.hidden_key], family.is_registered)
        yield HuggingFaceCheckpoint(linears_of(model.state_dict()), settings)


def linears_of(tensors: dict[str, torch.Tensor]) -> Linears:
    return Linears({name: InMemory.of(name, x) for name, x in tensors.items()}, Quantization())


@contextmanager
def _opened(model: Any) -> Iterator[tuple[Any, Config]]:
    """The model and its config, with its name on every complaint."""
    model = getattr(model, "_orig_mod", model)  # from inside torch.compile
    if not is_transformers_model(model):
        peft = type(model).__module__.startswith("peft.")
        remedy = "merge its adapter with merge_and_unload() first" if peft else "pass a checkpoint"
        raise ArgumentError(f"a {type(model).__name__} is not a model of transformers; {remedy}")
    with naming(type(model).__name__):
        config = json.loads(json.dumps(model.config.to_dict(), default=str))
        if config.get("quantization_config"):
            raise CheckpointError("it is quantized in memory; pass its hub id or folder instead")
        yield model, config


def _refuse_changes(model: Any, width: int, is_registered: bool) -> None:
    """Refuse a model that no longer computes what its config describes.

    Its code must be transformers' own, unless the user vouched for it with `register_family`.
    """
    cls = next(x for x in type(model).__mro__ if "forward" in vars(x))
    with torch.device("meta"):
        fresh = cls(copy.deepcopy(model.config)) if is_registered or is_stock(cls) else None
    patched = (p for p, x in model.named_modules() if not (is_registered or is_stock(type(x))))
    change = fresh and first_change(model, fresh, width)
    if not change and (path := next(patched, None)) is not None:
        change = f"{path or 'the model'} has a forward that is not transformers'"
    if change:
        raise CheckpointError(
            f"{change}; load the model before accelerate, an adapter, a patch or a hook changes it"
        )
    devices = {str(parameter.device) for parameter in model.parameters()}
    if len(devices) > 1 or "meta" in devices:
        raise CheckpointError(
            f"its weights are on {', '.join(sorted(devices))}; move them to one real device, or "
            "pass its hub id or folder"
        )


def is_transformers_model(model: Any) -> bool:
    """By the name of its base class, so that transformers need not be imported."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def is_stock(cls: Any) -> bool:
    """Whether the `forward` of a module's class is transformers' or torch's own."""
    return str(getattr(cls.forward, "__module__", "")).startswith(("transformers.", "torch.nn."))
