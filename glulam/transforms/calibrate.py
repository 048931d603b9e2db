"""Calibration: running batches through a model and watching what its linears are given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from glulam.distributed import collectives, mpi
from glulam.errors import ArgumentError
from glulam.layers.sharded import ShardedLinear


@contextmanager
def watching(
    modules: Mapping[str, torch.nn.Module], observe: Callable[[str, torch.Tensor], None]
) -> Iterator[None]:
    """Call `observe(name, input)` whenever one of `modules` runs inside the block."""

    def hook(name: str, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        observe(name, next(iter((*args, *kwargs.values()))))

    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(
                module.register_forward_pre_hook(partial(hook, name), with_kwargs=True)
            )
        yield


def run_batch(model: torch.nn.Module, batch: Any) -> None:
    """A batch is a tensor, a tuple of arguments, or a dict of keywords as a tokenizer gives."""
    with torch.no_grad():
        if isinstance(batch, Mapping):
            model(**batch)
        else:
            model(*batch if isinstance(batch, tuple | list) else (batch,))


def tp_rank(linear: ShardedLinear) -> int:
    """This process's place in the layer's group, which must be live."""
    if linear.tp_size == 1:
        return 0
    rank, group = mpi.mpi_rank(), linear.tp_group or []
    holder = linear.mapping.rank if linear.mapping else rank
    if holder != rank or rank not in group or max(group) >= mpi.mpi_world_size():
        raise ArgumentError(
            f"quantizing one of {linear.tp_size} shards needs the maxima of all of them, and "
            "their ranks are not running; quantize before you shard, or run under mpirun"
        )
    return group.index(rank)


def input_maxima(
    model: torch.nn.Module, linears: Mapping[str, ShardedLinear], batches: Iterable[Any]
) -> dict[str, torch.Tensor]:
    """The largest magnitude that each linear is given, over all batches and its whole group."""
    maxima = {name: torch.tensor([-1.0], device=x.weight.device) for name, x in linears.items()}

    def observe(name: str, x: torch.Tensor) -> None:
        linear = linears[name]
        if linear._axis == 1:  # an activation need not be zero on padding
            x = x[..., : linear._split.real_channels(tp_rank(linear))]
        if x.numel():
            maxima[name] = torch.maximum(maxima[name], x.abs().max().float())

    with watching(linears, observe):
        for batch in batches:
            run_batch(model, batch)
    for name, linear in linears.items():
        if linear.tp_size > 1:
            maxima[name] = collectives.all_gather(maxima[name], tuple(linear.tp_group or ())).amax(
                0
            )
        _check(name or type(linear).__name__, maxima[name].item())
    return maxima


def _check(name: str, maximum: float) -> None:
    if not 0 < maximum < torch.inf:
        fault = "no data" if maximum < 0 else "only zeros" if maximum == 0 else str(maximum)
        raise ArgumentError(f"calibration gave {name} {fault}; pass batches of real, finite inputs")
