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
from glulam.checkpoint.ranks import PRODUCER, names_of, rank_file
from glulam.checkpoint.tensorrt_llm import EXPERTS, OPTIONS, TensorRTLLMCheckpoint, block_of
from glulam.checkpoint.tensorrt_llm_model import TensorRTLLMReader
from glulam.dtypes import dtype_name
from glulam.errors import ArgumentError, CheckpointError, require
from glulam.layers.moe import Block
from glulam.models.config import OUR_KEYS, QuantConfig
from glulam.models.pretrained import PretrainedModel

Part: TypeAlias = list[Block] | PretrainedModel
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
            reader = TensorRTLLMReader(files, settings, type(part), rank)
            reader.claimed(reader.as_saved(reader.config()), rank)
        else:
            written = TensorRTLLMCheckpoint(files, without_nulls(settings))
            for layer in range(len(part)):
                written.claim_layer(layer, [rank], None)
    except CheckpointError as error:
        raise ArgumentError(f"nothing was saved, as it could not be loaded: {error}") from error


def _tensors(part: Part) -> dict[str, torch.Tensor]:
    layers = _linears(part) | _routers(part) if isinstance(part, list) else holders(part)
    tensors, seen = {}, set()
    for path, layer in layers.items():
        held = {} if isinstance(part, list) and is_linear(layer) else own_tensors(layer)
        held |= layer.stored_tensors() if is_linear(layer) else {}
        names = names_of(path, layer, held)
        for key, data in held.items():
            data = data.flatten(-2) if names[key].endswith("per_channel_scale") else data
            shared = data.untyped_storage() in seen  # safetensors refuses shared memory
            seen.add(data.untyped_storage())
            tensors[names[key]] = data.detach().to("cpu", copy=shared).contiguous()
    return tensors


def _routers(mlps: list[Block]) -> dict[str, Any]:
    return {
        f"{block_of(layer)}.{name}": child
        for layer, mlp in enumerate(mlps)
        for name, child in getattr(mlp, "named_routers", dict)().items()
    }


def _linears(mlps: list[Block]) -> dict[str, Any]:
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


def config_of(mlps: list[Block]) -> Config:
    """The config of these layers. It raises if they cannot share one."""
    settings = dict(enumerate(map(_settings, mlps)))
    dense = _shared({layer: own for layer, own in settings.items() if "moe" not in own})
    sparse = _shared({layer: own for layer, own in settings.items() if "moe" in own})
    _shared({layer: {"mapping": own["mapping"]} for layer, own in settings.items()})
    shared = dense or {key: x for key, x in sparse.items() if key not in ("moe", "moe_ep_size")}
    if sparse:
        shared["mapping"] = sparse.pop("mapping") | {"moe_ep_size": sparse.pop("moe_ep_size")}
        shared[EXPERTS] = {key: x for key, x in sparse.items() if shared.get(key) != x}
    schemes = {path: linear.scheme for path, linear in _linears(mlps).items()}
    used = {scheme.name: scheme for scheme in schemes.values() if scheme}
    if len(used) > 1:
        raise ArgumentError(
            f"a checkpoint has one scheme, not {sorted(used)}; save the layers apart"
        )
    quantization = (QuantConfig.of(schemes) if used else QuantConfig()).to_dict()
    keys = ["quant_algo", "exclude_modules", *(key for key in OUR_KEYS if key in quantization)]
    if any(scheme.is_packed for scheme in used.values()):
        keys += "group_size", "has_zero_point", "pre_quant_scale"
    quantization["exclude_modules"] = quantization["exclude_modules"] or None
    return {
        "producer": producer(),
        **shared,
        "num_hidden_layers": len(mlps),
        "quantization": {key: quantization[key] for key in keys},
    }


def _shared(settings: dict[int, Config]) -> Config:
    """The settings that all of these layers have."""
    first = min(settings, default=0)
    for layer, own in settings.items():
        for key in own:
            if own[key] != settings[first][key]:
                raise ArgumentError(
                    f"a checkpoint has one {key}, but layer {first} has {settings[first][key]} and "
                    f"layer {layer} has {own[key]}; save them apart"
                )
    return settings.get(first, {})


def _settings(mlp: Block) -> Config:
    if any(parameter.is_meta for parameter in mlp.parameters()):
        raise ArgumentError("a layer is on the meta device, so it has no weights to save")
    described = mlp.as_config()
    options = dict(described.options)
    if "act_params" in options:  # as pairs, since a key that is null would be read as unset
        options["act_params"] = sorted(options["act_params"].items())
    settings: Config = {
        "architecture": "GatedMLP" if "gate" in described.schemes else "MLP",
        "dtype": dtype_name(described.dtype),
        "hidden_size": described.hidden_size,
        "intermediate_size": described.ffn_hidden_size,
        "hidden_act": described.hidden_act,
        "mlp_bias": described.bias,
        OPTIONS: options,
        "mapping": {"world_size": mlp.tp_size, "tp_size": mlp.tp_size, "pp_size": 1},
    }
    if moe := getattr(described, "moe", None):
        settings |= {"moe": moe.to_dict(), "moe_ep_size": mlp.moe_ep_size}
    return settings
