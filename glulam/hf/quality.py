"""What a scheme costs a whole model: each layer's error, and perplexity before and after."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from glulam.builder.decoders import is_decoder
from glulam.hf.hosts import mlps_of
from glulam.hf.swap import accelerate
from glulam.quantization.schemes import SchemeLike
from glulam.transforms.calibrate import Observer, evaluating, watching
from glulam.transforms.quantize import quantize_model
from glulam.transforms.report import relative_error

Batches = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Quality:
    """`errors` go by each block's path. Only a causal language model has perplexities."""

    errors: dict[str, float]
    before: float | None
    after: float | None


def perplexity(model: Any, batches: Batches) -> float | None:
    """Run every batch. For a causal language model, e to the mean loss of each next token."""
    ours = is_decoder(model)
    causal = ours or (model.can_generate() and not model.config.is_encoder_decoder)
    loss, predicted = 0.0, 0
    with evaluating(model):
        for batch in batches:
            output = model(**batch)
            if causal:
                logits = (output if ours else output.logits)[:, :-1].flatten(0, 1)
                losses = torch.nn.functional.cross_entropy(
                    logits.float(), batch["input_ids"][:, 1:].flatten(), reduction="none"
                )
                loss, predicted = loss + losses.double().sum().item(), predicted + len(losses)
    return math.exp(loss / predicted) if predicted else None


def quantize_and_compare(
    model: torch.nn.Module,
    scheme: SchemeLike,
    batches: Batches,
    calibration: Iterable[Any] | None,
    exclude: Iterable[str] = (),
) -> Quality:
    """Accelerate `model` in `scheme`, and compare it on `batches` with what it was.

    Each layer is given the float model's inputs both times, so that its error is its own.
    """
    hosts = {host.path: host for host in mlps_of(model)}
    firsts = {path: host.first for path, host in hosts.items()}
    observers = {path: Observer(linear, keep_sample=True) for path, linear in firsts.items()}
    with watching(firsts, lambda path, x: observers[path].add(x)):
        before = perplexity(model, batches)
    samples = {path: seen.sample for path, seen in observers.items() if seen.sample is not None}
    firsts.clear()  # these hold float weights, which `accelerate` would otherwise not free
    observers.clear()
    with evaluating(model):
        expected = {path: hosts[path](x) for path, x in samples.items()}
        accelerate(model, scheme, calibration, exclude=exclude, report=False)
        errors = {
            path: relative_error(hosts[path](x), expected[path]) for path, x in samples.items()
        }
    return Quality(errors, before, before and perplexity(model, batches))


def quantize_decoder_and_compare(
    model: torch.nn.Module,
    scheme: SchemeLike,
    batches: Batches,
    calibration: Iterable[Any] | None,
    exclude: Iterable[str] = (),
) -> Quality:
    """The same for a decoder of ours, whose attention is quantized too. `model` stays as it is.

    A block's error is that of the first batch.
    """
    quantized = quantize_model(model, scheme, calibration, exclude=exclude, report=False)
    errors: dict[str, float] = {}

    def compare(path: str, block: Any, args: Any, keywords: Any, expected: torch.Tensor) -> None:
        if path not in errors:
            errors[path] = relative_error(
                quantized.get_submodule(path)(*args, **keywords), expected
            )

    with ExitStack() as hooks:
        for path, block in model.named_modules():
            if hasattr(block, "divide_"):
                hook = partial(compare, path)
                hooks.enter_context(block.register_forward_hook(hook, with_kwargs=True))
        before = perplexity(model, batches)
    return Quality(errors, before, perplexity(quantized, batches))
