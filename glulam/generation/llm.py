"""`LLM`: from a model's name to generated text."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch

from glulam.backends.choice import CHOICES
from glulam.builder import BuildConfig, decoders
from glulam.distributed import mpi
from glulam.distributed.job import launcher_rank
from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError, ParallelError, installed, require, unknown, whole_number
from glulam.generation import sources, text
from glulam.generation.batch import Batch
from glulam.generation.params import SamplingParams
from glulam.generation.request import Request, RequestOutput
from glulam.generation.slots import Slots
from glulam.layers.arguments import refuse, refuse_unknown
from glulam.quantization.schemes import SchemeLike, as_scheme
from glulam.runtime.storage.config import digest
from glulam.safe_folder import PathLike


class LLM:
    """`model` is a hub id, a checkpoint's folder, a model of ours or of transformers, a decoder's
    engine, or an engine's folder. `tokenizer` is one, a hub id or a folder, in place of its own.
    `adapter` is as in `apply_lora`, and is applied before `quantization`.

    The cache holds `max_batch_size` sequences of `max_seq_len` tokens. Under mpirun every rank runs
    the same program, and gets the same result.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        tensor_parallel_size: int = 1,
        dtype: DTypeLike = "auto",
        quantization: SchemeLike = None,
        backend: str = "fastest",
        max_batch_size: int | None = None,
        max_seq_len: int | None = None,
        revision: str | None = None,
        adapter: PathLike | None = None,
        build_config: BuildConfig | None = None,
        skip_tokenizer_init: bool = False,
        tokenizer_mode: str = "auto",
        pipeline_parallel_size: int = 1,
        trust_remote_code: bool = False,
        **others: Any,
    ) -> None:
        refuse("pipeline stages", pipeline_parallel_size=pipeline_parallel_size != 1)
        refuse("way to run a checkpoint's own code", trust_remote_code=trust_remote_code)
        refuse("slow tokenizers", tokenizer_mode=tokenizer_mode != "auto")
        refuse_unknown(others)
        if backend not in CHOICES:
            raise unknown("backend", backend, CHOICES)
        dtype, scheme = None if dtype == "auto" else dtype, as_scheme(quantization)
        ranks = whole_number("tensor_parallel_size", tensor_parallel_size)
        options = decoders.limits_of(build_config, max_batch_size, max_seq_len)
        self._tokenizer_given, self._skip_tokenizer = tokenizer, skip_tokenizer_init
        if engine := sources.built(model):
            self._language = engine.language
            asked: dict[str, Any] = {
                "quantization": scheme,
                "revision": revision,
                "adapter": adapter,
                "build_config": build_config,
            }
            if dtype and as_float_dtype(dtype) != engine.cache_dtype:
                asked["dtype"] = dtype
            limits = {"max_batch_size": max_batch_size, "max_seq_len": max_seq_len}
            asked |= {name: x for name, x in limits.items() if x != getattr(engine, name)}
            if backend not in ("fastest", "auto", engine.backend):
                asked["backend"] = backend
            if ranks not in (1, engine.mapping.tp_size):
                asked["tensor_parallel_size"] = ranks
            if fixed := [name for name, value in asked.items() if value is not None]:
                raise ArgumentError(f"{engine!r} is built already; give {fixed[0]} to the build")
        else:
            model = sources.loaded(model, dtype, sources.this_rank(ranks), revision, adapter)
            self._language = decoders.language_of(model)
            engine = sources.engine_of(
                model, quantization, lambda: self.tokenizer, backend, options
            )
        self.engine, device = engine, engine.device or sources.usual_device()
        engine.allocate(device)
        self._slots = Slots(engine, device)

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None. Prompts of ids need none, and then give no text."""
        if self._tokenizer_given is not None:
            return text.load_tokenizer(self._tokenizer_given)
        wanted = self._language.tokenizer_files and not self._skip_tokenizer
        return text.load_tokenizer(self._language) if wanted and installed("transformers") else None

    def generate(
        self,
        inputs: Any,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
    ) -> Any:
        """A `RequestOutput` for one prompt, or a list of them for a list.

        A prompt is text, a list of ids, or a list of chat messages. With more texts than slots, a
        progress bar shows on a terminal if `use_tqdm`.
        """
        inputs = inputs.tolist() if hasattr(inputs, "tolist") else inputs
        one = text.is_one_prompt(inputs)
        prompts = self._requests([inputs] if one else inputs, sampling_params)
        requests = [request for _, each in prompts for request in each]
        ended = (request for request in Batch(self._slots, requests) if request.finish_reason)
        shown = use_tqdm and len(requests) > self.engine.max_batch_size and not launcher_rank()
        for _ in _with_progress(ended, len(requests)) if shown else ended:
            pass
        results = [
            RequestOutput(number, prompt, each[0].prompt, [x.output(i) for i, x in enumerate(each)])
            for number, (prompt, each) in enumerate(prompts)
        ]
        return results[0] if one else results

    def stream(self, prompt: Any, sampling_params: SamplingParams | None = None) -> Stream:
        """The text for one prompt, in pieces as it is made."""
        text.needed(self.tokenizer, "a stream of text")
        ((_, requests),) = self._requests([prompt], sampling_params)
        if len(requests) > 1:
            raise ArgumentError("a stream is one text, so n must be 1")
        return Stream(Batch(self._slots, requests), requests[0])

    def generate_async(self, *args: Any, **keywords: Any) -> NoReturn:
        raise ArgumentError("glulam is no server; give generate a list of prompts, or use stream")

    def save(self, engine_dir: PathLike) -> None:
        """Write the engine with its tokenizer, for `LLM(engine_dir)`."""
        if self._tokenizer_given is not None:
            self.engine.language = self._language.with_tokenizer(text.files_of(self.tokenizer))
        self.engine.save(engine_dir)

    def _requests(self, prompts: Any, given: Any) -> list[tuple[str | None, list[Request]]]:
        """Each prompt's text and requests. All are checked before any runs."""
        each = given if isinstance(given, Sequence) else [given or SamplingParams()] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(x, SamplingParams) for x in each):
            raise ArgumentError(
                f"expected a SamplingParams, or one for each of {len(prompts)} prompts, not "
                f"{given!r:.80}"
            )
        each = [dataclasses.replace(params) for params in each]  # which checks later changes too
        read = [text.encoded(x, self.tokenizer, p) for x, p in zip(prompts, each, strict=True)]
        for _, ids in read:
            self.engine.check(ids)
        seed = self._common_seed([ids for _, ids in read], each)
        return [
            (prompt, [self._request(ids, params, seed + number, i) for i in range(params.n)])
            for number, ((prompt, ids), params) in enumerate(zip(read, each, strict=True))
        ]

    def _request(self, ids: list[int], params: SamplingParams, seed: int, index: int) -> Request:
        if params.stop_strings:
            text.needed(self.tokenizer, "a stop string")
        ends = self._language.end_ids or [getattr(self.tokenizer, "eos_token_id", None)]
        ends = [] if params.ignore_eos else ends if params.end_id is None else [params.end_id]
        return Request(
            ids,
            params,
            int(digest([seed if params.seed is None else params.seed, index])[:15], 16),
            min(len(ids) + params.max_tokens, self.engine.max_seq_len),
            {x for x in (*ends, *(params.stop_token_ids or ())) if x is not None and x >= 0},
            None if self.tokenizer is None else text.Transcript(self.tokenizer, params, ids),
        )

    def _common_seed(self, prompts: list[list[int]], each: list[SamplingParams]) -> int:
        """The seed for requests that have none. Every rank takes the first rank's.

        The same exchange checks that all the ranks were given the same prompts and parameters.
        """
        samples = any(params.seed is None and not params.is_greedy for params in each)
        seed = int(torch.randint(2**62, (), device="cpu")) if samples else 0
        if self.engine.mapping.tp_size == 1:
            return seed
        self.engine.meet()
        mine = digest([prompts, list(map(repr, each))]), seed
        work, seeds = zip(
            *mpi.exchange(tuple(self.engine.mapping.tp_group), "generate", mine), strict=True
        )
        if len(set(work)) > 1:
            raise ParallelError("every rank must give generate the same prompts and SamplingParams")
        return int(seeds[0])


class Stream(Iterator[str]):
    """Pieces of text, which join to the whole. `token_ids` and `finish_reason` keep up with it."""

    def __init__(self, batch: Batch, request: Request) -> None:
        self._steps, self._request, self._given = iter(batch), request, 0

    @property
    def token_ids(self) -> list[int]:
        return list(self._request.tokens)

    @property
    def finish_reason(self) -> str | None:
        return self._request.finish_reason or None

    def __next__(self) -> str:
        for request in self._steps:
            if piece := request.text()[self._given :]:
                self._given += len(piece)
                return piece
        raise StopIteration

    def close(self) -> None:
        """End the stream, as a generator's `close` does. One that is abandoned holds nothing."""
        self._steps = iter(())


def _with_progress(ended: Iterator[Request], total: int) -> Iterator[Request]:
    if not (sys.stderr and sys.stderr.isatty()):
        return ended
    console = require("rich.console", "the progress bar").Console(stderr=True)
    track = require("rich.progress", "the progress bar").track
    return track(ended, "Generating", total, console=console, transient=True)
