"""`LLM.generate` on ids, against running the whole sequence again for each token."""

import threading

import pytest
import torch
import transformers
from support.backends import GPU, HERE
from support.decoders import decoder, greedy, prompts_of, tokens_of
from support.ranks import on_shared_ranks

import glulam
from glulam import LLM, SamplingParams
from glulam.errors import ArgumentError, EngineError, ParallelError
from glulam.generation import batch, slots
from glulam.runtime import ModelRunner, SamplingConfig

pytestmark = [pytest.mark.gpu] * GPU

TEN = SamplingParams(max_tokens=10)


def llm_of(model, count=2, **options):
    return LLM(glulam.build(model, 16, "fastest", max_batch_size=count, **options))


@pytest.fixture(params=[0, 1][GPU:], ids=["in step", "a step ahead"][GPU:])
def ahead(request, monkeypatch):
    """A CPU is also tried with the delay that a GPU has."""
    monkeypatch.setattr(batch, "_STEPS_AHEAD", {"cpu": request.param, "cuda": 1})


@pytest.mark.parametrize("backend", ["torch", "triton", *["tensorrt"] * GPU])
def test_prompts_together_give_what_each_gives_alone(backend):
    model, prompts = decoder(), prompts_of(1, 5, 40)
    llm = LLM(glulam.build(model, 16, backend, max_batch_size=3))
    count = 10 if GPU or backend == "torch" else 3
    results = llm.generate(prompts, SamplingParams(max_tokens=count))
    assert tokens_of(results) == [greedy(model, prompt, count) for prompt in prompts]
    assert [x.prompt_token_ids for x in results] == prompts
    assert {(x.outputs[0].text, x.outputs[0].finish_reason) for x in results} == {("", "length")}


def test_a_free_slot_goes_to_the_next_prompt_at_once(ahead, monkeypatch):
    model, prompts, counts = decoder(), prompts_of(40, 3, 9, 1, 2), [12, 2, 1, 5, 3]
    llm, steps, step = llm_of(model), [], slots.Slots.step
    monkeypatch.setattr(slots.Slots, "step", lambda self: steps.append(1) or step(self))
    results = llm.generate(prompts, [SamplingParams(max_tokens=n) for n in counts])
    assert tokens_of(results) == [
        greedy(model, *pair) for pair in zip(prompts, counts, strict=True)
    ]
    assert len(steps) == 11


def test_any_end_token_stops_a_text(ahead):
    prompts = prompts_of(4, 7, 2)
    texts = [greedy(decoder(), prompt, 10) for prompt in prompts]
    ends = [texts[0][3], texts[1][0]]
    llm = llm_of(decoder(eos_token_id=ends))
    for text, result in zip(texts, llm.generate(prompts, TEN), strict=True):
        length = next((at + 1 for at, token in enumerate(text) if token in ends), None)
        assert result.outputs[0].token_ids == text[:length]
        assert result.outputs[0].finish_reason == ("stop" if length else "length")
    assert tokens_of(llm.generate(prompts, SamplingParams(max_tokens=10, ignore_eos=True))) == texts
    own = SamplingParams(max_tokens=10, ignore_eos=True, stop_token_ids=[texts[2][4]])
    assert llm.generate(prompts[2], own).outputs[0].stop_reason == texts[2][4]


def test_a_text_ends_at_max_seq_len(ahead):
    model, prompts = decoder(), prompts_of(17, 19, 20)
    results = llm_of(model, max_seq_len=20).generate(prompts, TEN)
    assert tokens_of(results) == [greedy(model, prompt, 20 - len(prompt)) for prompt in prompts]
    assert {result.outputs[0].finish_reason for result in results} == {"length"}


def test_a_sequence_that_outgrows_longropes_first_context_is_read_again(ahead):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    scaling = {"type": "longrope", "original_max_position_embeddings": 8, **factors}
    model, prompts = decoder(rotary_scaling=scaling), prompts_of(3, 8, 9, 20)
    for layer in model.transformer.layers:
        layer.attention.qkv.weight.mul_(4)  # so that positions matter
    assert tokens_of(llm_of(model).generate(prompts, TEN)) == [
        greedy(model, x, 10) for x in prompts
    ]


