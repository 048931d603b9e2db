"""What quantizing cost each layer, and showing it: a progress bar, a table and warnings."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch

from glulam import logger
from glulam.distributed.job import launcher_rank
from glulam.errors import require
from glulam.quantization.schemes import Scheme

T = TypeVar("T")

_RANDOM_TOKENS = 16


def usual_error(scheme: Scheme) -> float:
    """The relative error of a layer above which a user is warned."""
    return 0.3 if scheme.is_packed else 0.15


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over the norm of `expected`; 0 where they are equal."""
    difference = (actual.double() - expected.double()).norm()
    return float(difference / expected.double().norm()) if difference else 0.0


def random_tokens(like: torch.Tensor, width: int) -> torch.Tensor:
    """Normal values that are the same on every rank, and leave the global generator alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_RANDOM_TOKENS, width, generator=generator, device="cpu").to(like.device)


@torch.no_grad()
def layer_error(original: Any, quantized: Any, sample: torch.Tensor | None) -> float | None:
    """The relative error of a layer's output, on `sample` or else on random tokens.

    It calls `plain_forward`, since a subclass's own `forward` may take other arguments. It is None
    for a rank's part whose channels have moved to fit the scheme's blocks.
    """
    if sample is None or len(sample) == 0:
        sample = random_tokens(next(original.parameters()), original.in_features)
    x = sample.to(original.dtype).nan_to_num(0.0, 0.0, 0.0)
    if quantized.in_features != original.in_features:
        return None
    actual, expected = quantized.plain_forward(x), original.plain_forward(x)
    return relative_error(actual, expected) if actual.shape == expected.shape else None


class Report:
    """Each layer's error. Unless `show` says, it is drawn only for several layers on a terminal."""

    def __init__(self, scheme: Scheme, calibrated: bool, show: bool | None) -> None:
        self._scheme, self._show = scheme.name, show
        self._usual = usual_error(scheme)
        self._inputs = "calibration inputs" if calibrated else "random inputs"
        self._errors: dict[str, float] = {}

    def track(self, layers: Sequence[T]) -> Iterable[T]:
        """Go through `layers` under a progress bar, and print the table after the last."""
        terminal = sys.stderr is not None and sys.stderr.isatty()
        show = terminal and len(layers) > 1 if self._show is None else self._show
        if not show or launcher_rank():
            yield from layers
            return
        progress = require("rich.progress", "the quantization report")
        console = require("rich.console", "the quantization report").Console(stderr=True)
        yield from progress.track(
            layers, f"Quantizing to {self._scheme}", console=console, transient=True,
            disable=not terminal,
        )  # fmt: skip
        width = max(map(len, ["layer", *self._errors]))
        console.out(f"{'layer':{width}}  {self._scheme} error on {self._inputs}", style="bold")
        for name, error in self._errors.items():
            style = None if error <= self._usual else "yellow"
            console.out(f"{name:{width}}  {error:6.2%}", style=style, highlight=False)

    def add(self, name: str, error: float | None) -> None:
        if error is None:
            return
        self._errors[name] = error
        if launcher_rank():
            return
        found = f"{name} has an error of {error:.1%} in {self._scheme}, on {self._inputs}"
        if error <= self._usual:
            logger.info("%s", found)
        else:
            remedy = "exclude it, or choose a scheme with finer scales or a smaller group_size"
            logger.warning("%s; %s", found, remedy)
