"""`quantize_model`: a model's linears in a quantization scheme."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.layers.sharded import INPUT_SCALE, WEIGHT_SCALE
from glulam.quantization.schemes import SCHEMES, SchemeLike, as_scheme
from glulam.transforms import parts
from glulam.transforms.calibrate import input_maxima, tp_rank
from glulam.transforms.rebuild import M, copy_with, units


def quantize_model(model: M, scheme: SchemeLike, calibration: Iterable[Any] | None = None) -> M:
    """A copy of `model` with every glulam linear in `scheme`.

    `calibration` holds input batches. Only a static scheme needs them: it takes each layer's
    scale from the largest magnitude that the layer is given.
    """
    chosen = as_scheme(scheme)
    if chosen is None:
        raise ArgumentError(f"{scheme!r} quantizes nothing; choose from {', '.join(SCHEMES)}")
    found = list(units(model))
    linears = {path: linear for unit in found for path, linear in unit.linears.items()}
    if not linears:
        raise ArgumentError(
            f"{type(model).__name__} has no glulam layer to quantize; "
            "for a transformers model use glulam.accelerate"
        )
    for path, linear in linears.items():
        tp_rank(linear)
        if linear.scheme:
            raise ArgumentError(
                f"{path or 'the layer'} is already in {linear.scheme.name}; quantize a float one"
            )
    maxima = {}
    if chosen.static:
        if calibration is None:
            raise ArgumentError(f"{chosen.name} needs input batches; pass calibration=[x, ...]")
        single = isinstance(calibration, torch.Tensor | Mapping)
        maxima = input_maxima(model, linears, [calibration] if single else calibration)
    replacements = {}
    for unit in found:
        for path, variant in unit.variants(dict.fromkeys(unit.linears, chosen)).items():
            whole = parts.gather(linears[path])
            if not whole["weight"].isfinite().all():
                raise ArgumentError(f"the weight of {path or 'the layer'} is not finite")
            whole[WEIGHT_SCALE] = chosen.weight.scale_for(whole["weight"])
            whole["weight"] = chosen.weight.encode(whole["weight"], whole[WEIGHT_SCALE])
            if chosen.activation and chosen.static:
                whole[INPUT_SCALE] = chosen.activation.scale_from(maxima[path])
            parts.take(variant, whole, tp_rank(variant))
            replacements[linears[path]] = variant
    return copy_with(model, replacements)
