"""A published mixture of experts. It is 2.7 GB to fetch, and twice that in float32."""

import gc

import pytest
import torch
from support.decoders import tokens_of
from support.models import from_hub

import glulam
from glulam.hf.pretrained import Pretrained
from glulam.testing import run_on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.hub, pytest.mark.timeout(1200)]

NAME, NEW_TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 24
PROMPTS = ["The capital of France is", "Glued laminated timber is stronger than a plank because"]


@pytest.fixture(scope="module")
def expected():
    source = from_hub(Pretrained, NAME)
    prompts = [source.tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    return [source.model.generate(ids, **options)[0, ids.shape[1] :].tolist() for ids in prompts]


@pytest.fixture(autouse=True)
def freed(expected):
    gc.collect()  # the last model, which would otherwise stay in memory beside the next


def generate(ranks=1, moe_ep_size=1):
    mapping = glulam.Mapping(ranks, glulam.mpi_rank(), tp_size=ranks, moe_ep_size=moe_ep_size)
    model = glulam.load_model(NAME, torch.float32, mapping)
    assert model.transformer.layers[0].mlp.fc.weight.shape[0] == 32 // moe_ep_size
    llm = glulam.LLM(model, tensor_parallel_size=ranks, backend="torch", max_seq_len=64)
    return tokens_of(llm.generate(PROMPTS, glulam.SamplingParams(max_tokens=NEW_TOKENS)))


def test_alone_it_gives_transformers_tokens(expected):
    assert generate() == expected


@pytest.mark.mpi
@pytest.mark.parametrize("moe_ep_size", [1, 2])
def test_on_two_ranks_it_gives_transformers_tokens(moe_ep_size, expected):
    assert run_on_ranks(generate, 2, 2, moe_ep_size) == [expected] * 2
