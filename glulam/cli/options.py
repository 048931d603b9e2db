"""The options that `run` and `build` share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from glulam.backends.choice import BACKENDS
from glulam.errors import unknown
from glulam.quantization.schemes import SCHEMES


def _one_of(kind: str, known: Iterable[str]) -> Callable[[str | None], str | None]:
    """Refuses a wrong name at once, before a model is fetched."""

    def check(value: str | None) -> str | None:
        if value is not None and value not in known:
            raise unknown(kind, value, known)
        return value

    return check


Layer = Annotated[
    int | None, typer.Option(min=0, help="The layer whose MLP is taken.", show_default="0")
]
Quant = Annotated[
    str | None,
    typer.Option(
        help=f"Quantize to one of {', '.join(SCHEMES)}.",
        callback=_one_of("quantization scheme", SCHEMES),
    ),
]
Ranks = Annotated[
    int | None,
    typer.Option("--tp", "--tp_size", min=1, help="The number of tensor-parallel ranks."),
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
    typer.Option(
        help=f"{', '.join(BACKENDS)} or auto.", callback=_one_of("backend", ("auto", *BACKENDS))
    ),
]
Calibration = Annotated[
    Path | None,
    typer.Option(
        help="A .npy or .safetensors file of the MLP's inputs, to calibrate a static scheme on.",
        show_default="a text, run through the model",
    ),
]
