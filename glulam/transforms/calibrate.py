"""Calibration: running batches through a model and watching what its linears are given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from glulam.distributed import collectives
from glulam.errors import ArgumentError

SAMPLE_TOKENS = 512
"""The most tokens that are kept of a layer's inputs, to measure its error on."""


@contextmanager
def watching(
    modules: Mapping[str, torch.nn.Module], observe: Callable[[str, torch.Tensor], None]
) -> Iterator[None]:
    """Call `observe(name, input)` whenever one of `modules` has run inside the block."""

    def hook(name: str, module: Any, args: tuple[Any, ...], kwargs: Any, y: Any) -> None:
        observe(name, next(iter((*args, *kwargs.values()))))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Run without gradients, dropout or updates to running statistics, then restore each mode."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def run_batch(model: torch.nn.Module, batch: Any) -> None:
    """A batch is a tensor, a tuple of arguments, or a dict of keywords as a tokenizer gives."""
    if isinstance(batch, Mapping):
        model(**batch)
    elif isinstance(batch, str):
        raise ArgumentError("calibration takes the model's inputs, not text; tokenize it first")
    else:
        model(*batch if isinstance(batch, tuple | list) else (batch,))


class Observer:
    """What one linear was given: the largest magnitude, and an even `sample` of the tokens."""

    def __init__(self, linear: Any, keep_sample: bool) -> None:
        self.linear = linear
        self.sample: torch.Tensor | None = None
        self._keep_sample, self._stride = keep_sample, 1
        self._largest = torch.tensor([-1.0], device=next(linear.parameters()).device)

    def add(self, x: torch.Tensor) -> None:
        if self._keep_sample:
            tokens = x.reshape(-1, x.shape[-1])[:: self._stride]
            sample = tokens if self.sample is None else torch.cat([self.sample, tokens])
            while len(sample) > SAMPLE_TOKENS:
                sample, self._stride = sample[::2], self._stride * 2
            self.sample = sample.clone()
        if hasattr(self.linear, "unpadded"):
            x = self.linear.unpadded(x)
        if x.numel():
            self._largest = torch.maximum(self._largest, x.abs().max().float())

    def maximum(self, name: str) -> torch.Tensor:
        """The largest magnitude over the linear's whole group, if a scale can come from it."""
        largest = self._largest
        if getattr(self.linear, "tp_size", 1) > 1:
            largest = collectives.all_gather(largest, tuple(self.linear.tp_group or ())).amax(0)
        if 0 < (value := largest.item()) < torch.inf:
            return largest
        fault = "no data" if value < 0 else "only zeros" if value == 0 else f"a non-finite {value}"
        raise ArgumentError(
            f"calibration gave {name or type(self.linear).__name__} {fault}; "
            "pass batches of real, finite inputs"
        )


def calibrate(
    model: torch.nn.Module, observers: Mapping[str, Observer], batches: Iterable[Any]
) -> None:
    """Show `observers` what their linears are given for these batches, or for one batch."""
    if not isinstance(batches, Iterable):
        raise ArgumentError(f"calibration must hold input batches, not be {batches!r}")
    linears = {name: observer.linear for name, observer in observers.items()}
    with evaluating(model), watching(linears, lambda name, x: observers[name].add(x)):
        for batch in [batches] if isinstance(batches, torch.Tensor | Mapping) else batches:
            run_batch(model, batch)
