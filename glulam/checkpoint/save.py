"""`save_checkpoint`: MLPs as a TensorRT-LLM checkpoint, at any TP size."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from glulam import logger, safe_folder
from glulam._version import __version__
from glulam.checkpoint.files import CONFIG, Config, Files, Location, naming, reading
from glulam.checkpoint.load import open_checkpoint
from glulam.checkpoint.tensorrt_llm import (
    OPTIONS,
    PRODUCER,
    TensorRTLLMCheckpoint,
    algo_of,
    block_of,
    is_ours,
    names_of,
    rank_file,
)
from glulam.distributed import mpi
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError, CheckpointError, require
from glulam.layers.mlp import MLP
from glulam.mapping import Mapping
from glulam.transforms.copying import layers_with
from glulam.transforms.shard import shard


def save_checkpoint(
    model: torch.nn.Module | list[MLP] | Location, folder: Location, tp_size: int | None = None
) -> None:
    """Write the MLPs of `model` to `folder`, as config.json and one rank<N>.safetensors a rank.

    `model` is a module, a list of MLPs, or a checkpoint that `load_mlp` reads, which converts or
    re-shards it. Whole MLPs are divided among `tp_size` ranks. Given one rank's parts, it writes
    that rank's file, so every rank must call it. Nothing but the MLPs is written. The folder
    changes in one step, so a save that fails or is killed leaves what was there.
    """
    target = Path(folder).expanduser()
    if target.exists() and not target.is_dir():
        raise ArgumentError(f"{target} is a file; choose a folder")
    size = Mapping(tp_size=tp_size, world_size=tp_size).tp_size if tp_size is not None else 1
    ranks = [Mapping(size, rank, tp_size=size) for rank in range(size)]
    if isinstance(model, str | os.PathLike):
        _convert(model, target, ranks)
        return
    mlps = _mlps_of(model)
    _config(mlps)  # so that a refusal leaves no empty folder
    if mlps[0].tp_size == 1:
        with _staging(target) as stage:
            for rank in ranks:
                config = _write(stage, rank.rank, [shard(x, rank) if size > 1 else x for x in mlps])
            _publish(stage, config)
    elif tp_size not in (None, mlps[0].tp_size):
        raise ArgumentError(
            f"these MLPs are one of {mlps[0].tp_size} shards, not of tp_size={tp_size}; "
            "save them as they are, then pass that folder as the model"
        )
    else:
        _save_own_part(target, mlps)


def _convert(model: Location, target: Path, ranks: list[Mapping]) -> None:
    if Path(model).expanduser().resolve() == target.resolve():
        raise ArgumentError(f"{target} cannot be written while it is read; choose another folder")
    with reading(model) as files:
        open_checkpoint(files)  # so that a refusal leaves no empty folder
    with _staging(target) as stage:
        with reading(model) as files:
            source = open_checkpoint(files)
            for rank in ranks:
                mlps = [source.read(layer, None, rank) for layer in range(source.layers)]
                config = _write(stage, rank.rank, mlps)
        _publish(stage, config)
    if isinstance(source, TensorRTLLMCheckpoint) and not source.is_ours:
        logger.warning("%s has the MLPs of %s, and none of its other tensors", target, model)


def _mlps_of(model: Any) -> list[MLP]:
    """In a list, a layer that is there twice is two layers."""
    mlps: list[Any] = []
    for item in model if isinstance(model, list | tuple) else [model]:
        linears = layers_with("quantize_", item, "save")
        modules = item.named_modules(remove_duplicate=False)
        found = [module for _, module in modules if hasattr(module, "as_config")]
        inside = {linear for mlp in found for linear in mlp.named_linears().values()}
        for path in (path for path, linear in linears.items() if linear not in inside):
            raise ArgumentError(f"{path or 'a linear'} is not in an MLP, so it has no place")
        mlps += found
    if not mlps:
        raise ArgumentError("the list has no glulam layer to save")
    return mlps


def _save_own_part(target: Path, mlps: list[MLP]) -> None:
    mapping, group = mlps[0].proj.mapping, tuple(mlps[0].tp_group or ())
    live = mpi.mpi_rank() in group and max(group) < mpi.mpi_world_size()
    if mapping is None and not live:
        raise ArgumentError("cannot tell which rank these shards are for; make them with shard()")
    rank = mapping.tp_rank if mapping else group.index(mpi.mpi_rank())
    if live:
        _save_together(target, mlps, rank, group)
        return
    with _staging(target) as stage:
        config, older = _write(stage, rank, mlps), safe_folder.current(target, CONFIG)
        another = older.exists() and older.read_bytes() != _encoded(config)
        if another or safe_folder.current(target, rank_file(rank)).exists():
            raise ArgumentError(
                f"{target} holds a checkpoint, whose other ranks would be mixed with this one; "
                "choose an empty folder, or save the whole MLPs with tp_size"
            )
        _publish(stage, config)


def _save_together(target: Path, mlps: list[MLP], rank: int, group: tuple[int, ...]) -> None:
    """Ranks that see the same folder write into the stage of the first of them."""
    together = partial(mpi.together, group, "save_checkpoint")
    with ExitStack() as stack:
        names = together(lambda: stack.enter_context(_staging(target)).name)
        stage = next(target / name for name in names if (target / name).is_dir())
        configs = together(lambda: _write(stage, rank, mlps))
        if any(config != configs[0] for config in configs):
            raise ArgumentError("the ranks hold parts of different models, so nothing was saved")
        leads = stage.name == names[group.index(mpi.mpi_rank())]
        together(lambda: _publish(stage, configs[0]) if leads else None)


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    with _explained(target), safe_folder.staging(target, _check_is_ours) as stage:
        yield stage


def _explained(target: Path) -> AbstractContextManager[None]:
    return safe_folder.explained(CheckpointError, f"save the checkpoint in {target}")


def _check_is_ours(target: Path) -> None:
    with naming(target):
        if (files := Files(target)).find(CONFIG) and not is_ours(files.config()):
            raise CheckpointError("this folder holds another model; choose an empty one")


def _write(stage: Path, rank: int, mlps: list[MLP]) -> Config:
    """Write one rank's file, and give the config that goes with it."""
    config, tensors, seen = _config(mlps), {}, set()
    for layer, mlp in enumerate(mlps):
        for name, linear in mlp.named_linears().items():
            names = names_of(f"{block_of(layer)}.{name}", linear.scheme)
            for key, data in linear.stored_tensors().items():
                data = data.flatten() if names[key].endswith("per_channel_scale") else data
                shared = data.untyped_storage() in seen  # safetensors refuses shared memory
                seen.add(data.untyped_storage())
                tensors[names[key]] = data.to("cpu", copy=shared).contiguous()
    safetensors, path = (
        require("safetensors.torch", "writing a checkpoint"),
        stage / rank_file(rank),
    )
    with _explained(stage.parent):
        path.touch()
        mode = path.stat().st_mode  # safetensors would make the file private, whatever the umask
        try:
            safetensors.save_file(tensors, path)
        except require("safetensors", "writing a checkpoint").SafetensorError as error:
            raise OSError(error) from error
        path.chmod(mode)
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return config


