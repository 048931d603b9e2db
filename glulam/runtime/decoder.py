"""`DecoderEngine`: a whole decoder, with a cache that has a slot for each running sequence."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import numpy as np
import torch

from glulam.backends.program import Program
from glulam.errors import ArgumentError
from glulam.graph.shapes import spec_of
from glulam.mapping import Mapping
from glulam.runtime.engine import Engine
from glulam.runtime.storage.language import Language
from glulam.runtime.tokens import bucket_of

INPUTS = {
    "input_ids": ("batch", "length"),
    "position_ids": ("batch", "length"),
    "lengths": ("batch",),
    "slots": ("batch",),
    "wanted": ("batch", "kept"),
}
"""The axes of the graph's int32 inputs, whose meanings are in `layers.places`. An engine has
those that its model reads.

The first profile is a step: one token of each of several sequences. The second is a piece of one.
"""

_SHORTEST_PIECE = 16


class DecoderEngine(Engine):
    """Called as its model is, it gives every token's logits. `glulam.LLM` generates with it."""

    language: Language

    def __init__(
        self, program: Program, mapping: Mapping, language: Language, build: str | None = None
    ) -> None:
        super().__init__(program, mapping, build)
        self.language, self.vocab_size = language, self._outputs[0].shape[-1]
        self.max_batch_size, _, self.max_seq_len, _ = program.description.state[0].shape
        self._lock, self._user = threading.RLock(), object()

    @property
    def max_tokens(self) -> int:
        """The longest piece of a prompt that runs at once."""
        return self._inputs[0].range(1).max[1]

    @property
    def cache_dtype(self) -> torch.dtype:
        """The model's own."""
        return self._program.description.state[0].dtype

    def allocate(self, device: torch.device) -> None:
        """Make the cache now, and not at the first call. A torch engine then stays on `device`."""
        self._program.state_on(device)

    def __call__(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> Any:
        """[batch, length] to [batch, length, vocabulary]. Padding gets zeros."""
        ids = input_ids
        if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
            raise ArgumentError(f"input_ids must be a tensor of integers, not {ids!r:.80}")
        if not isinstance(attention_mask, torch.Tensor | None):
            raise ArgumentError(f"attention_mask must be a tensor, not {attention_mask!r:.80}")
        shown = torch.ones_like(ids) if attention_mask is None else attention_mask
        if ids.dim() != 2 or shown.shape != ids.shape or shown.is_floating_point():
            raise ArgumentError(
                "input_ids and attention_mask must be integers of one shape, [batch, length], "
                f"not {spec_of(ids)} and {spec_of(shown)}"
            )
        rows = [row[mask != 0].tolist() for row, mask in zip(ids.cpu(), shown.cpu(), strict=True)]
        for row in rows:
            self.check(row)
        device, dtype = self.device or ids.device, self._outputs[0].dtype
        logits = torch.zeros((*ids.shape, self.vocab_size), dtype=dtype, device=device)
        with self.taken_by(object()):
            for target, mask, row in zip(logits, shown.to(device), rows, strict=True):
                target[mask != 0] = self.read(row, 0, device, every=True)
        return logits

    def check(self, prompt: Sequence[int]) -> None:
        """Refuse ids that the engine cannot read."""
        if not prompt:
            raise ArgumentError("a prompt is empty; it needs at least 1 token")
        if len(prompt) > self.max_seq_len:
            raise ArgumentError(
                f"a prompt has {len(prompt):,} tokens, and max_seq_len is {self.max_seq_len:,}; "
                "shorten it, or build with a larger max_seq_len"
            )
        if wrong := [token for token in prompt if not 0 <= token < self.vocab_size]:
            raise ArgumentError(
                f"the id {wrong[0]} is outside the vocabulary of {self.vocab_size:,} tokens"
            )

    @contextmanager
    def taken_by(self, user: object) -> Iterator[bool]:
        """Keep other threads out, and say whether the cache is as this `user` last left it."""
        with self._lock:
            last, self._user = self._user, user
            yield last is user

    def meet(self) -> None:
        """Make sure, once, that the other ranks run and hold the other parts."""
        self._meet()

    def reset(self) -> None:
        with self.taken_by(object()):
            super().reset()

    def read(
        self, ids: Sequence[int], slot: int, device: torch.device, every: bool = False
    ) -> torch.Tensor:
        """Put a sequence into a slot, and give the logits of its last token or of `every` one.

        On a GPU a piece is padded at its end to a size that has a CUDA graph. Attention is causal,
        so no real token sees the padding.
        """
        self.meet()
        logits = []
        for start in range(0, len(ids), self.max_tokens):
            piece = list(ids[start : start + self.max_tokens])
            count = size = len(piece)
            if device.type == "cuda":
                room = min(self.max_tokens, self.max_seq_len - start)
                size = min(bucket_of(max(count, _SHORTEST_PIECE)), room)
            data = (
                [piece + piece[-1:] * (size - count)],
                [np.arange(start, start + size)],
                [len(ids)],
                [slot],
                [np.arange(size) if every else [count - 1]],
            )
            xs = [torch.from_numpy(np.array(x, np.int32)).to(device) for x in self._used_of(data)]
            (y,) = self._run(xs) if every else self._replays.run(self._run, xs)
            logits.append(y[0, :count])
        return torch.cat(logits) if every else logits[-1]

    def step(self, *inputs: torch.Tensor) -> torch.Tensor:
        """The logits [batch, vocabulary] for `INPUTS`, with no checks, for the caller's graph."""
        # With no graph to replay, a CPU would pay for autograd's bookkeeping at every operation.
        torch_on_cpu = self.backend == "torch" and inputs[0].is_cpu
        with torch.inference_mode() if torch_on_cpu else nullcontext():
            return self._run(self._used_of(inputs))[0][:, 0]

    def _used_of(self, inputs: Sequence[Any]) -> list[Any]:
        """Of a value for each of `INPUTS`, those that this engine has."""
        named = dict(zip(INPUTS, inputs, strict=True))
        return [named[port.name] for port in self._inputs]

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a decoder's engine cannot be pickled or copied; save it, and load it")

    def __repr__(self) -> str:
        place = f"rank {self.mapping.rank} of {self.mapping.world_size}"
        cache = f"{self.max_batch_size} sequences of {self.max_seq_len} tokens"
        return f"DecoderEngine({self.backend}, {place}, {cache})"
