"""`glulam inspect`: what an engine folder holds."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from glulam.backends.program import Description, Step
from glulam.cli import options, output
from glulam.dtypes import dtype_name
from glulam.errors import EngineError
from glulam.graph.shapes import spec_of
from glulam.runtime.loading import verify_files
from glulam.runtime.storage.config import EngineConfig
from glulam.runtime.storage.language import Language
from glulam.safe_folder import CONFIG, current


def inspect(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="ENGINE_DIR", help="An engine folder.", callback=options.expand_home
        ),
    ],
    as_json: output.Json = False,
) -> None:
    """Check an engine folder's files, and show its shapes and steps. This needs no GPU."""
    if folder.is_file():
        raise EngineError(f"{folder} is a file; pass the engine folder that holds it")
    if not folder.is_dir():
        raise EngineError(f"there is no folder {folder}; make one with `glulam build`")
    config = verify_files(folder)
    if as_json:
        output.print_json(json.loads(current(folder, CONFIG).read_bytes()))
        return
    description, mapping = config.ranks[0].description, config.mapping
    output.print_facts(
        {
            "engine": f"{folder}, from glulam {config.glulam_version}",
            "backend": config.tensorrt_version or config.backend,
            "ranks": f"{mapping.world_size} (tp_size {mapping.tp_size})",
            "files": f"{output.sizes([rank.size for rank in config.ranks])}; checksums match",
            **(_decoder_facts(config, config.language) if config.language else _ports(description)),
        }
    )
    output.console().print()
    if config.language:
        output.print_table(
            ["layer", "steps", "operations", "kernels"], _by_layer(description.steps)
        )
    else:
        output.print_table(Step._fields, description.steps)


def _ports(description: Description) -> dict[str, str | None]:
    return {
        "input": ", ".join(f"{dtype_name(x.dtype)} {x.range(0)}" for x in description.inputs),
        "output": ", ".join(str(spec_of(y)) for y in description.outputs),
        "state": ", ".join(str(spec_of(x)) for x in description.state) or None,
    }


def _decoder_facts(config: EngineConfig, language: Language) -> dict[str, str | None]:
    description, ends = config.ranks[0].description, ", ".join(map(str, language.end_ids))
    products = (step.precision for step in description.steps if "linear" in step.operation)
    return {
        "family": language.model_type or None,
        "linears": "; ".join(dict.fromkeys(products)),
        "cache": describe_cache(config),
        "vocabulary": f"{description.outputs[0].shape[-1]:,} tokens",
        "end tokens": ends or None,
        "tokenizer": ", ".join(language.checksums) or "none",
    }


def describe_cache(config: EngineConfig) -> str:
    """A decoder's slots, and the memory that they take."""
    slots, _, positions, _ = config.ranks[0].description.state[0].shape
    sizes = output.sizes([rank.description.state_bytes for rank in config.ranks])
    return f"{slots:,} sequence{'s' * (slots > 1)} of {positions:,} tokens, {sizes}"


def _by_layer(steps: Sequence[Step]) -> Iterator[tuple[object, ...]]:
    """A row for each layer, in which all that differ only in their number count as one."""
    layers: dict[str, list[Step]] = {}
    for step in steps:
        paths = re.sub(r"(^|(?<=, ))\w+\.(transformer\.)?", "", step.layer)
        layers.setdefault(re.sub(r"\.\d+\b", ".*", paths), []).append(step)
    for layer, own in layers.items():
        operations = dict.fromkeys(x for step in own for x in step.operation.split(" + "))
        kernels = dict.fromkeys(step.kernel for step in own)
        yield layer or "(others)", len(own), ", ".join(operations), "; ".join(kernels)