def test_a_slot_forgets_a_prompt_that_gave_nan(caplog):
    model, (long, short) = decoder(), prompts_of(30, 2)
    model.transformer.vocab_embedding.weight[0] = torch.nan
    results = llm_of(model).generate([[*long, 0], long, [0, *long], short], TEN)
    assert tokens_of(results) == [[], greedy(model, long, 10), [], greedy(model, short, 10)]
    assert results[0].outputs[0].finish_reason == "error" and "NaN" in caplog.text


def test_a_seed_fixes_a_text_whatever_runs_beside_it(ahead):
    llm, prompts = llm_of(decoder()), prompts_of(3, 8, 5)
    seeded = SamplingParams(max_tokens=10, top_p=0.9, seed=5)
    alone, wild = llm.generate(prompts[2], seeded), SamplingParams(top_k=9, repetition_penalty=2)
    together = tokens_of(llm.generate(prompts, [wild, TEN, seeded]))
    assert together[1:] == [greedy(decoder(), prompts[1], 10), alone.outputs[0].token_ids]
    many = llm.generate([prompts[0]] * 2, SamplingParams(max_tokens=10, temperature=1, n=2))
    assert len({tuple(output.token_ids) for result in many for output in result.outputs}) == 4


def test_torchs_default_dtype_changes_no_token():
    model, params = decoder(), SamplingParams(max_tokens=10, temperature=1, seed=0)
    expected = tokens_of(llm_of(model).generate([[1]], params))
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert tokens_of(llm_of(model).generate([[1]], params)) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_samples_follow_the_models_probabilities():
    model, (prompt,) = decoder(), prompts_of(4)
    params = SamplingParams(max_tokens=1, temperature=0.5, top_k=4, n=600, seed=0)
    first = [x.token_ids[0] for x in llm_of(model).generate(prompt, params).outputs]
    best = model(torch.tensor([prompt]))[0, -1].topk(4)
    shares = torch.tensor(first).bincount(minlength=97)[best.indices] / 600
    assert set(first) == set(best.indices.tolist())
    assert (shares - (best.values / 0.5).softmax(0)).abs().max() < 0.07


@pytest.mark.parametrize("params", [{"temperature": 0, "top_p": 0.5}, {"top_k": 1}, {"seed": 3}])
def test_these_are_greedy(params):
    assert SamplingParams(**params).is_greedy


