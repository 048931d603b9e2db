"""`glulam build`: a checkpoint's MLP as an engine folder."""

from __future__ import annotations

import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from glulam import builder
from glulam.backends.choice import choose_backend
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.progress import reporting
from glulam.cli import options, output
from glulam.cli.source import Source, describe, dtypes_of, refuse_engine, scheme_name
from glulam.distributed.job import has_other_ranks
from glulam.errors import ArgumentError
from glulam.layers.mlp import MLP
from glulam.mapping import Mapping
from glulam.runtime import saving
from glulam.runtime.storage.folder import read_config
from glulam.transforms.shard import shard


def build(
    output_dir: Annotated[
        Path, options.path("--output-dir", "--output_dir", "-o", help="The engine folder to write.")
    ],
    checkpoint: Annotated[
        str | None,
        typer.Argument(
            help="A hub id, or a Hugging Face or TensorRT-LLM checkpoint's folder.",
            callback=options.expand_home,
        ),
    ] = None,
    checkpoint_dir: Annotated[
        str | None,
        options.path("--checkpoint-dir", "--checkpoint_dir", help="The checkpoint, as an option."),
    ] = None,
    layer: options.Layer = None,
    quant: options.Quant = None,
    calibration: options.Calibration = None,
    tp: options.Ranks = None,
    dtype: options.DType = None,
    backend: options.Backend = None,
    max_tokens: Annotated[
        int,
        options.count(
            "--max-tokens",
            "--max_num_tokens",
            most=options.MOST_TOKENS,
            help="The most run at once.",
        ),
    ] = 8192,
    opt_tokens: Annotated[
        int | None,
        options.count(
            "--opt-tokens",
            "--opt_num_tokens",
            most=options.MOST_TOKENS,
            help="The count to tune for.",
        ),
    ] = None,
    workers: Annotated[
        int, options.count(most=options.MOST_WORKERS, help="How many ranks are built at once.")
    ] = 1,
    as_json: output.Json = False,
) -> None:
    """Build an engine folder from one layer of a checkpoint, with TensorRT if it is installed."""
    model = checkpoint or checkpoint_dir
    if not model or (checkpoint and checkpoint_dir):
        raise ArgumentError("name one checkpoint, as the argument or with --checkpoint_dir")
    if has_other_ranks():
        raise ArgumentError("build writes every rank from one process; start it without mpirun")
    refuse_engine(model)
    source = Source(model, layer or 0, dtype)
    mlp, ranks = source.quantized(quant, calibration), tp or source.saved_ranks or 1
    backend = backend or ("tensorrt" if api.installed_name() else "auto")
    backend, start = choose_backend(backend, dtypes_of(mlp)), time.perf_counter()
    sizes = write_engine(output_dir, mlp, ranks, backend, max_tokens, opt_tokens, workers)
    seconds = time.perf_counter() - start
    if as_json:
        names = {"model": source.name, "folder": str(output_dir), "backend": backend}
        figures = {"ranks": ranks, "engine_bytes": sizes, "build_seconds": seconds}
        output.print_json({**names, "scheme": scheme_name(mlp), **figures})
        return
    launcher = ["mpirun", "-n", str(ranks)] * (ranks > 1)
    folder = f"./{output_dir}" if str(output_dir).startswith("-") else str(output_dir)
    output.print_facts(
        {
            "model": source.name,
            "layer": describe(mlp),
            "backend": output.backend(backend),
            "engine": f"{output.sizes(sizes)}, built in {output.duration(seconds)}",
            "run it": shlex.join([*launcher, "glulam", "run", folder]),
        }
    )


def write_engine(
    folder: Path,
    mlp: MLP,
    ranks: int,
    backend: str,
    max_tokens: int,
    opt_tokens: int | None,
    workers: int = 1,
) -> list[int]:
    """Shard `mlp`, build and save every rank, and return the size of each rank's file."""
    with saving(folder) as draft, output.progress() as bars:

        def build_rank(rank: int) -> None:
            bar = bars.add_task(f"Building rank {rank} for {backend}", total=1)
            with reporting(lambda share: bars.update(bar, completed=share)):
                part = shard(mlp, Mapping(ranks, rank, tp_size=ranks))
                draft.add(builder.build(part, max_tokens, backend, opt_tokens=opt_tokens))
            bars.update(bar, completed=1)

        with ThreadPoolExecutor(workers) as pool:  # TensorRT builds without the GIL
            list((pool.map if workers > 1 else map)(build_rank, range(ranks)))
    return [record.size for record in read_config(folder).ranks]
