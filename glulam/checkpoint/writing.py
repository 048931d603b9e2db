"""The config and the rank files of a TensorRT-LLM checkpoint."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch

from glulam._version import __version__
from glulam.checkpoint.assemble import holders, is_linear, own_tensors
from glulam.checkpoint.config import Config, parse_json, without_nulls
from glulam.checkpoint.files import CONFIG, Files
from glulam.checkpoint.ranks import PRODUCER, algo_of, names_of, rank_file
from glulam.checkpoint.tensorrt_llm import OPTIONS, TensorRTLLMCheckpoint, block_of
from glulam.checkpoint.tensorrt_llm_model import Reader
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError, CheckpointError, require
from glulam.layers.mlp import MLP
from glulam.models.pretrained import PretrainedModel

Part: TypeAlias = list[MLP] | PretrainedModel
"""What one rank's file holds."""


def write_rank(stage: Path, rank: int, part: Part, config: Config) -> None:
    """Write one rank's file through to the disk, and make sure that it can be loaded."""
    safetensors = require("safetensors", "writing a checkpoint")
    path = stage / rank_file(rank)
    path.touch()
    mode = path.stat().st_mode  # safetensors would make the file private, whatever the umask
    try:
        require("safetensors.torch", "writing a checkpoint").save_file(_tensors(part), path)
    except safetensors.SafetensorError as error:
        raise OSError(error) from error
    path.chmod(mode)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    try:
        files, settings = Files(stage), parse_json(CONFIG, encoded(config), nulls=True)
        if isinstance(part, PretrainedModel):
            reader = Reader(files, settings, type(part), rank)
            reader.claimed(reader.as_saved(reader.config()), rank)
        else:
            written = TensorRTLLMCheckpoint(files, without_nulls(settings))
            for layer in range(len(part)):
                written.claim_layer(layer, [rank], None)
    except CheckpointError as error:
        raise ArgumentError(f"nothing was saved, as it could not be loaded: {error}") from error


def _tensors(part: Part) -> dict[str, torch.Tensor]:
    layers = holders(part) if isinstance(part, PretrainedModel) else _linears(part)
    tensors, seen = {}, set()
    for path, layer in layers.items():
        held = own_tensors(layer) if isinstance(part, PretrainedModel) else {}
        held |= layer.stored_tensors() if is_linear(layer) else {}
        names = names_of(path, layer, held)
        for key, data in held.items():
            data = data.flatten() if names[key].endswith("per_channel_scale") else data
            shared = data.untyped_storage() in seen  # safetensors refuses shared memory
            seen.add(data.untyped_storage())
            tensors[names[key]] = data.detach().to("cpu", copy=shared).contiguous()
    return tensors


def _linears(mlps: list[MLP]) -> dict[str, Any]:
    return {
        f"{block_of(layer)}.{name}": linear
        for layer, mlp in enumerate(mlps)
        for name, linear in mlp.named_linears().items()
    }


def producer() -> Config:
    return {"name": PRODUCER, "version": __version__}


def encoded(config: Config) -> bytes:
    return f"{json.dumps(config, indent=2, default=_number)}\n".encode()


def _number(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray | torch.Tensor):
        raise ArgumentError(f"{CONFIG} cannot hold {value!r:.80}; give numbers, names or lists")
    return value.tolist()


def config_of(mlps: list[MLP]) -> Config:
    """The config of these layers. It raises if they cannot share one."""
    settings = [_settings(mlp) for mlp in mlps]
    shared = settings[0]
    for layer, own in enumerate(settings):
        for key, value in own.items():
            if value != shared[key]:
                raise ArgumentError(
                    f"a checkpoint has one {key}, but layer 0 has {shared[key]} and "
                    f"layer {layer} has {value}; save them apart"
                )
    schemes = {path: linear.scheme for path, linear in _linears(mlps).items()}
    used = {scheme.name: scheme for scheme in schemes.values() if scheme}
    if len(used) > 1:
        raise ArgumentError(
            f"a checkpoint has one scheme, not {sorted(used)}; save the layers apart"
        )
    excluded = [path for path, scheme in schemes.items() if used and scheme is None]
    return {
        "producer": producer(),
        **shared,
        "num_hidden_layers": len(mlps),
        "quantization": {
            "quant_algo": algo_of(*used.values()) if used else None,
            "exclude_modules": excluded or None,
        },
    }


def _settings(mlp: MLP) -> Config:
    if any(parameter.is_meta for parameter in mlp.parameters()):
        raise ArgumentError("a layer is on the meta device, so it has no weights to save")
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
