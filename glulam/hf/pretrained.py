"""A checkpoint as a whole transformers model, and what its MLPs are given when it reads a text."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from glulam.checkpoint.decoder_config import NULL_IS_NONE
from glulam.checkpoint.families import family_of, text_config
from glulam.checkpoint.files import Files, Location, naming
from glulam.checkpoint.load import check_layer
from glulam.checkpoint.tensors import Tensors
from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, CheckpointError, require
from glulam.hf.hosts import mlps_of
from glulam.hf.texts import WINDOW
from glulam.transforms.calibrate import evaluating, watching


class _SeenEnough(Exception):
    """Ends a forward pass at the layer that is watched."""


class Pretrained:
    """`model`, a transformers model on the CPU, with its `tokenizer`."""

    def __init__(self, location: Location, dtype: DTypeLike = "float32") -> None:
        with naming(location):
            self.model, self.tokenizer = _load(Files(location), as_float_dtype(dtype))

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
        hosts = mlps_of(self.model)
        fc = hosts[check_layer(layer, len(hosts))].first
        seen = []

        def observe(name: str, x: torch.Tensor) -> None:
            seen.append(x.flatten(0, -2))
            raise _SeenEnough

        with evaluating(self.model), watching({"fc": fc}, observe):
            for batch in self.batches(text, tokens):
                with suppress(_SeenEnough):
                    self.model(**batch)
        return torch.cat(seen)


def _load(files: Files, dtype: torch.dtype) -> tuple[Any, Any]:
    nulls = dict.fromkeys(files.config(nulls=True).keys() & NULL_IS_NONE)
    settings = nulls | files.config()
    if not family_of(text_config(settings)).reads_text:
        raise CheckpointError(f"a {settings.get('model_type')} model cannot be run on a text")
    for _ in Tensors(files).values():  # refuses pickles and damaged files, in our words
        pass
    transformers = require("transformers", "running a whole model", "'glulam[hf]'")
    source, local = files.folder or files.name, {"local_files_only": bool(files.offline)}
    try:
        with _quiet(transformers.logging):
            # From our reading of the file, since transformers refuses a byte-order mark.
            config = transformers.AutoConfig.for_model(**settings)
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, config=config, **local)
            model, found = _auto_class(transformers, config).from_pretrained(
                source,
                config=config,
                dtype=dtype,
                use_safetensors=True,
                output_loading_info=True,
                **local,
            )
    except Exception as error:  # transformers raises many kinds for a bad checkpoint
        if files.offline:
            raise files.missing("the tokenizer") from error
        raise CheckpointError(f"transformers cannot load it: {error}") from error
    if missing := sorted(name for name in found["missing_keys"] if "pooler" not in name):
        raise CheckpointError(f"the tensor {missing[0]} is missing")
    return model, tokenizer


def _auto_class(transformers: Any, config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModel
    return transformers.AutoModelForCausalLM


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Keep transformers' progress bars and notes off the screen, where each rank would draw."""
    shown, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if shown:
            logging.enable_progress_bar()
