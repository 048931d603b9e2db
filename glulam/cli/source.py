"""Where a command's model or MLP, and its inputs, come from."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from glulam.builder.decoders import language_of
from glulam.checkpoint.decoders import decoder_of
from glulam.checkpoint.files import reading
from glulam.checkpoint.load import load_mlp
from glulam.checkpoint.peft.adapter import Adapter
from glulam.checkpoint.tensors import Tensors
from glulam.checkpoint.text import tokenizer_files
from glulam.cli import output
from glulam.cli.arrays import random_input, read_input
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError, CheckpointError
from glulam.generation.text import load_tokenizer
from glulam.hf.inputs import inputs_from, saved_ranks
from glulam.hf.pretrained import Pretrained
from glulam.hf.texts import CALIBRATION_TOKENS, Text, calibration_text
from glulam.layers.mlp import GatedMLP
from glulam.layers.moe import Block
from glulam.quantization.schemes import SchemeLike
from glulam.runtime.storage.folder import is_engine
from glulam.transforms.quantize import chosen_scheme, needs_quantizing, quantize_model


class Source:
    """One layer of a checkpoint. The whole model is loaded only if inputs are asked of it."""

    def __init__(self, model: str, layer: int, dtype: str | None) -> None:
        self.name, self._model, self._layer = f"{model}, layer {layer}", model, layer
        with output.working(f"Loading {self.name}"):
            self.mlp = load_mlp(model, layer, dtype)

    @cached_property
    def _pretrained(self) -> Pretrained:
        return Pretrained(self._model)

    def inputs(self, text: Text, tokens: int, option: str) -> torch.Tensor:
        """What the model gives this MLP for `text`. `option` is the way to bring one's own."""
        if saved_ranks(self._model):
            raise ArgumentError(
                f"a TensorRT-LLM checkpoint cannot read a text; give the MLP's inputs as {option}"
            )
        with output.working(f"Running the model on {text.name}"):
            return inputs_from(self._pretrained, self._layer, self.mlp.dtype, text.content, tokens)

    def quantized(self, scheme: SchemeLike, calibration: Path | None) -> Block:
        """The MLP in `scheme`. One that is in it already stays as it is."""
        wanted = needs_quantizing(self.mlp.fc.scheme, scheme)
        static = wanted and not self.mlp.fc.scheme and chosen_scheme(scheme).static
        if calibration and not static:
            raise ArgumentError("--calibration serves only --quant fp8, on a float checkpoint")
        if not static:
            return quantize_model(self.mlp, scheme) if wanted else self.mlp
        if calibration:
            x = read_input(calibration, self.mlp.dtype)
        else:
            x = self.inputs(calibration_text(), CALIBRATION_TOKENS, "--calibration")
        return quantize_model(self.mlp, scheme, [x])


class SeededSource(Source):
    """A random block in the shape of a small Llama's, with random inputs."""

    def __init__(self, unreachable: str, dtype: str | None) -> None:
        output.note(
            f"There is no network to fetch {unreachable}; using a seeded Llama-shaped block."
        )
        self.name = "a seeded Llama-shaped block"
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.mlp = GatedMLP(576, 1536, "silu", bias=False, dtype=dtype or "bfloat16")
        self._generator = torch.Generator().manual_seed(1)

    def inputs(self, text: Text, tokens: int, option: str) -> torch.Tensor:
        return random_input([tokens, self.mlp.hidden_size], self._generator).to(self.mlp.dtype)


def fetch(model: str, revision: str | None, adapter: str | None = None) -> None:
    """Bring a hub id's files into the cache, so that ranks do not wait for them unseen."""
    if adapter is not None:
        with output.working(f"Fetching {adapter}"):
            Adapter(adapter)
    with output.working(f"Fetching {model}"), reading(model, revision) as files:
        config = files.config()
        if not files.folder and "model_type" in config:
            decoder_of(config)
            list(Tensors(files).values())
            tokenizer_files(files)


def tokenizer_of(model: Any) -> Any:
    """The one that a whole decoder came with."""
    if not model.tokenizer_files:
        raise CheckpointError("the checkpoint has no tokenizer; put its files into the folder")
    return load_tokenizer(language_of(model))


def refuse_rebuilding(folder: str, **options: object) -> None:
    """An engine folder takes none of the options that shape an engine."""
    if given := [f"--{k.replace('_', '-')}" for k, value in options.items() if value is not None]:
        raise ArgumentError(
            f"{folder} is already built; give {' and '.join(given)} to `glulam build`"
        )


def refuse_engine(model: str) -> None:
    """An engine folder has a config.json too, so it is easily taken for a checkpoint."""
    if is_engine(Path(model)):
        raise ArgumentError(f"{model} is an engine folder; name the checkpoint it was built from")


def scheme_name(mlp: Block) -> str | None:
    return mlp.fc.scheme.name if mlp.fc.scheme else None


def dtypes_of(model: torch.nn.Module) -> set[torch.dtype]:
    return {parameter.dtype for parameter in model.parameters()}


def describe(mlp: Block) -> str:
    """Such as "GatedMLP 576 -> 1536 -> 576, silu, bfloat16, fp8"."""
    shape = f"{type(mlp).__name__} {mlp.hidden_size} -> {mlp.ffn_hidden_size} -> {mlp.hidden_size}"
    experts = f"{mlp.top_k} of {mlp.num_experts} experts" if hasattr(mlp, "routing") else None
    parts = shape, experts, mlp.hidden_act, dtype_name(mlp.dtype), scheme_name(mlp)
    return ", ".join(filter(None, parts))
