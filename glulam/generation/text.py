"""Between text and tokens. The tokenizers are transformers'."""

from __future__ import annotations

import json
import numbers
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from glulam.errors import ArgumentError, CheckpointError, require
from glulam.generation.params import SamplingParams
from glulam.runtime.storage.language import Language
from glulam.safe_folder import CONFIG

_CUT = "\ufffd"
"""What the bytes of half a character are decoded as."""


def load_tokenizer(source: Any) -> Any:
    """`source` is a hub id, a folder, an engine's `Language`, or a tokenizer already."""
    if isinstance(source, Language):
        with tempfile.TemporaryDirectory() as folder:
            config = {CONFIG: json.dumps({"model_type": source.model_type}).encode()}
            for name, data in (config | source.tokenizer_files).items():
                Path(folder, name).write_bytes(data)
            return load_tokenizer(folder)
    if not isinstance(source, str | os.PathLike):
        if not hasattr(source, "apply_chat_template"):
            raise ArgumentError(
                f"expected a tokenizer of transformers, not a {type(source).__name__}"
            )
        return source
    loader = require("transformers", "a tokenizer", "'glulam[hf]'").AutoTokenizer
    source = os.path.expanduser(source)  # noqa: PTH111 (a hub id is no path)
    try:
        return loader.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises no narrower type
        raise CheckpointError(f"the tokenizer cannot be loaded: {error}") from error


def files_of(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def needed(tokenizer: Any, purpose: str) -> Any:
    if tokenizer is None:
        raise ArgumentError(f"{purpose} needs a tokenizer, and there is none; pass tokenizer=")
    return tokenizer


def is_one_prompt(inputs: Any) -> bool:
    """Whether `inputs` is a single prompt, and not a list of prompts."""
    if isinstance(inputs, str) or not isinstance(inputs, Sequence):
        return True
    return bool(inputs) and (_is_message(inputs[0]) or _is_number(inputs[0]))


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Number) or getattr(x, "ndim", None) == 0


def _is_message(x: Any) -> bool:
    return isinstance(x, Mapping) and "role" in x


def encoded(prompt: Any, tokenizer: Any, params: SamplingParams) -> tuple[str | None, list[int]]:
    """The text, if there is one, and the ids of a prompt: text, ids, or chat messages."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    special = params.add_special_tokens
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
        raise ArgumentError(
            f"a prompt is text, a list of ids or a list of chat messages, not {prompt!r:.80}"
        )
    if not prompt:
        return None, []
    if _is_message(prompt[0]):
        prompt, special = _templated(prompt, needed(tokenizer, "a chat")), False
    if isinstance(prompt, str):
        return prompt, needed(tokenizer, "text").encode(prompt, add_special_tokens=special)
    others = (x for x in prompt if type(x) is not int)  # as a test of each id delays a long prompt
    if wrong := [x for x in others if not _is_number(x) or isinstance(x, bool) or x % 1]:
        raise ArgumentError(f"an id must be a whole number, not {wrong[0]!r:.80}")
    return None, list(map(int, prompt))


def _templated(messages: Any, tokenizer: Any) -> str:
    """The messages as one text, into which the template has put the special tokens."""
    if not tokenizer.chat_template:
        raise ArgumentError("the tokenizer has no chat template; pass the prompt as text")
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise ArgumentError(f"the chat template does not take these messages: {error}") from error


class Transcript:
    """The text that tokens add to a prompt, which ends before the first of the stop strings.

    A token's text depends on the one before it, and a character may span several.
    """

    def __init__(self, tokenizer: Any, params: SamplingParams, prompt: list[int]) -> None:
        self._tokenizer, self._params, self.text, self._done = tokenizer, params, "", 0
        self._context = [] if _CUT in self._decoded(prompt[-1:]) else prompt[-1:]

    def _decoded(self, tokens: list[int]) -> str:
        skip = self._params.skip_special_tokens
        return self._tokenizer.decode(
            tokens, skip_special_tokens=skip, clean_up_tokenization_spaces=False
        )

    def catch_up(self, tokens: list[int], final: bool) -> str | None:
        """Take in the new tokens, and give the stop string that they complete, if any.

        A character that is still unfinished at the end is left out.
        """
        new, known = tokens[self._done :], self._decoded(self._context)
        # A character has up to four bytes, so at most the last three tokens hold an unfinished one.
        tries = (self._decoded(self._context + new[: -n or None]) for n in range(4 if final else 1))
        grown = next((text for text in tries if not text.endswith(_CUT)), None)
        if grown is None:
            grown = self._decoded(self._context + new) if final else known
        if len(grown) > len(known):
            self.text += grown[len(known) :]
            self._context, self._done = new, len(tokens)
        found = [(self.text.index(x), x) for x in self._params.stop_strings if x in self.text]
        if found:
            self.text = self.text[: min(found)[0]]
        return min(found)[1] if found else None

    @property
    def settled(self) -> str:
        """The text, without an ending that may yet grow into a stop string."""
        starts = (x[:end] for x in self._params.stop_strings for end in range(1, len(x)))
        return self.text.removesuffix(max(filter(self.text.endswith, starts), key=len, default=""))
