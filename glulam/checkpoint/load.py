"""`load_mlp`: one layer's MLP from a checkpoint."""

from __future__ import annotations

from glulam.checkpoint.assemble import Blueprint
from glulam.checkpoint.families import family_of, text_config
from glulam.checkpoint.files import Files, Location
from glulam.checkpoint.tensors import Tensors
from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.layers.mlp import MLP
from glulam.mapping import Mapping


def load_mlp(
    model: Location, layer: int = 0, dtype: DTypeLike = None, mapping: Mapping | None = None
) -> MLP:
    """The MLP of one layer of `model`, a hub id or a folder."""
    files = Files(model)
    config = text_config(files.config())
    family, tensors = family_of(config), Tensors(files)
    blocks = family.blocks(tensors)
    if layer not in blocks:
        raise files.error(f"there is no layer {layer!r}; choose from 0 to {max(blocks)}")
    whole = {
        ours: {"weight": tensors[f"{blocks[layer]}.{theirs}.weight"]}
        for ours, theirs in family.linears.items()
    }
    proj = whole["proj"]["weight"]
    kept = as_float_dtype(proj.dtype if dtype is None else dtype)
    hidden, ffn = proj.shape
    act = family.hidden_act(config)
    return Blueprint(hidden, ffn, act, kept, dict.fromkeys(whole), False).filled(whole, mapping)
