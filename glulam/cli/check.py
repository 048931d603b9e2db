"""`glulam check`: what a quantization scheme costs a model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import torch
import typer

from glulam.checkpoint import load_model
from glulam.checkpoint.files import Files, naming
from glulam.checkpoint.quantized import quantization_of
from glulam.cli import options, output
from glulam.cli.source import refuse_engine, tokenizer_of
from glulam.errors import ArgumentError, CheckpointError
from glulam.hf.pretrained import Pretrained
from glulam.hf.quality import quantize_and_compare, quantize_decoder_and_compare
from glulam.hf.texts import CALIBRATION_TOKENS, WINDOW, Text, calibration_text, checking_text
from glulam.transforms.quantize import chosen_scheme
from glulam.transforms.report import usual_error


def check(
    model: Annotated[
        str,
        typer.Argument(
            help="A Hugging Face hub id or folder, in floats.", callback=options.expand_home
        ),
    ],
    quant: options.Quant,
    group_size: options.GroupSize = None,
    layer: Annotated[
        str | None,
        typer.Option(
            help="all quantizes a whole decoder, attention too.", show_default="every MLP"
        ),
    ] = None,
    text: Annotated[
        Path | None,
        options.path(help="A text file to measure on.", show_default="part of Python's manual"),
    ] = None,
    tokens: Annotated[
        int,
        typer.Option(min=2, max=options.MOST_TOKENS, help="The most tokens of the text to use."),
    ] = 2048,
    exclude: Annotated[
        list[str] | None,
        typer.Option(help="Layers to leave in floats, such as layers.0; may be repeated."),
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, float16 or bfloat16.")] = "float32",
    as_json: output.Json = False,
) -> None:
    """Quantize a model; print each block's error, and perplexity before and after."""
    if layer not in (None, options.ALL):
        raise typer.BadParameter("check takes only --layer all; --exclude leaves layers out")
    refuse_engine(model)
    scheme = chosen_scheme(options.scheme(quant, group_size))
    checked = _read(text) if text else checking_text()
    calibrated = calibration_text() if scheme.static else None
    with output.working(f"Loading {model}"):
        with naming(model):
            if quantization_of(Files(model).config()).targets:
                raise CheckpointError("it is quantized already; pass the float model")
        source = (_Decoder if layer else Pretrained)(model, dtype)
        source.model.to("cuda" if torch.cuda.is_available() else "cpu")
    batches = source.batches(checked.content, tokens)
    calibration = source.batches(calibrated.content, CALIBRATION_TOKENS) if calibrated else None
    with output.working(f"Running the model before and after {quant}"):
        compare = quantize_decoder_and_compare if layer else quantize_and_compare
        quality = compare(source.model, scheme, batches, calibration, exclude or ())
    usual = usual_error(scheme)
    if large := [name for name, error in quality.errors.items() if not error <= usual]:
        output.note(f"Errors above {usual:.0%}, which --exclude avoids: {', '.join(large)}")
    before, after = quality.before, quality.after
    used = sum(batch["input_ids"].numel() for batch in batches)
    if as_json:
        output.print_json(
            {
                "model": model,
                "scheme": quant,
                "text": checked.name,
                "tokens": used,
                "calibration": calibrated and calibrated.name,
                "errors": quality.errors,
                "perplexity_before": before,
                "perplexity_after": after,
            }
        )
        return
    output.print_table(["layer", "error"], [(n, f"{e:.2%}") for n, e in quality.errors.items()])
    output.console().print()
    change = "none, as no next token is predicted"
    if before and after:
        change = f"{before:.3f} before, {after:.3f} after ({after / before - 1:+.2%})"
    output.print_facts(
        {
            "model": f"{model}, {dtype}, on {next(source.model.parameters()).device}",
            "scheme": quant,
            "calibration": calibrated and calibrated.name,
            "text": f"{used:,} tokens of {checked.name}",
            "perplexity": change,
        }
    )


class _Decoder:
    """A decoder of ours, which reads a text as `Pretrained` does."""

    def __init__(self, name: str, dtype: str) -> None:
        self.model = load_model(name, dtype)
        self._tokenizer = tokenizer_of(self.model)

    def batches(self, text: str, tokens: int) -> list[dict[str, torch.Tensor]]:
        if not (ids := self._tokenizer.encode(text, verbose=False)[:tokens]):
            raise ArgumentError("the text has no tokens")
        row = torch.tensor([ids], device=next(self.model.parameters()).device)
        window = min(WINDOW, self.model.config.max_position_embeddings or WINDOW)
        return [{"input_ids": part} for part in row.split(window, 1)]


def _read(path: Path) -> Text:
    """UTF-8, or UTF-16 with its byte-order mark, with any line ends."""
    encoding = "utf-16" if path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        content = path.read_text(encoding)
    except UnicodeError as error:
        raise ArgumentError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    if not content.strip():
        raise ArgumentError(f"{path} is empty; pass a file of text")
    return Text(str(path), content)