def _encoded(config: Config) -> bytes:
    return f"{json.dumps(config, indent=2)}\n".encode()


def _publish(stage: Path, config: Config) -> None:
    stale = safe_folder.ranks_from(config["mapping"]["tp_size"], "safetensors")
    with _explained(stage.parent):
        safe_folder.publish(stage, _encoded(config), stale)


def _config(mlps: list[MLP]) -> Config:
    shared = _settings(mlps[0])
    for layer, mlp in enumerate(mlps):
        for key, value in _settings(mlp).items():
            if value != shared[key]:
                raise ArgumentError(
                    f"a checkpoint has one {key}, but layer 0 has {shared[key]} and "
                    f"layer {layer} has {value}; save them apart"
                )
    schemes = {
        f"{block_of(layer)}.{name}": linear.scheme
        for layer, mlp in enumerate(mlps)
        for name, linear in mlp.named_linears().items()
    }
    used = {scheme.name: scheme for scheme in schemes.values() if scheme}
    if len(used) > 1:
        raise ArgumentError(
            f"a checkpoint has one scheme, not {sorted(used)}; save the layers apart"
        )
    excluded = [path for path, scheme in schemes.items() if used and scheme is None]
    return {
        "producer": {"name": PRODUCER, "version": __version__},
        **shared,
        "num_hidden_layers": len(mlps),
        "quantization": {
            "quant_algo": algo_of(*used.values()) if used else None,
            "exclude_modules": excluded or None,
        },
    }


def _settings(mlp: MLP) -> Config:
    described = mlp.as_config()
    options = dict(described.options)
    if "act_params" in options:  # as pairs, since a key that is null would be read as unset
        options["act_params"] = sorted(options["act_params"].items())
    return {
        "architecture": "GatedMLP" if "gate" in described.schemes else "MLP",
        "dtype": dtype_name(described.dtype),
        "hidden_size": described.hidden_size,
        "intermediate_size": described.ffn_hidden_size,
        "hidden_act": described.hidden_act,
        "mlp_bias": described.bias,
        OPTIONS: options,
        "mapping": {"world_size": mlp.tp_size, "tp_size": mlp.tp_size, "pp_size": 1},
    }
