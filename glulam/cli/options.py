"""The options that commands share, and their limits."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from glulam.backends.choice import CHOICES
from glulam.errors import ArgumentError, unknown
from glulam.quantization.schemes import SCHEMES, SchemeLike
from glulam.transforms.quantize import chosen_scheme

MOST_TOKENS = 2**31 - 1
"""The longest axis that an engine has."""

MOST_RANKS = MOST_WORKERS = 1024

ALL = "all"
"""The `--layer` that is the whole decoder."""


def expand_home(given: Any) -> Any:
    """The callback of every path, since a shell leaves `~` as it is in `--option=~/x` or quotes."""
    if not str(given).startswith("~"):
        return given
    expanded = os.path.expanduser(given)  # noqa: PTH111 (Path's raises for a file named "~x")
    return type(given)(Path(expanded).absolute())


def path(*names: str, **settings: Any) -> Any:
    """An option that names a file or a folder."""
    return typer.Option(*names, callback=expand_home, **settings)


def count(*names: str, most: int, help: str) -> Any:
    """An option that takes a number from 1 to `most`."""
    return typer.Option(*names, min=1, max=most, help=help)


def scheme(quant: str | None, group_size: int | None) -> SchemeLike:
    """What `--quant` and `--group-size` ask for together."""
    if group_size is None:
        return quant
    if quant != "int4_weight_only":
        raise ArgumentError("--group-size is for --quant int4_weight_only")
    return chosen_scheme(quant, group_size)


def _one_of(kind: str, known: Iterable[str]) -> Callable[[str | None], str | None]:
    """Refuses a wrong name at once, before a model is fetched."""

    def check(value: str | None) -> str | None:
        if value is not None and value not in known:
            raise unknown(kind, value, known)
        return value

    return check


def _layer(value: str | None) -> str | None:
    try:
        if value in (None, ALL) or int(value or "") >= 0:
            return value
    except ValueError:
        pass
    raise typer.BadParameter(f"{value!r} is neither a number from 0 up nor {ALL}")


ModelOrEngine = Annotated[
    str,
    typer.Argument(
        help="A hub id, a checkpoint's folder, or an engine folder.", callback=expand_home
    ),
]
Layer = Annotated[
    str | None,
    typer.Option(
        help=f"The layer whose MLP is taken, or {ALL} for the whole decoder.",
        show_default="0",
        callback=_layer,
    ),
]
MaxSeqLen = Annotated[
    int | None,
    count(
        "--max-seq-len",
        "--max_seq_len",
        most=MOST_TOKENS,
        help="The most tokens of a prompt and its answer together.",
    ),
]
OfflineFallback = Annotated[
    bool, typer.Option("--offline-fallback", help="With no network, run a seeded block instead.")
]
Quant = Annotated[
    str | None,
    typer.Option(
        help=f"Quantize to one of {', '.join(SCHEMES)}.",
        callback=_one_of("quantization scheme", SCHEMES),
    ),
]
GroupSize = Annotated[
    int | None,
    typer.Option(help="For int4_weight_only: 32, 64, 128, or -1 for a row.", show_default="128"),
]
Adapter = Annotated[
    str | None, path(help="A LoRA adapter for the whole model: a PEFT folder or a hub id.")
]
Ranks = Annotated[
    int | None,
    count("--tp", "--tp_size", most=MOST_RANKS, help="The number of tensor-parallel ranks."),
]
DType = Annotated[
    str | None,
    typer.Option(
        help="float32, float16 or bfloat16.",
        show_default="the checkpoint's",
        callback=_one_of("dtype", ("float32", "float16", "bfloat16")),
    ),
]
Backend = Annotated[
    str | None,
    typer.Option(help=f"One of {', '.join(CHOICES)}.", callback=_one_of("backend", CHOICES)),
]
Calibration = Annotated[
    Path | None,
    path(
        help="A .npy or .safetensors file of the MLP's inputs, to calibrate a static scheme on.",
        show_default="a text, run through the model",
    ),
]
