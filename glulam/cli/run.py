"""`glulam run`: an engine folder, or the whole job for a checkpoint."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import torch

from glulam.checkpoint import HubUnreachableError
from glulam.cli import options, output
from glulam.cli.arrays import check_name, random_input, read_input, write_tensor
from glulam.cli.execute import execute
from glulam.cli.source import SeededSource, Source, refuse_rebuilding
from glulam.cli.trial import Trial
from glulam.distributed.job import launcher_rank
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError
from glulam.graph.shapes import DYNAMIC, spec_of
from glulam.hf.texts import checking_text
from glulam.layers.moe import Block
from glulam.runtime import load_engine
from glulam.runtime.storage.folder import is_engine, read_config

_MOST_CALLS = 10**7


def run(
    model: options.ModelOrEngine,
    layer: options.Layer = None,
    quant: options.Quant = None,
    group_size: options.GroupSize = None,
    calibration: options.Calibration = None,
    tp: options.Ranks = None,
    dtype: options.DType = None,
    backend: options.Backend = None,
    tokens: Annotated[
        int, options.count(most=options.MOST_TOKENS, help="How many to run, without --input.")
    ] = 128,
    input_file: Annotated[
        Path | None, options.path("--input", help="The input, as .npy or .safetensors.")
    ] = None,
    output_file: Annotated[
        Path | None, options.path("--output", help="Save the result, as .npy or .safetensors.")
    ] = None,
    repeat: Annotated[int, options.count(most=_MOST_CALLS, help="How many calls are timed.")] = 10,
    offline_fallback: options.OfflineFallback = False,
    as_json: output.Json = False,
) -> None:
    """Load, quantize, shard, build, run and check one layer of a model, or run an engine folder."""
    if output_file:
        check_name(output_file)
    scheme = options.scheme(quant, group_size)
    built = is_engine(Path(model))
    if layer == options.ALL or (built and read_config(model).language):
        command = shlex.join(["glulam", "generate", output.argument(model), "Your prompt"])
        raise ArgumentError(f"run takes one layer; for a whole decoder, use `{command}`")
    if built:
        shaping = {"layer": layer, "quant": quant, "calibration": calibration}
        refuse_rebuilding(model, **shaping, tp=tp, dtype=dtype, backend=backend)
        y = _run_engine(Path(model), input_file, tokens, repeat, as_json)
    else:
        trial = Trial(tp, backend or "auto", repeat)

        def prepare(source: Source) -> tuple[Source, Block, torch.Tensor]:
            mlp = source.quantized(scheme, calibration)
            if input_file:
                return source, mlp, read_input(input_file, mlp.dtype)
            return source, mlp, source.inputs(checking_text(), tokens, "--input")

        try:
            prepared = prepare(Source(model, int(layer or 0), dtype))
        except HubUnreachableError:
            if not offline_fallback:
                raise
            prepared = prepare(SeededSource(model, dtype))
        y = trial.run(*prepared, as_json)
    if y.is_floating_point() and not y.isfinite().all():
        output.note(f"The result has infinities or NaNs; {dtype_name(y.dtype)} may be too narrow.")
    if output_file and launcher_rank() == 0:
        write_tensor(output_file, "y", y)


def _run_engine(
    folder: Path, input_file: Path | None, tokens: int, repeat: int, as_json: bool
) -> torch.Tensor:
    engine = load_engine(folder)
    if len(engine._inputs) > 1 or not isinstance(engine._signature.result, str):
        raise ArgumentError(f"{folder} takes or gives several tensors; call it with load_engine")
    if input_file:
        x = read_input(input_file, engine.dtype)
    else:
        shape = [tokens if length == DYNAMIC else length for length in engine._inputs[0].shape]
        x = random_input(shape, torch.Generator().manual_seed(0)).to(engine.dtype)
    y, device, seconds = execute(engine, x, repeat)
    place = {"backend": engine.backend, "device": device, "ranks": engine.mapping.world_size}
    if as_json:
        shapes = {"input_shape": x.shape, "output_shape": y.shape, "dtype": dtype_name(y.dtype)}
        output.print_json({"folder": str(folder), **place, **shapes, "seconds": seconds})
    else:
        facts = {
            "input": f"{spec_of(x)}, {f'from {input_file}' if input_file else 'random'}",
            "output": spec_of(y),
            "time": f"{output.duration(seconds)} a call",
        }
        output.print_facts({"engine": folder, **place, **facts})
    return y
