"""`save_checkpoint`: MLPs as a TensorRT-LLM checkpoint, at any TP size."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from glulam import logger
from glulam._version import __version__
from glulam.checkpoint.files import CONFIG, Config, Files, Location, naming
from glulam.checkpoint.load import open_checkpoint
from glulam.checkpoint.tensorrt_llm import (
    ALGOS,
    OPTIONS,
    PRODUCER,
    TensorRTLLMCheckpoint,
    block_of,
    is_ours,
    names_of,
    rank_file,
)
from glulam.distributed import mpi
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError, CheckpointError, require
from glulam.functional.registry import find_activation
from glulam.layers.mlp import MLP, GatedMLP
from glulam.mapping import Mapping
from glulam.parameter import Scale
from glulam.transforms.rebuild import units
from glulam.transforms.shard import shard


def save_checkpoint(
    model: torch.nn.Module | list[MLP] | Location, folder: Location, tp_size: int | None = None
) -> None:
    """Write the MLPs of `model` to `folder`, as config.json and one rank<N>.safetensors a rank.

    `model` is a module, a list of MLPs, or a checkpoint that `load_mlp` reads, which converts or
    re-shards it. Whole MLPs are divided among `tp_size` ranks. Given one rank's parts, it writes
    that rank's file, so every rank must call it. Nothing but the MLPs is written.
    """
    target = Path(folder).expanduser()
    _check_target(target, model)
    size = Mapping(tp_size=tp_size, world_size=tp_size).tp_size if tp_size is not None else 1
    ranks = [Mapping(size, rank, tp_size=size) for rank in range(size)]
    if isinstance(model, str | os.PathLike):
        with naming(model):
            source = open_checkpoint(model)
            for rank in ranks:
                mlps = [source.read(layer, None, rank) for layer in range(source.layers)]
                _write(target, rank.rank, mlps, last=rank is ranks[-1])
        if isinstance(source, TensorRTLLMCheckpoint) and not source.is_ours:
            logger.warning("%s has the MLPs of %s, and none of its other tensors", target, model)
        return
    mlps = _mlps_of(model)
    if mlps[0].tp_size == 1:
        for rank in ranks:
            _write(target, rank.rank, [shard(mlp, rank) for mlp in mlps], last=rank is ranks[-1])
    elif tp_size not in (None, mlps[0].tp_size):
        raise ArgumentError(
            f"these MLPs are one of {mlps[0].tp_size} shards, not of tp_size={tp_size}; "
            "save them as they are, then pass that folder as the model"
        )
    else:
        _write_own_part(target, mlps)


def _check_target(target: Path, model: object) -> None:
    if target.exists() and not target.is_dir():
        raise ArgumentError(f"{target} is a file; choose a folder")
    if (
        isinstance(model, str | os.PathLike)
        and Path(model).expanduser().resolve() == target.resolve()
    ):
        raise ArgumentError(f"{target} cannot be written while it is read; choose another folder")
    if (target / CONFIG).exists():
        with naming(target):
            if not is_ours(Files(target).config()):
                raise CheckpointError("this folder holds another model; choose an empty one")


def _mlps_of(model: torch.nn.Module | list[MLP]) -> list[MLP]:
    found = units(torch.nn.ModuleList(model) if isinstance(model, list | tuple) else model, "save")
    for unit in found:
        if not isinstance(unit.module, MLP):
            raise ArgumentError(f"{unit.path or 'a linear'} is not in an MLP, so it has no place")
        if type(unit.module).forward not in (MLP.forward, GatedMLP.forward):
            raise ArgumentError(
                f"{type(unit.module).__name__} has a forward of its own, which a checkpoint "
                "cannot hold; save its state_dict, or build an engine"
            )
    return [unit.module for unit in found if isinstance(unit.module, MLP)]


def _write_own_part(target: Path, mlps: list[MLP]) -> None:
    mapping, group = mlps[0].proj.mapping, tuple(mlps[0].tp_group or ())
    live = mpi.mpi_rank() in group and max(group) < mpi.mpi_world_size()
    if mapping is None and not live:
        raise ArgumentError("cannot tell which rank these shards are for; make them with shard()")
    rank = mapping.tp_rank if mapping else group.index(mpi.mpi_rank())
    if live:
        meet = partial(mpi.exchange, group, "save_checkpoint", None)
        _write(target, rank, mlps, last=True, written=meet)
        meet()  # so that any rank may read any file
        return
    config = json.loads(json.dumps(_config(mlps)))
    another = (target / CONFIG).exists() and json.loads((target / CONFIG).read_bytes()) != config
    if another or (target / rank_file(rank)).exists():
        raise ArgumentError(
            f"{target} holds a checkpoint, whose other ranks would be mixed with this one; "
            "choose an empty folder, or save the whole MLPs with tp_size"
        )
    _write(target, rank, mlps, last=True)


def _write(
    target: Path,
    rank: int,
    mlps: list[MLP],
    last: bool,
    written: Callable[[], object] = lambda: None,
) -> None:
    """Only the `last` file brings the config, so that a save that broke off cannot be loaded.

    `written` is called before the rank's file replaces an older one.
    """
    config, tensors = _config(mlps), {}
    for layer, mlp in enumerate(mlps):
        for name, linear in mlp._linears().items():
            names = names_of(f"{block_of(layer)}.{name}", linear.scheme)
            for key, parameter in linear.named_parameters(recurse=False):
                data = parameter.checked() if isinstance(parameter, Scale) else parameter
                data = linear._codes() if key == "weight" else data
                data = data.flatten() if names[key].endswith("per_channel_scale") else data
                tensors[names[key]] = data.detach().cpu().contiguous()
    safetensors = require("safetensors.torch", "writing a checkpoint")
    target.mkdir(parents=True, exist_ok=True)
    if not last:
        (target / CONFIG).unlink(missing_ok=True)
    with _replacing(target / rank_file(rank)) as path:
        safetensors.save_file(tensors, path)
        written()
    if last:
        with _replacing(target / CONFIG) as path:
            path.write_text(json.dumps(config, indent=2) + "\n")


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """Where to write a file, so that no reader, and no other rank, sees half of it."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield Path(scratch, path.name)
        Path(scratch, path.name).replace(path)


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
        for name, linear in mlp._linears().items()
    }
    used = sorted({scheme.name for scheme in schemes.values() if scheme})
    if len(used) > 1:
        raise ArgumentError(f"a checkpoint has one scheme, not {used}; save the layers apart")
    excluded = [path for path, scheme in schemes.items() if used and scheme is None]
    return {
        "producer": {"name": PRODUCER, "version": __version__},
        **shared,
        "num_hidden_layers": len(mlps),
        "quantization": {
            "quant_algo": ALGOS[used[0]] if used else None,
            "exclude_modules": excluded or None,
        },
    }


def _settings(mlp: MLP) -> Config:
    # As pairs, since a key that is null would be read as unset, and so as its default.
    options: Config = {"act_params": sorted(mlp.act_params.items())} if mlp.act_params else {}
    if mlp.gate_layout and mlp.gate_layout != find_activation(mlp.hidden_act).layout(None, None):
        options["layout"] = "gate_first" if mlp.gate_layout.gate_first else "gate_second"
        options["glu_interleave_size"] = mlp.gate_layout.interleave
    return {
        "architecture": "GatedMLP" if isinstance(mlp, GatedMLP) else "MLP",
        "dtype": dtype_name(mlp.dtype),
        "hidden_size": mlp.hidden_size,
        "intermediate_size": mlp.ffn_hidden_size,
        "hidden_act": mlp.hidden_act,
        "mlp_bias": mlp.proj.bias is not None,
        OPTIONS: options,
        "mapping": {"world_size": mlp.tp_size, "tp_size": mlp.tp_size, "pp_size": 1},
    }
