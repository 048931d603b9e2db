"""Giving our linears to a model that is written in `torch.nn` alone."""

from __future__ import annotations

import copy
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.layers.linear import ColumnLinear
from glulam.transforms.copying import M


def with_our_linears(model: M) -> M:
    """A twin of `model`, on the same memory, with a `ColumnLinear` for each `nn.Linear` inside.

    A model that has linears of ours has chosen which those are, and one of transformers' is for
    `accelerate`. Both come back as they are. A block that shards itself keeps its own linears.
    """
    modules = dict(model.named_modules()) if isinstance(model, torch.nn.Module) else {}
    if any(hasattr(x, "quantize_") or _is_of_transformers(x) for x in modules.values()):
        return model
    kept = {inner for x in modules.values() if hasattr(x, "shard_") for inner in x.modules()}
    stock = {path: x for path, x in modules.items() if type(x) is torch.nn.Linear and x not in kept}
    if not stock or "" in stock:
        return model
    memo: dict[int, Any] = {id(x): x for x in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, memo | {id(x): _ours(path, x) for path, x in stock.items()})
    for module in twin.modules():  # whose fast paths would read the weights as whole floats
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False
    return twin


def _is_of_transformers(module: torch.nn.Module) -> bool:
    theirs = any(base.__module__.startswith("transformers.") for base in type(module).__mro__)
    return theirs and next(module.parameters(), None) is not None


def _ours(path: str, stock: torch.nn.Linear) -> ColumnLinear:
    if stock._forward_hooks or stock._forward_pre_hooks or "forward" in vars(stock):
        raise ArgumentError(
            f"{path} has a hook or a forward of its own, which a glulam linear in its place "
            "would lose; remove that first"
        )
    outputs, inputs = stock.weight.shape
    with torch.device("meta"):
        ours = ColumnLinear(inputs, outputs, stock.bias is not None, stock.weight.dtype)
    for name, parameter in ours.named_parameters():
        parameter.adopt(getattr(stock, name).detach())  # type: ignore[attr-defined]
        parameter.requires_grad_(getattr(stock, name).requires_grad)
    return ours.train(stock.training)
