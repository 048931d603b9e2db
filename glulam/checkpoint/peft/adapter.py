"""`apply_lora`: a model with a LoRA adapter that PEFT has saved."""

from __future__ import annotations

import copy
import os
import re
from typing import Any, TypeVar

import torch

from glulam import logger
from glulam.checkpoint.files import Location, naming, reading
from glulam.checkpoint.hub import ADAPTER_CONFIG
from glulam.checkpoint.huggingface_model import OTHER_TOWERS
from glulam.checkpoint.in_memory import is_transformers_model
from glulam.checkpoint.peft import tensors as read
from glulam.checkpoint.peft.config import AdapterConfig
from glulam.checkpoint.peft.names import Target, Targets
from glulam.checkpoint.peft.vocabulary import Vocabulary
from glulam.checkpoint.tensors import Stored, read_header
from glulam.checkpoint.text import tokenizer_files
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers.adapting import Edits, edit_layers_
from glulam.models.decoder import DecoderModelForCausalLM
from glulam.runtime.storage.language import SETTINGS

M = TypeVar("M", bound=torch.nn.Module)

WEIGHTS = "adapter_model.safetensors"


def apply_lora(model: M, adapter: Location) -> M:
    """A copy of `model` with the adapter in a PEFT folder, or of a hub id.

    It is merged into float weights, and kept as a branch beside quantized ones. The model may be
    one rank's part, and no job needs to be running. A decoder's layers are matched by the names
    that transformers gives them, and those of any other module by their own paths.
    """
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    if any(map(is_transformers_model, modules)) or not any(hasattr(x, "division") for x in modules):
        raise ArgumentError(
            f"apply_lora takes a model of glulam's layers, not a {type(model).__name__}; "
            "load_model makes one, also of a model of transformers"
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ArgumentError("the model is on the meta device, so it has no weights to adapt")
    found = Adapter(adapter)
    result = copy.deepcopy(model)
    found.apply_(result)
    return result


class Adapter:
    """A PEFT folder, read into memory."""

    def __init__(self, location: Location) -> None:
        if not isinstance(location, str | os.PathLike) or not os.fspath(location):
            raise ArgumentError(
                f"an adapter is a hub id, or a folder that PEFT has saved, not {location!r:.80}"
            )
        self._location = location
        with reading(location) as files:
            if not files.find(ADAPTER_CONFIG):
                raise files.missing(ADAPTER_CONFIG, "name an adapter that PEFT has saved")
            self.config = AdapterConfig(files.config(ADAPTER_CONFIG, nulls=True))
            if not (path := files.find(WEIGHTS)):
                raise files.missing(
                    WEIGHTS,
                    "pickled weights (adapter_model.bin) can run code and are never loaded, so "
                    "save the adapter as safetensors",
                )
            tensors = {name: _checked(x) for name, x in read_header(path).items()}
            self._modules = _of_the_text(read.by_module(tensors))
            if not self._modules:
                raise CheckpointError(f"{WEIGHTS} has no tensors for a model of text")
            self._tokenizer_files = tokenizer_files(files)

    def apply_(self, model: Any) -> None:
        """Change `model` itself, which is of no use if this raises."""
        with naming(self._location):
            targets, vocabulary = Targets(model), None
            found = {path: targets.get(path) for path in self._modules}
            if spare := [x for x in found if not (found[x] or targets.of_all_experts(x))]:
                raise read.unmatched(spare)
            if isinstance(model, DecoderModelForCausalLM):
                saved = {x.layer: self._modules[path] for path, x in found.items() if x}
                vocabulary = Vocabulary(model, saved)
            edits = self._edits(targets, vocabulary)
        edit_layers_(model, edits)
        if vocabulary:
            vocabulary.tie_if_alike(edits)
            model.quantized_()
            if self._tokenizer_files.keys() - SETTINGS:
                model.tokenizer_files = dict(self._tokenizer_files)
        self._warn_of_gaps(targets)

    def _edits(self, targets: Targets, vocabulary: Vocabulary | None) -> Edits:
        """Each layer's edits, in the order in which PEFT's wrappers apply them, innermost first."""
        original, tokens, _, factors = stages = [Edits() for _ in range(4)]
        paths: dict[Target, str] = {}
        for path, saved in self._modules.items():
            if not (target := targets.get(path)):
                stacks = targets.of_all_experts(path)
                for stack, edit in read.of_all_experts(saved, stacks, self.config):
                    factors.setdefault(stack.layer, []).append(edit)
                continue
            if saved.lora and paths.setdefault(target, path) != path:
                raise CheckpointError(f"{paths[target]} and {path} are one layer of the model")
            each = (
                read.replacements(path, saved.original, target),
                read.trained_tokens(saved, target, self.config),
                read.replacements(path, saved.copied, target),
                read.low_rank(saved, target, self.config),
            )
            for stage, edits in zip(stages, each, strict=True):
                stage.setdefault(target.layer, []).extend(edits)
        if vocabulary:
            vocabulary.share(original, tokens)
        layers = dict.fromkeys(layer for stage in stages for layer in stage)
        return {x: [edit for stage in stages for edit in stage.get(x, ())] for x in layers}

    def _warn_of_gaps(self, targets: Targets) -> None:
        """Warn if the adapter stops before the last layer, as one for a shallower model would."""
        adapted = {path for path, saved in self._modules.items() if saved.lora}
        numbered = filter(None, (re.fullmatch(r"(.*?\.)(\d+)(\..*)", x) for x in adapted))
        after = {f"{x[1]}{int(x[2]) + 1}{x[3]}" for x in numbered} - self._modules.keys()
        if gaps := [x for x in after if targets.get(x) and self.config.targets_module(x)]:
            logger.warning(
                "%s has no tensors for %s, which its config targets; was it trained on this model?",
                self._location,
                min(gaps),
            )


def _of_the_text(modules: dict[str, read.Saved]) -> dict[str, read.Saved]:
    """Of a multimodal model, `load_model` leaves out the other towers, which no text passes."""
    if not any("language_model." in path for path in modules):
        return modules
    return {path: saved for path, saved in modules.items() if not OTHER_TOWERS.match(path)}


def _checked(stored: Stored) -> torch.Tensor:
    if not stored.dtype.is_floating_point or stored.dtype.itemsize == 1:
        raise CheckpointError(f"{stored.name} is {dtype_name(stored.dtype)}, and must be floats")
    if not (data := stored[:]).isfinite().all():
        raise CheckpointError(f"{stored.name} holds a NaN or an infinity")
    return data
