"""Attention sinks against gpt-oss's, in an engine's cache, divided among ranks, and saved."""

import pytest
import torch
from support.backends import GPU, HERE
from support.decoders import SMALL, greedy, prompts_of, tokens_of
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssAttention

import glulam
from glulam.layers import Attention, KeyValueCacheParams
from glulam.models import LLaMAConfig, LLaMAForCausalLM
from glulam.testing import assert_close


def sunk(hidden, heads, kv_heads, size, **options):
    options |= {"attention_head_size": size, "attention_mask_type": "causal", "sinks": True}
    layer = Attention(hidden, heads, kv_heads, dense_bias=False, **options).requires_grad_(False)
    layer.sinks.value = torch.linspace(-2, 4, heads)
    return layer


class Sunk(LLaMAForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer, window in zip(self.transformer.layers, (4, None), strict=True):
            options = {"position_embedding_type": "rope_gpt_neox", "sliding_window": window}
            layer.attention = sunk(48, 3, 1, 16, **options)


def test_a_window_with_sinks_is_that_of_gpt_oss():
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    theirs = GptOssAttention(GptOssConfig(**sizes, attn_implementation="eager"), 0).double()
    layer, x = sunk(32, 4, 2, 8, sliding_window=3), torch.randn(2, 7, 32)
    packed, state = (theirs.q_proj, theirs.k_proj, theirs.v_proj), {"sinks": layer.sinks}
    for name in ("weight", "bias"):
        state[f"qkv.{name}"] = torch.cat([getattr(linear, name) for linear in packed])
    layer.load_state_dict(state | {"dense.weight": theirs.o_proj.weight})
    theirs.sinks.data.copy_(layer.sinks)
    theirs.o_proj.bias = None
    mask, still = torch.ones(7, 7).tril().triu(-2).log(), torch.ones(2, 7, 4)
    expected = theirs(x.double(), (still, 0 * still), mask)[0]
    assert_close(layer(x), expected)
    cache = KeyValueCacheParams([layer(x[:, :6], use_cache=True)[1]])
    assert_close(layer(x[:, 6:], kv_cache_params=cache), expected[:, 6:])


@pytest.mark.parametrize(("heads", "kv_heads", "ranks"), [(8, 4, 2), (9, 3, 2), (2, 2, 4)])
@pytest.mark.parametrize("scheme", [None, "fp8_block"])
def test_each_rank_takes_the_sinks_of_its_heads(heads, kv_heads, ranks, scheme):
    layer, x = sunk(48, heads, kv_heads, 32), torch.randn(2, 5, 48)
    layer = glulam.quantize_model(layer, scheme) if scheme else layer
    parts = [glulam.shard(layer, glulam.Mapping(ranks, r, tp_size=ranks)) for r in range(ranks)]
    total = 0
    for part in parts:
        part.dense.tp_group = None  # so that it gives its own share of the sum
        total += glulam.build(part, backend="torch", example=x)(x)
    assert_close(total, layer(x))


@HERE
@pytest.mark.parametrize("backend", ["torch", "triton", "tensorrt"])
def test_an_engines_cache_gives_the_eager_result(backend, tmp_path):
    model, prompts = Sunk(LLaMAConfig(**SMALL)).requires_grad_(False), prompts_of(9, 2)
    glulam.build(model, 8, backend, max_batch_size=2, max_seq_len=16).save(tmp_path)
    engine, ids = glulam.load_engine(tmp_path), torch.tensor(prompts[:1])
    assert engine.backend == backend
    if backend != "tensorrt" or GPU:
        torch.testing.assert_close(engine(ids).cpu(), model(ids), atol=1e-4, rtol=0)
        results = glulam.LLM(engine).generate(prompts, glulam.SamplingParams(max_tokens=3))
        assert tokens_of(results) == [greedy(model, prompt, 3) for prompt in prompts]


def test_sinks_are_saved_and_load_at_another_number_of_ranks(tmp_path):
    model, ids = Sunk(LLaMAConfig(**SMALL)), torch.tensor(prompts_of(6))
    model.transformer.layers[1].attention.sinks.value = torch.randn(3)
    glulam.save_checkpoint(model, tmp_path, tp_size=2)
    assert torch.equal(Sunk.from_checkpoint(tmp_path, config=model.config)(ids), model(ids))
