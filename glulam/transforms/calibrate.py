"""Calibration: running batches through a model and watching what its linears are given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from glulam import logger
from glulam.distributed import collectives
from glulam.errors import ArgumentError
from glulam.layers.experts import ExpertLinear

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
    """Run without gradients, dropout, or lasting updates to running statistics or to a cache."""
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        with torch.no_grad(), ExitStack() as caches:
            for module in model.modules():
                if copying := getattr(module, "writing_to_a_copy", None):
                    caches.enter_context(copying())
            yield
    finally:
        for module in training:
            module.training = True


class _Batch:
    """A tensor, a tuple of arguments, or a dict of keywords as a tokenizer gives."""

    def __init__(self, model: torch.nn.Module, batch: Any) -> None:
        if isinstance(batch, str):
            raise ArgumentError("calibration takes the model's inputs, not text; tokenize it first")
        args = batch if isinstance(batch, tuple | list) else (batch,)
        args, keywords = ((), batch) if isinstance(batch, Mapping) else (args, {})
        names = inspect.signature(model.forward).parameters
        given = {**dict(zip(names, args, strict=False)), **keywords}
        added = _decoder_inputs(getattr(model, "config", None), given)
        self.run = partial(model, *args, **{**keywords, **added})
        given |= added
        self._masks = {"encoder": _shown(given, "")}
        if any(name.startswith("decoder_") for name in (*names, *given)):
            self._masks["decoder"] = _shown(given, "decoder_")

    def visible(self, path: str, x: torch.Tensor) -> torch.Tensor:
        """The tokens of `x`, an input of the layer at `path`, that the batch's masks do not hide.

        A layer whose path names neither the encoder nor the decoder keeps what either mask shows.
        """
        masks = [m for side, m in self._masks.items() if side in path] or self._masks.values()
        shown = []
        for mask in masks:
            if mask is None:
                return x
            if mask.shape == x.shape[:-1][: mask.dim()] or (mask.numel(),) == x.shape[:-1]:
                shown.append(mask.reshape(x.shape[:-1][: mask.dim()]))
            elif mask.shape[::-1] == x.shape[:-1]:
                shown.append(mask.T)
        return x[torch.stack(shown).any(0).to(x.device)] if shown else x


def _shown(given: Mapping[str, Any], prefix: str) -> torch.Tensor | None:
    """Which of the batch's tokens its attention mask shows, if it has one."""
    mask, ids = given.get(f"{prefix}attention_mask"), given.get(f"{prefix}input_ids")
    if not isinstance(mask, torch.Tensor):
        return None
    additive = mask.is_floating_point() and not (mask > 0).any()
    shown = mask == 0 if additive else mask != 0
    if shown.dim() > 2:  # [batch, heads, queries, keys]
        shown = shown.flatten(1, -2).any(1)
    if isinstance(ids, torch.Tensor):  # a cache's tokens come first
        return shown[..., -ids.shape[-1] :]
    return shown


