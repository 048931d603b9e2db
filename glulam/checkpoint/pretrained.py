"""A checkpoint as a whole transformers model, and what its MLPs are given when it reads a text."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from glulam.checkpoint.families import family_of, text_config
from glulam.checkpoint.files import Files, Location
from glulam.checkpoint.tensors import Tensors
from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, CheckpointError, require
from glulam.transforms.calibrate import run_batch, watching

WINDOW = 512
"""The tokens in one batch, which every family's positions can hold."""


class _SeenEnough(Exception):
    """Ends a forward pass at the layer that is watched."""


class Pretrained:
    """`model`, a transformers model on the CPU, with its `tokenizer`."""

    def __init__(self, location: Location, dtype: DTypeLike = "float32") -> None:
        self._files = files = Files(location)
        settings = text_config(files.config())
        self._family = family_of(settings)
        for _ in Tensors(files).values():  # refuses pickles and damaged files, in our words
            pass
        transformers = require("transformers", "running a whole model", "'glulam[hf]'")
        source, local = files.folder or files.name, {"local_files_only": bool(files.offline)}
        try:
            with _quiet(transformers.logging):
                config = transformers.AutoConfig.from_pretrained(source, **local)
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, **local)
                self.model = _auto_class(transformers, config).from_pretrained(
                    source, dtype=as_float_dtype(dtype), use_safetensors=True, **local
                )
        except (OSError, ValueError, ImportError) as error:
            if files.offline:
                raise files.missing("the tokenizer") from error
            raise files.error(f"transformers cannot load it: {error}") from error

    def batches(self, text: str, tokens: int) -> list[dict[str, Any]]:
        """The first `tokens` tokens of `text`, or all if it has fewer, as the model's keywords."""
        ids = self.tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, :tokens]
        if ids.numel() == 0:
            raise ArgumentError("the text is empty, or the checkpoint has no tokenizer")
        keys = ["input_ids", *["decoder_input_ids"] * self.model.config.is_encoder_decoder]
        window = min(WINDOW, getattr(self.model.config, "max_position_embeddings", WINDOW))
        return [dict.fromkeys(keys, part) for part in ids.to(self.model.device).split(window, 1)]

    def mlp_inputs(self, layer: int, text: str, tokens: int = WINDOW) -> torch.Tensor:
        """What the MLP of `layer` is given for the first `tokens` tokens of `text`: [tokens, H]."""
        blocks = self._family.blocks(name for name, _ in self.model.named_modules())
        if layer not in blocks:
            raise CheckpointError(f"there is no layer {layer!r}; choose from 0 to {max(blocks)}")
        fc = self.model.get_submodule(f"{blocks[layer]}.{self._family.linears['fc']}")
        seen = []

        def observe(name: str, x: torch.Tensor) -> None:
            seen.append(x.flatten(0, -2))
            raise _SeenEnough

        with watching({"fc": fc}, observe):
            for batch in self.batches(text, tokens):
                with suppress(_SeenEnough):
                    run_batch(self.model, batch)
        return torch.cat(seen)


def _auto_class(transformers: Any, config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModel
    return transformers.AutoModelForCausalLM


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Keep transformers' progress bars off the screen, where each rank would draw its own."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
