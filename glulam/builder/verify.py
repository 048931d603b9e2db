"""Checking a recording against its module, on the example and on the shortest part of that."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from glulam import logger
from glulam.backends.interpreter import Interpreter
from glulam.errors import ArgumentError
from glulam.graph.network import Network
from glulam.graph.passes.freeze import simplified
from glulam.runtime.signature import describe

_EXACT, _ROUNDED = 0.01, 0.15
"""The largest relative RMS error that passes: for a graph in float32, and for a narrower one."""


def verify(
    module: torch.nn.Module,
    network: Network,
    tensors: Mapping[str, torch.Tensor],
    call: Callable[..., Any],
    root: str,
) -> None:
    """Refuse a network whose result is not that of `call(module, tensors)`.

    Python can compute with a dynamic size or a stale tensor in ways that no recording sees. One
    that needs other ranks or TensorRT, or a module that only records, cannot be checked.
    """
    graph = network._graph()
    if graph.groups or network._has_raw_parts() or any(x.is_meta for x in tensors.values()):
        return
    recording = Interpreter(simplified(graph), network._ports)
    narrow = any(node.dtype.itemsize < 4 and node.dtype != torch.bool for node in graph.nodes)
    shortest = {p.name: tensors[p.name][tuple(map(slice, p.range(0).min))] for p in network._ports}
    for given, what in ((tensors, "the example"), (shortest, "the example's shortest part")):
        if (expected := _eager_results(module, network, given, call, root)) is None:
            return
        recording.reset()
        try:
            actual = recording.run(given)
        except (ArgumentError, RuntimeError):
            if given is shortest:  # the engine raises on that input too, so it is not silent
                return
            raise
        for name in {*expected, *actual}:
            limit = _ROUNDED if narrow else _EXACT
            if fault := _fault(actual.get(name), expected.get(name), limit):
                raise ArgumentError(
                    f"the recording of {type(module).__name__} differs from the module on {what}: "
                    f"{name} {fault}. Look for Python that branches on or counts with a dynamic "
                    "size, draws random numbers, or writes to a tensor in place"
                )


def _eager_results(
    module: torch.nn.Module,
    network: Network,
    tensors: Mapping[str, torch.Tensor],
    call: Callable[..., Any],
    root: str,
) -> dict[str, torch.Tensor] | None:
    results = {}

    def keep(path: str, value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            results[path] = value.clone()
        return path in results

    try:
        device = next(iter(tensors.values())).device
        with torch.no_grad(), torch.autocast(device.type, enabled=False), _fresh_state(network):
            describe(call(module, {name: x.clone() for name, x in tensors.items()}), root, keep)
    except Exception as error:  # whatever the user's code makes of torch tensors
        shapes = [list(x.shape) for x in tensors.values()]
        logger.info(
            "%s is not checked, as it fails on %s: %s", type(module).__name__, shapes, error
        )
        return None
    return results


def _fault(actual: torch.Tensor | None, expected: torch.Tensor | None, limit: float) -> str:
    if actual is None or expected is None:
        return "is missing from one of them"
    if actual.shape != expected.shape:
        return f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
    a, b = actual.cpu().double(), expected.cpu().double()
    same = (a == b) | (a.isnan() & b.isnan())
    if expected.is_floating_point():
        error = float((a - b).masked_fill(same, 0).norm() / b.nan_to_num(0, 0, 0).norm())
    else:  # integers may come from an argmax, whose near ties differ, so some may be unequal
        error = math.sqrt(float((~same).double().mean())) / 4
    return "" if same.all() or error <= limit else f"is off by {error:.0%}"


@contextmanager
def _fresh_state(network: Network) -> Iterator[None]:
    """A layer's state starts as zeros, as an engine's does, and is put back afterwards."""
    layers = [layer for layer, path in network._paths.items() if path in network._graph().state]
    states = [state for layer in layers for state in layer.buffers()]
    before = [state.clone() for state in states]
    try:
        for state in states:
            state.zero_()
        yield
    finally:
        for state, contents in zip(states, before, strict=True):
            state.copy_(contents)
