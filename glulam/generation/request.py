"""One text that is being generated, and what the caller gets of it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from glulam import logger
from glulam.generation.params import SamplingParams
from glulam.generation.text import Transcript


@dataclass
class CompletionOutput:
    """`token_ids` are the new tokens, with the one that ended the text; `text` leaves that out.

    `finish_reason` is "stop" or "length", or "error" if the model gave NaN. `stop_reason` is the
    token or the string that stopped it.
    """

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str
    stop_reason: int | str | None = None


@dataclass
class RequestOutput:
    """`outputs` has the `n` texts for one prompt. `prompt` is None if that was given as ids."""

    request_id: int
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool = True


@dataclass(eq=False)
class Request:
    """It ends when the prompt and the `tokens` are `longest` long, if nothing stops it before."""

    prompt: list[int]
    params: SamplingParams
    seed: int
    longest: int
    end_ids: Collection[int]
    transcript: Transcript | None
    tokens: list[int] = field(default_factory=list)
    finish_reason: str = ""
    stop_reason: int | str | None = None

    def __post_init__(self) -> None:
        self.finish_reason = "length" if self.length == self.longest else ""

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def add(self, token: int) -> None:
        """Take the next token, or -1 for logits that were not numbers.

        It is decoded at once only if there are stop strings, as that may take longer than a step.
        """
        if token < 0:
            self.finish_reason = "error"
            logger.warning(
                "a text ends after %d tokens, as the model gave NaN or an infinity; check its "
                "weights, or use bfloat16 in place of float16",
                len(self.tokens),
            )
            return
        self.tokens.append(token)
        if token in self.end_ids:
            self.finish_reason, self.stop_reason = "stop", token
        elif self.length == self.longest:
            self.finish_reason = "length"
        if self.params.stop_strings:
            self.text()

    def text(self) -> str:
        """All of the text that no later token can change."""
        if self.transcript is None:
            return ""
        spoken = self.tokens[:-1] if isinstance(self.stop_reason, int) else self.tokens
        if not isinstance(self.stop_reason, str) and (
            stop := self.transcript.catch_up(spoken, bool(self.finish_reason))
        ):
            self.finish_reason, self.stop_reason = "stop", stop
        return self.transcript.text if self.finish_reason else self.transcript.settled

    def output(self, index: int) -> CompletionOutput:
        text = self.text()
        return CompletionOutput(index, text, self.tokens, self.finish_reason, self.stop_reason)
