"""Text from a tokenizer like Llama 2's, which marks spaces and spells rare characters in bytes."""

import pytest
import tokenizers
import transformers
from tokenizers import decoders

from glulam import SamplingParams
from glulam.errors import ArgumentError
from glulam.generation import text
from glulam.generation.request import Request

WORDS = ["\u2581is", "\u2581Paris", "\u2581a"]
IS, PARIS, A = range(256, 259)


@pytest.fixture
def tokenizer():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + WORDS
    model = tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, [], byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    steps = decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "stop", "expected"),
    [
        ([PARIS, A], None, " Paris a"),
        ([PARIS, A], " Paris", ""),
        ([A, *"\u4f60\u597d\u5417".encode()[:-1]], None, " a\u4f60\u597d"),
        ([A, *"\n\U0001fab5\U0001fab5".encode()[:-1]], None, " a\n\U0001fab5"),
    ],
)
def test_the_text_is_what_the_tokens_add(tokens, stop, expected, streamed, tokenizer):
    params = SamplingParams(stop=stop)
    request = Request(
        [IS], params, 0, 1 + len(tokens), (), text.Transcript(tokenizer, params, [IS])
    )
    for token in tokens:
        if not request.finish_reason:
            request.add(token)
            assert not streamed or expected.startswith(request.text())
    assert request.text() == request.text() == expected


def test_a_chat_that_the_template_refuses(tokenizer):
    tokenizer.chat_template = "{{ raise_exception('no system role') }}"
    with pytest.raises(ArgumentError, match="does not take these messages: no system role"):
        text.encoded([{"role": "system", "content": ""}], tokenizer, SamplingParams())
