"""`glulam build`: a checkpoint's MLP, or its whole decoder, as an engine folder."""

from __future__ import annotations

import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from glulam import builder
from glulam.backends.choice import choose_backend
from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.progress import reporting
from glulam.builder.decoders import capacity_of
from glulam.checkpoint import load_model
from glulam.cli import options, output
from glulam.cli.inspect import describe_cache
from glulam.cli.source import (
    Source,
    describe,
    dtypes_of,
    refuse_engine,
    scheme_name,
    tokenizer_of,
)
from glulam.distributed.job import has_other_ranks
from glulam.errors import ArgumentError
from glulam.generation.sources import quantized
from glulam.hf.inputs import saved_ranks
from glulam.mapping import Mapping
from glulam.quantization.schemes import SchemeLike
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
    adapter: options.Adapter = None,
    quant: options.Quant = None,
    group_size: options.GroupSize = None,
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
    max_batch_size: Annotated[
        int | None,
        options.count(
            "--max-batch-size",
            "--max_batch_size",
            most=options.MOST_TOKENS,
            help="How many sequences a decoder runs at once.",
        ),
    ] = None,
    max_seq_len: options.MaxSeqLen = None,
    workers: Annotated[
        int, options.count(most=options.MOST_WORKERS, help="How many ranks are built at once.")
    ] = 1,
    as_json: output.Json = False,
) -> None:
    """Build an engine folder from a checkpoint, with TensorRT if it is installed."""
    model = checkpoint or checkpoint_dir
    if not model or (checkpoint and checkpoint_dir):
        raise ArgumentError("name one checkpoint, as the argument or with --checkpoint_dir")
    if has_other_ranks():
        raise ArgumentError("build writes every rank from one process; start it without mpirun")
    refuse_engine(model)
    asked, whole = options.scheme(quant, group_size), layer == options.ALL
    limits: dict[str, Any] = {"max_batch_size": max_batch_size, "max_seq_len": max_seq_len}
    if whole:
        if calibration:
            raise ArgumentError("--calibration holds one MLP's inputs; a decoder takes a text")
        module = _decoder(model, adapter, dtype, asked, builder.BuildConfig(**limits))
        scheme = getattr(module.config.quantization.scheme, "name", None)
        name, facts = model, {"decoder": _describe_decoder(module.config, scheme)}
        facts |= {"adapter": adapter} if adapter else {}
    else:
        if max_batch_size or max_seq_len:
            raise ArgumentError("--max-batch-size and --max-seq-len are for --layer all")
        if adapter is not None:
            raise ArgumentError("--adapter is for --layer all")
        source = Source(model, int(layer or 0), dtype)
        module = source.quantized(asked, calibration)
        name, scheme, facts = source.name, scheme_name(module), {"layer": describe(module)}
    ranks = tp or saved_ranks(model) or 1
    backend = backend or ("tensorrt" if api.installed_name() else "auto")
    backend, start = choose_backend(backend, dtypes_of(module)), time.perf_counter()
    sizes = write_engine(
        output_dir, module, ranks, backend, max_tokens, opt_tokens, workers, **limits
    )
    seconds = time.perf_counter() - start
    if as_json:
        names = {"model": name, "folder": str(output_dir), "backend": backend}
        figures = {"ranks": ranks, "engine_bytes": sizes, "build_seconds": seconds}
        output.print_json({**names, "scheme": scheme, **figures})
        return
    folder, launcher = output.argument(output_dir), ["mpirun", "-n", str(ranks)] * (ranks > 1)
    command = (
        ["glulam", "generate", folder, "Your prompt"]
        if whole
        else [*launcher, "glulam", "run", folder]
    )
    output.print_facts(
        {
            "model": name,
            **facts,
            "backend": output.backend(backend),
            "engine": f"{output.sizes(sizes)}, built in {output.duration(seconds)}",
            "cache": describe_cache(read_config(output_dir)) if whole else None,
            "run it": shlex.join(command),
        }
    )


def _decoder(
    name: str,
    adapter: str | None,
    dtype: str | None,
    scheme: SchemeLike,
    limits: builder.BuildConfig,
) -> Any:
    with output.working(f"Loading {name}"):
        model = load_model(name, dtype, adapter=adapter)
    capacity_of(model, limits)  # to refuse them before the long work
    with output.working(f"Quantizing to {scheme}"):
        return quantized(model, scheme, lambda: tokenizer_of(model))


def _describe_decoder(config: Any, scheme: str | None) -> str:
    shape = f"{config.num_hidden_layers} layers of width {config.hidden_size}"
    return ", ".join(filter(None, (config.architecture, shape, config.dtype, scheme)))


def write_engine(
    folder: Path,
    module: torch.nn.Module,
    ranks: int,
    backend: str,
    max_tokens: int,
    opt_tokens: int | None,
    workers: int = 1,
    **limits: Any,
) -> list[int]:
    """Shard `module`, build and save every rank, and return the size of each rank's file."""
    with saving(folder) as draft, output.progress() as bars:

        def build_rank(rank: int) -> None:
            bar = bars.add_task(f"Building rank {rank} for {backend}", total=1)
            with reporting(lambda share: bars.update(bar, completed=share)):
                part = shard(module, Mapping(ranks, rank, tp_size=ranks))
                draft.add(builder.build(part, max_tokens, backend, opt_tokens=opt_tokens, **limits))
            bars.update(bar, completed=1)

        with ThreadPoolExecutor(workers) as pool:  # TensorRT builds without the GIL
            list((pool.map if workers > 1 else map)(build_rank, range(ranks)))
    return [record.size for record in read_config(folder).ranks]