def _decoder_inputs(config: Any, given: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """For a transformers decoder that is given nothing: its start token, then the encoder's."""
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    own = (given.get(name) for name in ("decoder_input_ids", "decoder_inputs_embeds", "labels"))
    if ids is None or not getattr(config, "is_encoder_decoder", False):
        return {}
    if any(x is not None for x in own):
        return {}
    start = getattr(config, "decoder_start_token_id", None)
    start = config.pad_token_id if start is None else start
    added = {"decoder_input_ids": torch.nn.functional.pad(ids, (1, 0), value=start)}
    if mask is not None:
        added["decoder_attention_mask"] = torch.nn.functional.pad(mask, (1, 0), value=1)
    return added


class Observer:
    """What one linear was given: the largest magnitude, and an even `sample` of the tokens."""

    def __init__(self, linear: Any, keep_sample: bool) -> None:
        self.linear = linear
        self.sample: torch.Tensor | None = None
        self._keep_sample, self._stride = keep_sample, 1
        self._largest = torch.tensor([-1.0], device=next(linear.parameters()).device)

    def add(self, x: Any, visible: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> None:
        """`visible` leaves out the tokens that are only padding."""
        x = self._sampled(visible(x))
        if x.numel():
            self._largest = torch.maximum(self._largest, x.abs().max().float())

    def _sampled(self, x: torch.Tensor) -> torch.Tensor:
        """Keep some of `x`, and give its real channels."""
        if self._keep_sample:
            tokens = x.reshape(-1, x.shape[-1])[:: self._stride]
            sample = tokens if self.sample is None else torch.cat([self.sample, tokens])
            while len(sample) > SAMPLE_TOKENS:
                sample, self._stride = sample[::2], self._stride * 2
            self.sample = sample.clone()
        return self.linear.unpadded(x) if hasattr(self.linear, "unpadded") else x

    def maximum(self, name: str) -> torch.Tensor:
        """The largest magnitude over the linear's whole group, if a scale can come from it."""
        largest = self._largest
        if getattr(self.linear, "tp_size", 1) > 1:
            largest = collectives.all_gather(largest, tuple(self.linear.tp_group or ())).amax(0)
        return self._checked(name, largest)

    def _checked(self, name: str, largest: torch.Tensor) -> torch.Tensor:
        if 0 < (value := largest.item()) < torch.inf:
            return largest
        fault = "no data" if value < 0 else "only zeros" if value == 0 else f"a non-finite {value}"
        raise ArgumentError(
            f"calibration gave {name or type(self.linear).__name__} {fault}; "
            "pass batches of real, finite inputs"
        )


class ExpertObserver(Observer):
    """The same for each expert. One that saw nothing takes the largest of the others' maxima."""

    def __init__(self, linear: ExpertLinear, keep_sample: bool) -> None:
        super().__init__(linear, keep_sample)
        self._largest = self._largest.repeat(len(linear.weight))

    def add(self, x: Any, visible: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> None:
        rows = self._sampled(visible(x.x.flatten(-2)).unflatten(-1, x.x.shape[-2:]))
        experts = visible(x.experts).long()
        own = (experts >= 0) & (experts < len(self._largest))
        if rows.numel():
            maxima = rows.abs().amax(-1).float().expand(experts.shape)
            self._largest.scatter_reduce_(0, experts[own], maxima[own], "amax")

    def maximum(self, name: str) -> torch.Tensor:
        mapping, maxima = self.linear.mapping, self._largest
        if mapping.has_tp():
            maxima = collectives.all_gather(maxima, tuple(mapping.tp_group))
        maxima = maxima.view(mapping.moe_tp_size, -1).amax(0)
        largest = self._checked(name, maxima.amax(0, keepdim=True))
        idle = (maxima[: self.linear.num_experts] <= 0).nonzero().flatten().tolist()
        if idle and mapping.tp_rank == 0:
            logger.warning(
                "calibration sent no token to %d experts of %s, such as expert %d, so those take "
                "the widest scale of the others; calibrate on more text to give each its own",
                len(idle),
                name,
                idle[0],
            )
        return maxima.where(maxima > 0, largest).view(mapping.moe_ep_size, -1, 1)[
            mapping.moe_ep_rank
        ]


def observer_of(linear: Any, keep_sample: bool) -> Observer:
    is_stack = hasattr(linear, "quantize_") and hasattr(linear, "num_experts")
    return (ExpertObserver if is_stack else Observer)(linear, keep_sample)


def calibrate(
    model: torch.nn.Module, observers: Mapping[str, Observer], batches: Iterable[Any]
) -> None:
    """Show `observers` what their linears are given for these batches, or for one batch."""
    if not isinstance(batches, Iterable):
        raise ArgumentError(f"calibration must hold input batches, not be {batches!r}")
    linears = {name: observer.linear for name, observer in observers.items()}

    def observe(name: str, x: Any) -> None:
        observers[name].add(x, partial(batch.visible, name))

    with evaluating(model), watching(linears, observe):
        for given in [batches] if isinstance(batches, torch.Tensor | Mapping) else batches:
            batch = _Batch(model, given)
            batch.run()
