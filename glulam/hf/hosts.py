"""Finding the MLPs and the blocks of experts of a transformers model."""

from __future__ import annotations

from typing import Any

import torch

from glulam.checkpoint.families import family_of, text_config
from glulam.errors import ArgumentError
from glulam.hf.blocks import HostMLP
from glulam.hf.experts import HostExperts
from glulam.hf.inline import HostInline


def mlps_of(model: Any) -> list[HostMLP]:
    """Every MLP of a transformers model, in the order in which `load_mlp` numbers them."""
    settings: Any = getattr(model, "config", None)
    if not isinstance(model, torch.nn.Module) or not hasattr(settings, "to_dict"):
        raise ArgumentError(
            f"expected a transformers model, not {type(model).__name__}; "
            "for glulam's own layers use quantize_model, shard and build"
        )
    config = text_config(settings.to_dict())
    names = [name for name, _ in model.named_modules()]
    family = family_of(config).stored_as(names)
    dense = HostInline if family.inline else HostMLP

    def host(path: str) -> HostMLP:
        is_sparse = family.experts and hasattr(model.get_submodule(path), "experts")
        return (HostExperts if is_sparse else dense)(model, path, family, config)

    return list(map(host, family.blocks(names).values()))
