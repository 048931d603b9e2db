"""TensorRT-LLM's own SmoothQuant checkpoints, whose scales lie among several layers."""

from __future__ import annotations

import math
import re

from glulam.checkpoint.tensors import InMemory, Stored
from glulam.errors import CheckpointError
from glulam.layers.sharded import INPUT_SCALE
from glulam.quantization.mode import QuantAlgo

BY_ROW: dict[str, str] = {
    QuantAlgo.W8A8_SQ_PER_TENSOR_PLUGIN: QuantAlgo.W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN,
    QuantAlgo.W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN: QuantAlgo.W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN,
}
"""The per-tensor modes are read as per-row ones, since even in them `qkv` has a scale a row."""

_QUANTIZERS = {
    "attention.qkv": "input_layernorm.scale_to_int",
    "attention.dense": "attention.quantization_scaling_factor",
    "mlp.fc": "post_layernorm.scale_to_int",
    "mlp.gate": "post_layernorm.scale_to_int",
    "mlp.proj": "mlp.quantization_scaling_factor",
}
"""The number by which each linear's input is multiplied before it is rounded, if that is static."""

_SCALE = re.compile(rf"((.*\.)({'|'.join(_QUANTIZERS)}))\.per_channel_scale")


def in_our_form(header: dict[str, Stored]) -> dict[str, Stored]:
    """A rank's tensors, in which each linear has a scale for each row, and its input's own.

    With a static input, the file has two factors for the integer sums. Their product is ours.
    """
    found = {name: x for name, x in header.items() if not name.endswith((*_QUANTIZERS.values(),))}
    for match in filter(None, map(_SCALE.fullmatch, header)):
        name, (path, layer, linear) = match[0], match.groups()
        scale, weight = header[name][:].float().flatten(), header.get(f"{path}.weight")
        if found.pop(f"{path}.act_scale", None):
            to_codes = _number(header, layer + _QUANTIZERS[linear])
            scale = (scale.double() * _number(header, f"{path}.act_scale") * to_codes).float()
            unit = scale.new_full((1,), 1 / to_codes)
            found[f"{path}.{INPUT_SCALE}"] = InMemory.of(layer + _QUANTIZERS[linear], unit)
        if len(scale) == 1 and weight and weight.shape:
            scale = scale.expand(weight.shape[0])
        found[name] = InMemory.of(name, scale)
    return found


def _number(header: dict[str, Stored], name: str) -> float:
    if name not in header:
        raise CheckpointError(f"the tensor {name} is missing")
    if math.prod(header[name].shape) != 1 or not 0 < header[name][:].item() < math.inf:
        raise CheckpointError(f"{name} must be one number that is finite and positive")
    return header[name][:].item()
