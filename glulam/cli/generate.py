"""`glulam generate`: a model's answer to a prompt, as it is made."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from glulam.builder import BuildConfig, build
from glulam.checkpoint import HubUnreachableError
from glulam.cli import options, output
from glulam.cli.ranks import count_ranks, repeat_on_ranks
from glulam.cli.source import SeededSource, fetch, refuse_rebuilding, tokenizer_of
from glulam.cli.trial import Trial, check_runs_here
from glulam.distributed.job import has_other_ranks
from glulam.errors import ArgumentError, EngineError, require
from glulam.generation import LLM, SamplingParams, sources
from glulam.hf.texts import checking_text
from glulam.quantization.schemes import SchemeLike
from glulam.runtime.storage.folder import is_engine, read_config

_COMPILING_TOKENS = 2
"""The first token compiles the kernels of a prompt, and the second those of a step."""


def generate(
    context: typer.Context,
    model: options.ModelOrEngine,
    prompt: Annotated[str, typer.Argument(help="What to ask, or the text to continue.")],
    raw: Annotated[bool, typer.Option("--raw", help="Skip the model's chat template.")] = False,
    adapter: options.Adapter = None,
    quant: options.Quant = None,
    group_size: options.GroupSize = None,
    tp: options.Ranks = None,
    dtype: options.DType = None,
    backend: options.Backend = "fastest",
    max_tokens: Annotated[
        int, options.count(most=options.MOST_TOKENS, help="The most tokens to generate.")
    ] = 256,
    max_seq_len: options.MaxSeqLen = None,
    temperature: Annotated[float | None, typer.Option(help="Sample, if above 0.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from this many tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample from this share.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    revision: Annotated[str | None, typer.Option(help="A hub id's branch, tag or commit.")] = None,
    tensorrt_dir: Annotated[
        Path | None, options.path(help="Also build TensorRT engines, into this folder.")
    ] = None,
    offline_fallback: options.OfflineFallback = False,
    as_json: output.Json = False,
) -> None:
    """Generate text from a model or an engine folder. It is greedy unless told to sample."""
    if not prompt or prompt != prompt.encode(errors="replace").decode():
        raise ArgumentError("the prompt is empty, or is not UTF-8 text")
    params = SamplingParams(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    scheme = options.scheme(quant, group_size)
    require("transformers", "a tokenizer", "'glulam[hf]'")
    if built := is_engine(Path(model)):
        refuse_rebuilding(
            model, adapter=adapter, quant=quant, dtype=dtype, tensorrt_dir=tensorrt_dir
        )
        ranks = _ranks_of_engine(model, tp, backend, max_seq_len)
    else:
        check_runs_here(backend)
        ranks = count_ranks(tp)
    work = f"Loading {model}" + ", and building TensorRT engines" * bool(tensorrt_dir)
    try:
        if ranks > 1 and not has_other_ranks():
            if not built:
                fetch(model, revision, adapter)
            repeat_on_ranks(ranks, context.obj, work)
            return
        with output.working(work):
            limits = BuildConfig(max_batch_size=1, max_seq_len=max_seq_len)
            if built:
                llm = LLM(model, revision=revision)
            else:
                part = sources.loaded(model, dtype, sources.this_rank(ranks), revision, adapter)
                llm = _build(part, scheme, str(backend), limits, tensorrt_dir)
    except HubUnreachableError:
        if not offline_fallback or adapter is not None:
            raise
        source = SeededSource(model, dtype)
        mlp, x = source.quantized(scheme, None), source.inputs(checking_text(), 128, "")
        Trial(tp, "auto" if backend == "fastest" else str(backend), 10).run(source, mlp, x, as_json)
        return
    chat = not raw and llm.tokenizer.chat_template
    results = _answer(
        llm, [{"role": "user", "content": prompt}] if chat else prompt, params, as_json
    )
    if tensorrt_dir:
        sizes = output.sizes([record.size for record in read_config(tensorrt_dir).ranks])
        output.note(f"TensorRT engines are in {tensorrt_dir}: {sizes}.")
    if as_json:
        output.print_json({"model": model, **results})
    output.note(_summary(results))


def _ranks_of_engine(folder: str, tp: int | None, backend: str | None, length: int | None) -> int:
    """An option may repeat what the engine was built with."""
    config = read_config(folder)
    if not config.language:
        raise ArgumentError(
            f"{folder} is no whole decoder; make one with `glulam build --layer all`"
        )
    if not config.language.checksums:
        raise ArgumentError(f"{folder} has no tokenizer; build it from a checkpoint that has one")
    ranks, positions = config.mapping.world_size, config.ranks[0].description.state[0].shape[2]
    refuse_rebuilding(
        folder,
        tp=None if tp == ranks else tp,
        backend=None if backend in ("fastest", "auto", config.backend) else backend,
        max_seq_len=None if length == positions else length,
    )
    check_runs_here(config.backend, "build it with --backend torch to run it on a CPU")
    return ranks if has_other_ranks() else count_ranks(ranks)


def _build(
    model: Any, scheme: SchemeLike, backend: str, limits: BuildConfig, folder: Path | None
) -> LLM:
    tokenizer = tokenizer_of(model)
    if folder:
        model = sources.quantized(model, scheme, lambda: tokenizer)
        build(model, limits, "tensorrt").save(folder)
    return LLM(sources.engine_of(model, scheme, lambda: tokenizer, backend, limits), tokenizer)


def _answer(llm: LLM, prompt: Any, params: SamplingParams, quiet: bool) -> dict[str, Any]:
    """Print the text as it comes. The clock starts once nothing is left to compile."""
    show: Callable[[str], None] = (lambda piece: None) if quiet else output.print_piece
    stream, text, start, untimed = llm.stream(prompt, params), "", 0.0, 0
    for piece in stream:
        show(piece)
        text += piece
        if not untimed and (count := len(stream.token_ids)) >= _COMPILING_TOKENS:
            start, untimed = time.perf_counter(), count
    seconds, ids = time.perf_counter() - start, stream.token_ids
    show("" if text.endswith("\n") else "\n")
    if stream.finish_reason == "error":
        raise EngineError(f"the model gave NaN or an infinity after {len(ids)} tokens")
    device = llm.engine.device or sources.usual_device()
    return {
        "text": text,
        "token_ids": ids,
        "finish_reason": stream.finish_reason,
        "tokens_per_second": (len(ids) - untimed) / seconds if 0 < untimed < len(ids) else None,
        "backend": llm.engine.backend,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU",
        "ranks": llm.engine.mapping.world_size,
    }


def _summary(results: dict[str, Any]) -> str:
    count, rate, ranks = len(results["token_ids"]), results["tokens_per_second"], results["ranks"]
    made = f"{count} token{'s' * (count != 1)}"
    made += ", cut at the length limit" * (results["finish_reason"] == "length")
    place = f"{output.backend(results['backend'])} on {results['device']}"
    place += f", {ranks} ranks" * (ranks > 1)
    return f"{made}; {place}; " + (f"{rate:,.1f} tokens a second" if rate else "too few to time")
