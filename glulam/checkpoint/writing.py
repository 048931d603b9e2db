"""The config and the rank files of a TensorRT-LLM checkpoint, from MLPs."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from glulam._version import __version__
from glulam.checkpoint.config import Config, parse_json
from glulam.checkpoint.files import CONFIG, Files
from glulam.checkpoint.tensorrt_llm import (
    OPTIONS,
    PRODUCER,
    TensorRTLLMCheckpoint,
    algo_of,
    block_of,
    names_of,
    rank_file,
)
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError, CheckpointError, require
from glulam.layers.mlp import MLP


def write_rank(stage: Path, rank: int, mlps: list[MLP], config: Config) -> None:
    """Write one rank's file through to the disk, and make sure that it can be loaded."""
    safetensors = require("safetensors", "writing a checkpoint")
    path = stage / rank_file(rank)
    path.touch()
    mode = path.stat().st_mode  # safetensors would make the file private, whatever the umask
    try:
        require("safetensors.torch", "writing a checkpoint").save_file(_tensors(mlps), path)
    except safetensors.SafetensorError as error:
        raise OSError(error) from error
    path.chmod(mode)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    try:
        written = TensorRTLLMCheckpoint(Files(stage), parse_json(CONFIG, encoded(config)))
        for layer in range(len(mlps)):
            written.claim_layer(layer, [rank], None)
    except CheckpointError as error:
        raise ArgumentError(f"nothing was saved, as it could not be loaded: {error}") from error


def _tensors(mlps: list[MLP]) -> dict[str, torch.Tensor]:
    tensors, seen = {}, set()
    for layer, mlp in enumerate(mlps):
        for name, linear in mlp.named_linears().items():
            names = names_of(f"{block_of(layer)}.{name}", linear.scheme)
            for key, data in linear.stored_tensors().items():
                data = data.flatten() if names[key].endswith("per_channel_scale") else data
                shared = data.untyped_storage() in seen  # safetensors refuses shared memory
                seen.add(data.untyped_storage())
                tensors[names[key]] = data.to("cpu", copy=shared).contiguous()
    return tensors


def encoded(config: Config) -> bytes:
    return f"{json.dumps(config, indent=2, default=_number)}\n".encode()


def _number(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray | torch.Tensor):
        raise ArgumentError(f"{CONFIG} cannot hold {value!r:.80}; give the activation numbers")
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
