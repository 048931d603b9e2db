"""Each slot's way to choose its next token, held on the device so that a step needs no host."""

from __future__ import annotations

import importlib
from functools import cached_property

import torch

from glulam.generation import choice
from glulam.generation.params import SamplingParams
from glulam.generation.request import Request
from glulam.runtime.decoder import DecoderEngine


def needs_of(params: SamplingParams) -> frozenset[str]:
    """The parts of the sampler that do anything for these. A step leaves out the others."""
    samples = not params.is_greedy
    penalized = params.repetition_penalty not in (None, 1) or params.min_tokens
    parts = {
        "temperature": samples,
        "top_k": samples and (params.top_k or 0) > 0,
        "top_p": samples and (params.top_p or 1) < 1,
        "penalties": penalized or params.presence_penalty or params.frequency_penalty,
    }
    return frozenset(name for name, used in parts.items() if used)


class Sampler:
    """A request's random numbers are drawn from its own seed, one for each position.

    So its tokens are the same on every rank, in every slot and beside any other requests.
    """

    def __init__(self, engine: DecoderEngine, device: torch.device) -> None:
        slots, self._device = engine.max_batch_size, device
        self._shape = slots, engine.vocab_size
        self._settings = torch.zeros(6, slots, dtype=torch.float32, device=device)
        self._top_k = torch.zeros(slots, dtype=torch.int32, device=device)
        self._draws = torch.zeros(slots, engine.max_seq_len, dtype=torch.float32, device=device)
        self._choose = choice.choose
        if engine.backend == "triton":
            self._choose = importlib.import_module("glulam.kernels.choose").choose

    @cached_property
    def _history(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Two tensors of [slots, vocabulary]: each token's count, and whether it ends the text.

        A count is how often the token was generated, plus 0.5 if it is in the prompt. The
        repetition penalty sees that half, and the other two penalties round it away.
        """
        with torch.inference_mode(False):
            counts = torch.zeros(self._shape, dtype=torch.float32, device=self._device)
            return counts, counts.bool()

    def start(self, slot: int, request: Request) -> None:
        params, needs, first = request.params, needs_of(request.params), len(request.prompt)
        settings = [
            (params.temperature or 1) if "temperature" in needs else 0,
            params.top_p or 1,
            params.repetition_penalty or 1,
            params.presence_penalty or 0,
            params.frequency_penalty or 0,
            first + (params.min_tokens or 0),
        ]
        self._settings[:, slot] = self._settings.new_tensor(settings)
        self._top_k[slot] = max(params.top_k or 0, 0)
        if "temperature" in needs:
            generator = torch.Generator().manual_seed(request.seed)
            draws = self._draws[slot, first:]
            draws.copy_(torch.empty_like(draws, device="cpu").uniform_(generator=generator))
        if "penalties" in needs:
            counts, ends = (x[slot].zero_() for x in self._history)
            counts[request.prompt] = 0.5
            generated = torch.tensor(request.tokens, dtype=torch.int64, device=self._device)
            counts += generated.bincount(minlength=len(counts))
            ends[[token for token in request.end_ids if token < len(ends)]] = True

    def choose(
        self,
        logits: torch.Tensor,
        slots: slice,
        positions: torch.Tensor,
        needs: frozenset[str],
        out: torch.Tensor,
    ) -> None:
        """Write to `out` the tokens at `positions`, or -1 where the logits are not numbers."""
        logits, (temperature, top_p, *penalties) = logits.float(), self._settings[:, slots]
        if "penalties" in needs:
            counts, ends = (x[slots] for x in self._history)
            repetition, presence, frequency, earliest_end = (x[:, None] for x in penalties)
            repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
            logits = repeated.where(counts > 0, logits)
            logits -= presence * (counts >= 1) + frequency * counts.floor()
            logits.masked_fill_(ends & (positions[:, None] < earliest_end), -torch.inf)
        settings = {"temperature": temperature, "top_k": self._top_k[slots], "top_p": top_p}
        settings = {name: x for name, x in settings.items() if name in needs}
        if settings:
            settings["draws"] = self._draws[slots].gather(1, positions[:, None].long())[:, 0]
        self._choose(logits.contiguous(), out, **settings)
        if "penalties" in needs:
            counts.scatter_add_(1, out[:, None].clamp(min=0).long(), torch.ones_like(repetition))
