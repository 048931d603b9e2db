"""TensorRT-LLM's `ModelRunner` and `SamplingConfig`, as a thin layer over `LLM`."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import torch

from glulam.errors import ArgumentError
from glulam.generation.batch import Batch
from glulam.generation.llm import LLM
from glulam.generation.params import SamplingParams
from glulam.generation.request import Request
from glulam.layers.arguments import refuse, refuse_unknown
from glulam.runtime import load_engine
from glulam.safe_folder import PathLike

__all__ = ["ModelRunner", "SamplingConfig"]


@dataclass
class SamplingConfig:
    """Greedy by default, since `top_k` is 1. A `top_k` or `top_p` of 0 is off.

    `min_length` counts the end token. `length_penalty` and `early_stopping` concern only beams.
    """

    end_id: int | None
    pad_id: int | None
    max_new_tokens: int = 20
    num_beams: int = 1
    _: KW_ONLY
    temperature: float = 1.0
    top_k: int = 1
    top_p: float = 0.0
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    early_stopping: int = 1
    min_length: int = 1
    stop_words_list: Any = None
    bad_words_list: Any = None
    return_dict: bool = False
    output_sequence_lengths: bool = False
    random_seed: int | None = None

    def update(self, **options: Any) -> dict[str, Any]:
        """Set the options that it has, and give back the others."""
        others = {name: x for name, x in options.items() if name not in vars(self)}
        vars(self).update({name: x for name, x in options.items() if name not in others})
        return others

    def _params(self) -> SamplingParams:
        refuse("beam search", num_beams=self.num_beams != 1)
        lists = {"stop_words_list": self.stop_words_list, "bad_words_list": self.bad_words_list}
        refuse("lists of words; LLM takes stop strings", **lists)
        return SamplingParams(
            max_tokens=self.max_new_tokens,
            temperature=self.temperature if self.top_k or self.top_p else 0,
            top_k=self.top_k,
            top_p=self.top_p or None,
            seed=self.random_seed,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            min_tokens=max((self.min_length or 1) - 1, 0),
            end_id=self.end_id,
        )


class ModelRunner:
    """Generates ids from ids, with a decoder's engine."""

    def __init__(self, engine: Any) -> None:
        self._llm = LLM(engine, skip_tokenizer_init=True)
        engine = self._llm.engine
        self.mapping, self.vocab_size = engine.mapping, engine.vocab_size
        self.max_batch_size, self.max_beam_width = engine.max_batch_size, 1
        self.max_seq_len = self.max_input_len = engine.max_seq_len

    @classmethod
    def from_dir(
        cls,
        engine_dir: PathLike,
        rank: int | None = None,
        debug_mode: bool = False,
        *,
        max_output_len: int | None = None,
        **others: Any,
    ) -> Self:
        """This process's rank, unless given. `max_output_len` only sized TensorRT-LLM's cache."""
        refuse("debug mode", debug_mode=debug_mode)
        refuse_unknown(others)
        return cls(load_engine(engine_dir, rank=rank))

    def generate(
        self,
        batch_input_ids: Sequence[Any],
        position_ids: Any = None,
        sampling_config: SamplingConfig | None = None,
        *,
        streaming: bool = False,
        **options: Any,
    ) -> Any:
        """Int32 ids [batch, 1, length], which include the prompt and are padded with `end_id`.

        Keywords override a copy of the config, which may come second, as in TensorRT-LLM 0.6. With
        `streaming` the result is an iterator, which gives the ids so far as they grow.
        """
        if isinstance(position_ids, SamplingConfig):
            position_ids, sampling_config = None, position_ids
        if not isinstance(sampling_config, SamplingConfig | None):
            raise ArgumentError(f"expected a SamplingConfig, not {sampling_config!r:.80}")
        config = copy.copy(sampling_config or SamplingConfig(None, None))
        refuse_unknown(config.update(**options) | {"position_ids": position_ids})
        prompts = [
            ids[0] if getattr(ids, "shape", ())[:-1] == (1,) else ids for ids in batch_input_ids
        ]
        if not prompts:
            raise ArgumentError("batch_input_ids is empty; it needs at least 1 prompt")
        requests = [each[0] for _, each in self._llm._requests(prompts, config._params())]
        steps = Batch(self._llm._slots, requests)
        if streaming:
            return (self._result(requests, config) for _ in steps)
        for _ in steps:
            pass
        return self._result(requests, config)

    def _result(self, requests: Sequence[Request], config: SamplingConfig) -> Any:
        """The lengths leave out the end token."""
        fill = min(requests[0].end_ids, default=config.pad_id or 0)
        width, device = max(request.longest for request in requests), self._llm._slots.device
        rows = [x.prompt + x.tokens + [fill] * (width - x.length) for x in requests]
        lengths = [x.length - (x.finish_reason == "stop") for x in requests]
        found: dict[str, Any] = {"output_ids": rows, "sequence_lengths": lengths}
        tensors = {k: torch.tensor(x, device=device).int()[:, None] for k, x in found.items()}
        if not config.output_sequence_lengths:
            del tensors["sequence_lengths"]
        return tensors if config.return_dict else tensors["output_ids"]