def test_penalties(ahead):
    model, prompts = decoder(), prompts_of(30, 6, 6)
    first = greedy(model, prompts[2], 1)[0]

    def counted(ids, logits):
        counts = ids[0, 6:].bincount(minlength=97)
        return logits + 2 * (counts > 0) - 0.7 * counts

    def not_yet(ids, logits):
        return logits.index_fill(1, torch.tensor(first), -torch.inf)

    params = [
        SamplingParams(max_tokens=10, repetition_penalty=1.8),
        SamplingParams(max_tokens=10, presence_penalty=-2, frequency_penalty=0.7),
        SamplingParams(max_tokens=10, end_id=first, min_tokens=10),
    ]
    adjustments = transformers.RepetitionPenaltyLogitsProcessor(1.8), counted, not_yet
    expected = [
        greedy(model, x, 10, adjust) for x, adjust in zip(prompts, adjustments, strict=True)
    ]
    assert tokens_of(llm_of(model).generate(prompts, params)) == expected
    assert all(text != greedy(model, x, 10) for text, x in zip(expected, prompts, strict=True))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ("", "empty"),
        ([1, 97], "id 97 is outside the vocabulary of 97"),
        ([-1], "id -1"),
        ([1.5], "an id must be"),
        ([1] * 65, "65 tokens, and max_seq_len is 64"),
        ("text", "needs a tokenizer"),
        (None, "a prompt is text"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_work(prompt, message):
    llm = llm_of(decoder())
    with pytest.raises(ArgumentError, match=message):
        llm.generate([[1, 2], prompt])
    assert not any(cache.any() for cache in llm.engine._program._state.values())


@pytest.mark.parametrize(
    "params",
    [
        {"max_tokens": 0},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop_token_ids": 5},
        {"use_beam_search": True},
    ],
)
def test_bad_params_are_refused_by_name(params):
    with pytest.raises(ArgumentError, match=next(iter(params))):
        SamplingParams(**params)


def test_a_set_of_stop_strings_has_one_order_on_every_rank():
    assert repr(SamplingParams(stop=set("abcdef"))) == repr(SamplingParams(stop=list("abcdef")))


def test_what_an_llm_cannot_be_is_refused():
    model = decoder()
    with pytest.raises(EngineError, match=r"cache needs 16,384.0 GiB, and \S+ has [\d.,]+ GiB"):
        LLM(model, max_batch_size=4096, max_seq_len=2**24)
    with pytest.raises(EngineError, match="the cache needs"):
        LLM(glulam.build(model, backend="torch", max_batch_size=4096, max_seq_len=2**24))
    with pytest.raises(ParallelError, match="mpirun -n 2 python"):
        LLM(model, tensor_parallel_size=2)
    with pytest.raises(ArgumentError, match="no pipeline stages"):
        LLM(model, pipeline_parallel_size=2)
    with pytest.raises(ArgumentError, match="built already; give max_seq_len"):
        LLM(glulam.build(model, backend="torch"), max_seq_len=32)
    with pytest.raises(ArgumentError, match="no whole decoder"):
        LLM(glulam.build(model.lm_head, backend="torch"))
    with pytest.raises(ArgumentError, match=r"calibrating fp8 .* needs a tokenizer"):
        LLM(model, quantization="fp8")


def test_the_call_after_an_interrupt_is_right(ahead, monkeypatch):
    model, prompts = decoder(), prompts_of(9, 4, 6)
    llm, calls, step = llm_of(model), iter(range(99)), slots.Slots.step

    def interrupted(self):
        tokens = step(self)
        if next(calls) == 3:
            raise KeyboardInterrupt
        return tokens

    monkeypatch.setattr(slots.Slots, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate(prompts, TEN)
    assert tokens_of(llm.generate(prompts[2:], TEN)) == [greedy(model, prompts[2], 10)]


def test_threads_may_share_an_llm():
    model, prompts, results = decoder(), prompts_of(9, 4, 6), {}
    llm = llm_of(model)

    def work(index):
        results[index] = llm.generate(prompts[index], TEN).outputs[0].token_ids

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert results == {index: greedy(model, x, 10) for index, x in enumerate(prompts)}


def generate_on_a_rank():
    llm, prompts = LLM(decoder(), tensor_parallel_size=2, max_batch_size=2), prompts_of(1, 5, 40)
    torch.manual_seed(glulam.mpi_rank())
    sampled = tokens_of(llm.generate(prompts, SamplingParams(max_tokens=10, temperature=1.0)))
    with pytest.raises(ParallelError, match="same prompts"):
        llm.generate([glulam.mpi_rank()])
    return tokens_of(llm.generate(prompts, TEN)), sampled


@pytest.mark.mpi
@HERE
def test_ranks_agree_with_one_rank_and_sample_alike_with_no_seed():
    first, second = on_shared_ranks(generate_on_a_rank, 2)
    assert first == second
    assert (
        first[0] == [greedy(decoder(), prompt, 10) for prompt in prompts_of(1, 5, 40)] != first[1]
    )


def test_model_runner_gives_tensorrt_llms_layout(tmp_path):
    model, prompts = decoder(), prompts_of(2, 5)
    texts = [greedy(model, prompt, 4) for prompt in prompts]
    end = texts[0][1]
    assert end not in (texts[0][0], *texts[1])
    llm_of(model).save(tmp_path)
    runner, given = ModelRunner.from_dir(tmp_path), list(map(torch.tensor, prompts))
    config = SamplingConfig(end_id=end, pad_id=0)
    options = {"max_new_tokens": 4, "return_dict": True, "output_sequence_lengths": True}
    result = runner.generate(given, sampling_config=config, **options)
    rows = [[prompts[0] + texts[0][:1] + [end] * 6], [prompts[1] + texts[1]]]
    assert result["output_ids"].tolist() == rows
    assert result["sequence_lengths"].tolist() == [[3], [9]]
    assert [*runner.generate(given, config, streaming=True, max_new_tokens=4)][-1].tolist() == rows
    with pytest.raises(ArgumentError, match="no beam search"):
        runner.generate(given, config, num_beams=2)
    for wrong in (given[1], [torch.ones(2, 2).int()]):
        with pytest.raises(ArgumentError, match=r"a prompt is text|an id must be"):
            runner.generate(wrong, config)
