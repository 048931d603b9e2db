"""Explaining a failure: making each usual mistake in a module, to see which one accounts for it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from glulam.functional.registry import find_activation

_OTHER_GELU = {"tanh": "none", "none": "tanh"}
_BIAS_FACTORS = {
    2.0: "is counted twice on one side",
    0.5: "is counted twice on one side",
    0.0: "is missing on one side",
}


def variants(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Copies of `module` with one thing changed, each with the cause that it stands for."""
    for path, layer in module.named_modules(prefix=type(module).__name__):
        for cause, change in _changes(path, layer):
            copies: dict[int, object] = {}
            variant = copy.deepcopy(module, copies)
            change(copies[id(layer)])
            yield cause, variant


def _changes(path: str, layer: Any) -> Iterator[tuple[str, Callable[..., None]]]:
    if hasattr(layer, "quantize_") and getattr(layer, "bias", None) is not None:
        for factor, cause in _BIAS_FACTORS.items():
            yield f"the bias of {path} {cause}", partial(_scale_bias, factor=factor)
    if not (hasattr(layer, "named_linears") or hasattr(layer, "routing")):
        return
    if hasattr(layer, "named_linears") and "gate" in layer.named_linears():
        advice = "fc is the activated branch, which Hugging Face calls gate_proj"
        yield f"the halves of {path} are swapped: {advice}", _swap_linears
    elif layer.gate_layout:
        advice = 'its layout is "gate_second" unless you say "gate_first"'
        yield f"the halves of {path}.fc are swapped: {advice}", _swap_halves
    activation = find_activation(layer.hidden_act)
    if (activation.plain or activation.name) in ("gelu", "gelu_erf"):
        advice = '"gelu" is the tanh form, and Hugging Face\'s "gelu" is "gelu_erf"'
        yield f"{path} has the other gelu: {advice}", _change_gelu


def _scale_bias(linear: Any, factor: float) -> None:
    linear.bias.value = linear.bias.raw_value * factor


def _swap_linears(mlp: Any) -> None:
    mlp.fc, mlp.gate = mlp.gate, mlp.fc


def _swap_halves(mlp: Any) -> None:
    mlp.gate_layout = replace(mlp.gate_layout, gate_first=not mlp.gate_layout.gate_first)


def _change_gelu(mlp: Any) -> None:
    if mlp.hidden_act == "gelu_erf":
        mlp.hidden_act = "gelu"
    else:
        mlp.act_params["approximate"] = _OTHER_GELU[mlp.act_params.get("approximate", "tanh")]
