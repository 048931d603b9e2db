"""`glulam inspect`: what an engine folder holds."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from glulam.backends.program import Step
from glulam.cli import options, output
from glulam.dtypes import dtype_name
from glulam.errors import EngineError
from glulam.graph.shapes import spec_of
from glulam.runtime.loading import verify_files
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
    inputs = [f"{dtype_name(x.dtype)} {x.range(0)}" for x in description.inputs]
    output.print_facts(
        {
            "engine": f"{folder}, from glulam {config.glulam_version}",
            "backend": config.tensorrt_version or config.backend,
            "ranks": f"{mapping.world_size} (tp_size {mapping.tp_size})",
            "files": f"{output.sizes([rank.size for rank in config.ranks])}; checksums match",
            "input": ", ".join(inputs),
            "output": ", ".join(str(spec_of(y)) for y in description.outputs),
            "state": ", ".join(str(spec_of(x)) for x in description.state) or None,
        }
    )
    output.console().print()
    output.print_table(Step._fields, description.steps)
