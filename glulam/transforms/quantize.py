"""`quantize_model`: a model's linears in a quantization scheme."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.layers.sharded import INPUT_SCALE, WEIGHT_SCALE, ShardedLinear
from glulam.quantization.schemes import SCHEMES, Scheme, SchemeLike, as_scheme
from glulam.transforms import parts
from glulam.transforms.calibrate import Observer, calibrate, tp_rank
from glulam.transforms.rebuild import M, Unit, copy_with, units
from glulam.transforms.report import Report, layer_error


def quantize_model(
    model: M,
    scheme: SchemeLike,
    calibration: Iterable[Any] | None = None,
    *,
    exclude: Iterable[str] = (),
    report: bool | None = None,
) -> M:
    """A copy of `model` with every glulam linear in `scheme`, but for those in `exclude`.

    `calibration` holds input batches. Only a static scheme needs them: it takes each layer's
    scale from the largest magnitude that the layer is given. `exclude` holds parts of paths,
    such as "layers.0" or "*.proj". Each layer's error is measured, on the batches if there are
    any, and one above 15% is a warning. `report` turns the progress bar and the table of errors
    on or off; by default they show for several layers on a terminal.
    """
    chosen = as_scheme(scheme)
    if chosen is None:
        raise ArgumentError(f"{scheme!r} quantizes nothing; choose from {', '.join(SCHEMES)}")
    found = units(model, "quantize")
    linears = {path: linear for unit in found for path, linear in unit.linears.items()}
    wanted = included(linears, exclude)
    for path in wanted:
        tp_rank(linears[path])
        if present := linears[path].scheme:
            raise ArgumentError(
                f"{path or 'the layer'} is already in {present.name}; quantize a float one"
            )
        check_finite(path, linears[path].weight)
    found = [unit for unit in found if any(path in wanted for path in unit.linears)]
    groups = [unit.linears for unit in found]
    maxima, samples = observe(model, groups, wanted, chosen, calibration)
    errors = Report(chosen.name, calibration is not None, report)
    replacements: dict[torch.nn.Module, torch.nn.Module] = {}
    for unit, sample in errors.track(list(zip(found, samples, strict=True))):
        new = quantized_linears(unit, chosen, maxima)
        error = layer_error(unit.module, copy_with(unit.module, new), sample)
        errors.add(unit.path or type(model).__name__, error)
        replacements.update(new.items())
    return copy_with(model, replacements)


def matches(path: str, pattern: str) -> bool:
    """Whether `pattern`, which may have wildcards, is a run of whole parts of a dotted path."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def included(paths: Collection[str], exclude: Iterable[str]) -> list[str]:
    """The paths that `exclude` leaves. A pattern that matches none is taken for a mistake."""
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    for pattern in patterns:
        if not isinstance(pattern, str) or not any(matches(path, pattern) for path in paths):
            raise ArgumentError(
                f"exclude has {pattern!r}, which matches no linear; "
                f"their paths are like {next(iter(paths))!r}"
            )
    return [path for path in paths if not any(matches(path, pattern) for pattern in patterns)]


def check_finite(path: str, weight: torch.Tensor) -> None:
    if weight.is_meta or not torch.stack(weight.detach().aminmax()).isfinite().all():
        fault = "is on the meta device" if weight.is_meta else "is not finite"
        raise ArgumentError(f"the weight of {path or 'the layer'} {fault}; load real weights")


def observe(
    model: torch.nn.Module,
    groups: Iterable[Mapping[str, torch.nn.Module]],
    wanted: Collection[str],
    scheme: Scheme,
    calibration: Iterable[Any] | None,
) -> tuple[dict[str, torch.Tensor | None], list[torch.Tensor | None]]:
    """Each wanted linear's input maximum (None in a dynamic scheme), and each group's inputs."""
    observers: dict[str, Observer] = {}
    firsts = []
    for linears in groups:
        first = next(iter(linears))
        observers |= {path: Observer(linear, path == first) for path, linear in linears.items()}
        firsts.append(observers[first])
    if calibration is not None:
        calibrate(model, observers, calibration)
    elif scheme.static:
        raise ArgumentError(f"{scheme.name} needs input batches; pass calibration=[x, ...]")
    maxima = {path: observers[path].maximum(path) if scheme.static else None for path in wanted}
    return maxima, [observer.sample for observer in firsts]


def quantized_linears(
    unit: Unit, scheme: Scheme, maxima: Mapping[str, torch.Tensor | None]
) -> dict[torch.nn.Module, ShardedLinear]:
    """A successor for each linear of `unit`. Those that `maxima` names are in `scheme`."""
    schemes = {path: scheme if path in maxima else x.scheme for path, x in unit.linears.items()}
    successors: dict[torch.nn.Module, ShardedLinear] = {}
    for path, variant in unit.variants(schemes).items():
        whole = parts.gather(unit.linears[path])
        if path in maxima:
            whole[WEIGHT_SCALE] = scheme.weight.scale_for(whole["weight"])
            whole["weight"] = scheme.weight.encode(whole["weight"], whole[WEIGHT_SCALE])
        if scheme.activation and (maximum := maxima.get(path)) is not None:
            whole[INPUT_SCALE] = scheme.activation.scale_from(maximum)
        parts.take(variant, whole, tp_rank(variant))
        successors[unit.linears[path]] = variant
    return successors
