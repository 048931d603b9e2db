"""`quantize_model`: a model's linears in a quantization scheme."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch

from glulam.errors import ArgumentError
from glulam.layers.channels import realign
from glulam.quantization.schemes import SCHEMES, WHOLE_ROW, Scheme, SchemeLike, as_scheme
from glulam.transforms.calibrate import Observer, calibrate, observer_of
from glulam.transforms.copying import M, copied, layers_with
from glulam.transforms.report import Report, layer_error
from glulam.transforms.stock import with_our_linears

GROUP_SIZES = 32, 64, 128, WHOLE_ROW


def quantize_model(
    model: M,
    scheme: SchemeLike,
    calibration: Iterable[Any] | None = None,
    *,
    exclude: Iterable[str] = (),
    include: Iterable[str] = (),
    report: bool | None = None,
    group_size: int | None = None,
) -> M:
    """A copy of `model` with every layer that has a `quantize_` method in `scheme`.

    `calibration` holds input batches. Only a static scheme needs them: it takes each layer's
    scale from the largest magnitude that the layer is given. `exclude` names layers to leave,
    by parts of paths such as "layers.0" or "*.proj". A module may list some in `kept_in_floats`,
    as a decoder does its "lm_head", and `include` names those to quantize all the same. Each
    layer's error is measured, on the batches if there are any, and one above 15%, or 30% at four
    bits, is a warning. `report` turns the progress bar and the table of errors on or off; by
    default they show for several layers on a terminal. `group_size` is for "int4_weight_only": 32,
    64, 128, or -1 for a whole row.

    In a model that has no linear of ours, each `nn.Linear` becomes a `ColumnLinear`.
    """
    chosen = chosen_scheme(scheme, group_size)
    model = with_our_linears(model)
    layers = layers_with("quantize_", model, "quantize")
    wanted, kept = included(layers, exclude), _kept_in_floats(model)
    kept -= layers.keys() - included(layers, include, "include")
    wanted = [path for path in wanted if path not in kept]
    for path in wanted:
        if hasattr(layers[path], "check_quantizable"):
            layers[path].check_quantizable(path or "the layer")
    blocks = {path: x for path, x in _blocks(model, layers).items() if x.keys() & wanted}
    maxima, samples = observe(model, blocks.values(), wanted, chosen, calibration)
    errors = Report(chosen, calibration is not None, report)
    with copied(model) as result:
        for block, sample in errors.track(list(zip(blocks, samples, strict=True))):
            for path in filter(maxima.__contains__, blocks[block]):
                result.get_submodule(path).quantize_(chosen, maxima[path])  # type: ignore[operator]
            old, new = model.get_submodule(block), result.get_submodule(block)
            realign(new)
            if hasattr(old, "plain_forward"):
                errors.add(block or type(model).__name__, layer_error(old, new, sample))
        realign(result)
    for module in result.modules():
        getattr(module, "quantized_", lambda: None)()
    return result


def chosen_scheme(scheme: SchemeLike, group_size: int | None = None) -> Scheme:
    """The scheme that these two arguments of `quantize_model` stand for."""
    chosen = as_scheme(scheme)
    if chosen is None:
        raise ArgumentError(f"{scheme!r} quantizes nothing; choose from {', '.join(SCHEMES)}")
    if group_size is None:
        return chosen
    if "group_size" in chosen.options and group_size not in GROUP_SIZES:
        raise ArgumentError(
            f"group_size must be 32, 64, 128, or -1 for a whole row, not {group_size!r}"
        )
    return chosen.varied(group_size=group_size)


def needs_quantizing(present: Scheme | None, scheme: SchemeLike) -> bool:
    """Whether `scheme` asks for something else than weights that are in `present`.

    A name is content with groups of any size, and a `Scheme` only with its own.
    """
    if (chosen := as_scheme(scheme)) is None:
        return False
    if present is None or present.name != chosen.name:
        return True
    return isinstance(scheme, Scheme) and scheme.weight.columns != present.weight.columns


def _kept_in_floats(model: torch.nn.Module) -> set[str]:
    return {
        f"{path}.{inner}".lstrip(".")
        for path, module in model.named_modules()
        for name in getattr(module, "kept_in_floats", ())
        for inner, _ in module.get_submodule(name).named_modules(prefix=name)
    }


def _blocks(model: torch.nn.Module, layers: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The layers, by the path of the outermost stock layer that holds them, such as an MLP."""
    stock = {path for path, module in model.named_modules() if hasattr(module, "plain_forward")}
    blocks: dict[str, dict[str, Any]] = {}
    for path, layer in layers.items():
        around = itertools.accumulate(path.split("."), "{}.{}".format)
        block = next((outer for outer in ("", *around) if outer in stock), path)
        blocks.setdefault(block, {})[path] = layer
    return blocks


def matches(path: str, pattern: str) -> bool:
    """Whether `pattern`, which may have wildcards, is a run of whole parts of a dotted path."""
    return bool(_matching([path], pattern))


def _matching(paths: Collection[str], pattern: str) -> list[str]:
    """Brackets stand for themselves, and for a set of characters only if that finds no path."""
    for reading in (pattern.replace("[", "[[]"), pattern):
        if found := [path for path in paths if fnmatchcase(f".{path}.", f"*.{reading}.*")]:
            break
    return found


def included(paths: Collection[str], exclude: Iterable[str], option: str = "exclude") -> list[str]:
    """The paths that `exclude` leaves. A pattern that matches none is taken for a mistake."""
    excluded: set[str] = set()
    for pattern in [exclude] if isinstance(exclude, str) else exclude:
        if not isinstance(pattern, str) or not (found := _matching(paths, pattern)):
            raise ArgumentError(
                f"{option} has {pattern!r}, which matches no linear; "
                f"their paths are like {next(iter(paths))!r}"
            )
        excluded.update(found)
    return [path for path in paths if path not in excluded]


def observe(
    model: torch.nn.Module,
    groups: Iterable[Mapping[str, torch.nn.Module]],
    wanted: Collection[str],
    scheme: Scheme,
    calibration: Iterable[Any] | None,
    given: Mapping[str, Observer] | None = None,
) -> tuple[dict[str, torch.Tensor | None], list[torch.Tensor | None]]:
    """Each wanted linear's input maximum (None in a dynamic scheme), and each group's inputs.

    `given` has the observers of those modules that are to have another than the usual one.
    """
    observers = dict(given or {})
    firsts = []
    for linears in groups:
        first = next(iter(linears))
        for path in linears:
            if path not in observers:
                observers[path] = observer_of(linears[path], path == first)
        firsts.append(observers[first])
    if calibration is not None:
        calibrate(model, observers, calibration)
    elif scheme.static:
        raise ArgumentError(f"{scheme.name} needs input batches; pass calibration=[x, ...]")
    maxima = {path: observers[path].maximum(path) if scheme.static else None for path in wanted}
    return maxima, [observer.sample for observer in firsts]
