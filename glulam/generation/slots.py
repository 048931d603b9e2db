"""The sequences in an engine's cache, as the device knows them, and the step that extends them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from glulam.generation.request import Request
from glulam.generation.sampler import Sampler, needs_of
from glulam.runtime.decoder import DecoderEngine
from glulam.runtime.replay import Repeats
from glulam.runtime.tokens import bucket_of

Tokens = Callable[[], list[int]]
"""Waits for the newest token of each slot."""


class Slots:
    """A step reads and writes only these tensors, so on a GPU it is one CUDA graph.

    The table has four numbers for each slot: its newest token's position, its length, that token,
    and 1 if it is running. A step runs all the slots up to the last one in use. An idle one among
    them stays at position 0.
    """

    def __init__(self, engine: DecoderEngine, device: torch.device) -> None:
        self.engine, self.device, self._steps = engine, device, Repeats(device)
        self._needs: dict[int, frozenset[str]] = {}
        with torch.inference_mode(False):
            self._sampler = Sampler(engine, device)
            self._numbers = torch.arange(engine.max_batch_size, dtype=torch.int32, device=device)
            self._table = self._numbers.new_zeros(4, engine.max_batch_size)
            self._positions, _, self._ids, self._running = self._table

    def clear(self) -> None:
        self._table.zero_()
        self._needs.clear()

    def stop(self, slot: int) -> None:
        self._table[:, slot].zero_()
        del self._needs[slot]

    def start(self, slot: int, request: Request) -> Tokens:
        """Read what `request` has so far into a slot, and choose the token after that."""
        self._needs[slot], own = needs_of(request.params), slice(slot, slot + 1)
        self._table[:, slot] = self._table.new_tensor([request.length, request.length + 1, 0, 1])
        self._sampler.start(slot, request)
        logits = self.engine.read(request.prompt + request.tokens, slot, self.device)
        self._sampler.choose(logits, own, self._positions[own], self._needs[slot], self._ids[own])
        return self._tokens()

    def step(self) -> Tokens:
        """Queue the next token of every running slot."""
        rows, needs = max(self._needs) + 1, frozenset[str]().union(*self._needs.values())
        if self.device.type == "cuda":
            rows = min(bucket_of(rows), self.engine.max_batch_size)
        self._steps.run((rows, needs), partial(self._step, slice(rows), needs))
        return self._tokens()

    def _step(self, rows: slice, needs: frozenset[str]) -> None:
        (positions, lengths, ids, _), slots = self._table[:, rows], self._numbers[rows]
        logits = self.engine.step(ids[:, None], positions[:, None], lengths, slots, slots[:, None])
        self._table[:2].add_(self._running)
        self._sampler.choose(logits, rows, positions, needs, ids)

    def _tokens(self) -> Tokens:
        ids = self._ids.to("cpu", non_blocking=True, copy=True)
        if self.device.type != "cuda":
            self._ids.clamp_(min=0)  # an idle row's -1 would be refused as an id
            return ids.tolist
        copied = torch.cuda.current_stream(self.device).record_event()

        def wait() -> list[int]:
            copied.synchronize()
            return ids.tolist()

        return wait
