"""Real models and their tokenizers, against transformers."""

import functools

import pytest
import torch
import transformers
from support.decoders import tokens_of
from support.ranks import on_shared_ranks

import glulam
from glulam import LLM, SamplingParams
from glulam.generation.request import Request
from glulam.generation.text import Transcript
from glulam.hf.texts import checking_text

pytestmark = pytest.mark.hub

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPTS = ["The capital of France is", "A", "To glue two boards together, a carpenter will first"]
STEPS = SamplingParams(max_tokens=64, ignore_eos=True)


@functools.lru_cache(1)
def llm_of(name):
    return LLM(name, dtype="float32", backend="torch", max_batch_size=3, max_seq_len=128)


def generate_on_a_rank(name):
    ranks = glulam.mpi_world_size()
    limits = {"max_batch_size": 3, "max_seq_len": 128}
    llm = LLM(name, dtype="float32", backend="torch", tensor_parallel_size=ranks, **limits)
    return tokens_of(llm.generate(PROMPTS, STEPS))


@pytest.mark.mpi
@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_greedy_tokens_are_transformers_alone_together_and_on_ranks(name):
    llm, model = (
        llm_of(name),
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    model.generation_config.eos_token_id = None
    expected = model.generate(**inputs, max_new_tokens=64, do_sample=False)[:, -64:].tolist()
    alone = llm.generate(PROMPTS[0], STEPS).outputs[0]
    assert alone.token_ids == expected[0]
    assert alone.text == tokenizer.decode(expected[0], skip_special_tokens=True)
    assert tokens_of(llm.generate(PROMPTS, STEPS)) == expected
    for ranks in (2, 4):
        assert on_shared_ranks(generate_on_a_rank, ranks, name) == [expected] * ranks


def test_a_chat_from_a_folder_ends_by_itself(tmp_path):
    llm_of(SMOLLM2).save(tmp_path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    result = LLM(tmp_path).generate(chat)
    assert result.prompt.endswith("<|im_start|>assistant\n")
    (output,) = result.outputs
    assert (output.text, output.finish_reason) == ("The capital of France is Paris.", "stop")


def test_streams_stop_at_strings_and_may_be_interleaved_or_abandoned():
    llm, short = llm_of(SMOLLM2), SamplingParams(max_tokens=8)
    texts = [result.outputs[0].text for result in llm.generate(PROMPTS[::2], short)]
    first, second = (llm.stream(prompt, short) for prompt in PROMPTS[::2])
    pieces = [next(first), next(second), next(first), next(llm.stream("A"))]
    assert [pieces[0] + pieces[2] + "".join(first), pieces[1] + "".join(second)] == texts
    assert (first.finish_reason, len(first.token_ids)) == ("length", 8)
    stopping = SamplingParams(stop=[texts[0][3:9], "never"])
    assert "".join(llm.stream(PROMPTS[0], stopping)) == texts[0][:3]
    output = llm.generate(PROMPTS[0], stopping).outputs[0]
    assert (output.text, output.stop_reason) == (texts[0][:3], texts[0][3:9])


def test_a_character_of_three_tokens_is_never_cut():
    tokenizer, params, text = (
        llm_of(SMOLLM2).tokenizer,
        SamplingParams(),
        "a \U0001fab5\U0001fa9a b",
    )
    tokens = tokenizer.encode(text)
    request = Request([0], params, 0, 99, (), Transcript(tokenizer, params, [0]))
    seen = [request.add(token) or request.text() for token in tokens]
    assert len(tokens) >= 8 and seen[-1] == text
    assert all(text.startswith(part) for part in seen)


def losses_of(model, ids):
    rows = zip(model(ids).cpu(), ids, strict=True)
    return torch.stack([torch.nn.functional.cross_entropy(y[:-1], x[1:]) for y, x in rows])


@pytest.mark.parametrize(("scheme", "rows"), [(None, 1), ("fp8", 16), ("int8_weight_only", 1)])
def test_perplexity_through_the_engine_is_the_models(scheme, rows):
    """In FP8, a change in float32's last bit changes codes, and so a token's loss by about 0.18.

    It takes 4,096 tokens for that noise to be well under 1% of the perplexity.
    """
    ids = llm_of(SMOLLM2).tokenizer.encode(checking_text().content[:24000])
    ids = torch.tensor(ids[: rows * 256]).view(rows, 256)
    model = glulam.load_model(SMOLLM2, "float32").requires_grad_(False)
    model = glulam.quantize_model(model, scheme, [ids[:1]]) if scheme else model
    engine = glulam.build(model, 100, "torch", max_batch_size=1, max_seq_len=256)
    losses = [  # the model widens its weights at each call, so it takes several rows at once
        torch.cat([losses_of(f, x) for x in ids.split(batch)]).mean()
        for f, batch in ((model, 4), (engine, 1))
    ]
    assert losses[0].exp() < 40
    assert abs((losses[1] - losses[0]).exp() - 1) < 0.01
