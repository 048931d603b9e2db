"""From anything that `LLM` takes to a decoder's engine."""

from __future__ import annotations

import copy
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from glulam.backends.room import check_room
from glulam.builder import BuildConfig, build, decoders
from glulam.checkpoint import load_model
from glulam.checkpoint.files import Location
from glulam.checkpoint.peft.adapter import apply_lora
from glulam.distributed import mpi
from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, ParallelError
from glulam.generation.text import needed
from glulam.hf.texts import CALIBRATION_TOKENS, WINDOW, calibration_text
from glulam.mapping import Mapping
from glulam.quantization.schemes import SchemeLike
from glulam.runtime import Engine, load_engine
from glulam.runtime.decoder import DecoderEngine
from glulam.runtime.storage.folder import is_engine
from glulam.transforms.quantize import chosen_scheme, needs_quantizing, quantize_model
from glulam.transforms.shard import shard


def built(source: Any) -> DecoderEngine | None:
    """The engine that `source` is, or whose folder it names."""
    if isinstance(source, str | os.PathLike) and is_engine(Path(source).expanduser()):
        source = load_engine(source)
    if isinstance(source, Engine) and not isinstance(source, DecoderEngine):
        raise ArgumentError(
            f"{source!r} is no whole decoder; build one with glulam.build(glulam.load_model(...)), "
            "or `glulam build --layer all`"
        )
    return source if isinstance(source, DecoderEngine) else None


def this_rank(tp_size: int) -> Mapping | None:
    if tp_size == 1:
        return None
    if (ranks := mpi.mpi_world_size()) % tp_size:
        command = shlex.join(["mpirun", "-n", str(tp_size), "python", *sys.argv])
        raise ParallelError(
            f"tensor_parallel_size={tp_size} needs as many ranks, and this job has {ranks}; "
            f"start it with `{command}`"
        )
    return Mapping(ranks, mpi.mpi_rank(), tp_size=tp_size)


def loaded(
    source: Any,
    dtype: DTypeLike,
    mapping: Mapping | None,
    revision: str | None,
    adapter: Location | None = None,
) -> Any:
    """A rank's part of a checkpoint or of a model in memory. That model is never changed."""
    if not decoders.is_decoder(source):
        return load_model(source, dtype, mapping, revision=revision, adapter=adapter)
    if revision is not None:
        raise ArgumentError("revision= is for a hub id, and this model is loaded already")
    if adapter is not None:  # after a cast, so that it is merged in the dtype that will run
        source = apply_lora(_cast(source, dtype), adapter)
    is_divided = mapping == replace(source.config.mapping, moe_ep_size=1)
    return _cast(shard(source, mapping) if mapping and not is_divided else source, dtype)


def _cast(model: Any, dtype: DTypeLike) -> Any:
    if dtype is None or as_float_dtype(dtype) == as_float_dtype(model.config.dtype):
        return model
    return copy.deepcopy(model).to(as_float_dtype(dtype))


def quantized(model: Any, scheme: SchemeLike, tokenizer: Callable[[], Any]) -> Any:
    """A static scheme is calibrated on a text. A model that is in `scheme` stays as it is."""
    present = model.config.quantization.scheme
    if not needs_quantizing(present, scheme):
        return model
    chosen, batches = chosen_scheme(scheme), None
    if chosen.static and not present:
        purpose = f"calibrating {chosen.name} on a text, in place of quantize_model,"
        ids = needed(tokenizer(), purpose).encode(calibration_text().content, verbose=False)
        row = min(WINDOW, model.config.max_position_embeddings or WINDOW)
        device = next(model.parameters()).device
        batches = torch.tensor([ids[:CALIBRATION_TOKENS]], device=device).split(row, 1)
    return quantize_model(model, chosen, batches, report=False)


def usual_device() -> torch.device:
    return mpi.rank_device() if torch.cuda.is_available() else torch.device("cpu")


def engine_of(
    model: Any, scheme: SchemeLike, tokenizer: Callable[[], Any], backend: str, limits: BuildConfig
) -> DecoderEngine:
    """A cache that cannot fit is refused before the model is quantized or built."""
    check_room(usual_device(), decoders.cache_bytes(model, decoders.capacity_of(model, limits)))
    engine = build(quantized(model, scheme, tokenizer), limits, backend)
    assert isinstance(engine, DecoderEngine)
    return engine
