"""A Llama as a user of TensorRT-LLM 0.6 writes it without plugins, against transformers' logits."""

from collections import OrderedDict

import pytest
import torch
import transformers
from support.backends import GPU

import glulam
from glulam._utils import torch_to_numpy, trt_dtype_to_torch
from glulam.functional import gather_last_token_logits
from glulam.layers import (
    Attention,
    AttentionMaskType,
    AttentionParams,
    ColumnLinear,
    Embedding,
    GatedMLP,
    KeyValueCacheParams,
    PositionEmbeddingType,
    RmsNorm,
)
from glulam.module import Module, ModuleList
from glulam.runtime import Session, TensorInfo

LAYERS, HEADS, KV_HEADS, HEAD_SIZE, FFN, VOCABULARY, BASE = 2, 4, 2, 16, 96, 50, 500.0
HIDDEN, DTYPE = HEADS * HEAD_SIZE, "float32"


class DecoderLayer(Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = RmsNorm(HIDDEN, 1e-6, dtype=DTYPE)
        self.attention = Attention(
            HIDDEN,
            HEADS,
            KV_HEADS,
            64,
            dtype=DTYPE,
            attention_mask_type=AttentionMaskType.causal,
            bias=False,
            position_embedding_type=PositionEmbeddingType.rope_gpt_neox,
            rotary_embedding_base=BASE,
        )
        self.post_layernorm = RmsNorm(HIDDEN, 1e-6, dtype=DTYPE)
        self.mlp = GatedMLP(HIDDEN, FFN, "silu", bias=False, dtype=DTYPE)

    def forward(self, x, attention_mask, kv_cache_params, attention_params):
        y, present = self.attention(
            self.input_layernorm(x),
            attention_mask=attention_mask,
            use_cache=True,
            kv_cache_params=kv_cache_params,
            attention_params=attention_params,
        )
        x = x + y
        return x + self.mlp(self.post_layernorm(x)), present


class Llama(Module):
    def __init__(self):
        super().__init__()
        self.vocab_embedding = Embedding(VOCABULARY, HIDDEN, dtype=DTYPE)
        self.layers = ModuleList([DecoderLayer() for _ in range(LAYERS)])
        self.ln_f = RmsNorm(HIDDEN, 1e-6, dtype=DTYPE)
        self.lm_head = ColumnLinear(HIDDEN, VOCABULARY, bias=False, dtype=DTYPE)

    def forward(self, input_ids, position_ids, last_token_ids, attention_mask, kv_cache_params):
        x = self.vocab_embedding(input_ids)
        for i, past in enumerate(kv_cache_params.past_key_value):
            own = KeyValueCacheParams([past], cache_indirection=kv_cache_params.cache_indirection)
            x, present = self.layers[i](x, attention_mask, own, AttentionParams())
            present.mark_output(f"present_key_value_{i}", DTYPE)
        last = gather_last_token_logits(self.ln_f(x), last_token_ids, False)
        self.lm_head(last).mark_output("logits", DTYPE)

    def prepare_inputs(self):
        """The first profile is for a prompt, and the second for a step."""
        batch, length = ("batch_size", [[1, 2, 4]] * 2), ("input_len", [[1, 4, 8], 1])
        past, mask = ("past_key_len", [0, [1, 8, 15]]), ("mask_len", [[1, 4, 8], [2, 9, 16]])
        heads = ("kv", [2, 2]), ("num_heads", [KV_HEADS] * 2)
        beams = ("beam_width", [1, 1]), ("max_seq_len", [[1, 8, 16]] * 2)

        def ids(name, *axes):
            return glulam.Tensor(name, "int32", [-1] * len(axes), OrderedDict(axes))

        shape = [-1, 2, KV_HEADS, -1, HEAD_SIZE]
        ranges = OrderedDict([batch, *heads, past, ("head_size", [HEAD_SIZE] * 2)])
        pasts = [glulam.Tensor(f"past_key_value_{i}", DTYPE, shape, ranges) for i in range(LAYERS)]
        return (
            ids("input_ids", batch, length),
            ids("position_ids", batch, length),
            ids("last_token_ids", batch),
            ids("attention_mask", batch, mask),
            KeyValueCacheParams(pasts, cache_indirection=ids("cache_indirection", batch, *beams)),
        )


def load(ours, theirs):
    def copy(target, *sources):
        target.weight.value = torch_to_numpy(torch.cat([each.weight for each in sources]).detach())

    copy(ours.vocab_embedding, theirs.model.embed_tokens)
    for layer, source in zip(ours.layers, theirs.model.layers, strict=True):
        attention = source.self_attn
        copy(layer.input_layernorm, source.input_layernorm)
        copy(layer.attention.qkv, attention.q_proj, attention.k_proj, attention.v_proj)
        copy(layer.attention.dense, attention.o_proj)
        copy(layer.post_layernorm, source.post_attention_layernorm)
        copy(layer.mlp.fc, source.mlp.gate_proj)
        copy(layer.mlp.gate, source.mlp.up_proj)
        copy(layer.mlp.proj, source.mlp.down_proj)
    copy(ours.ln_f, theirs.model.norm)
    copy(ours.lm_head, theirs.lm_head)


def run(session, inputs, device):
    inputs = {name: x.to(device) for name, x in inputs.items()}
    infos = session.infer_shapes([TensorInfo(name, x.dtype, x.shape) for name, x in inputs.items()])
    outputs = {
        info.name: torch.empty(
            tuple(info.shape), dtype=trt_dtype_to_torch(info.dtype), device=device
        )
        for info in infos
    }
    stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else 0
    assert session.run(inputs, outputs, stream)
    return {name: y.cpu() for name, y in outputs.items()}


@pytest.mark.parametrize(
    "backend",
    ["torch", *(pytest.param(x, marks=[pytest.mark.gpu] * GPU) for x in ("triton", "tensorrt"))],
)
@torch.no_grad()
def test_a_prompt_and_two_steps_give_the_logits_of_transformers(backend):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=FFN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        rope_parameters={"rope_type": "default", "rope_theta": BASE},
        initializer_range=0.15,  # at which a token's position matters
    )
    ours, theirs = Llama(), transformers.LlamaForCausalLM(config).eval()
    load(ours, theirs)
    builder = glulam.Builder()
    network = builder.create_network()
    with glulam.net_guard(network):
        network.set_named_parameters(ours.named_parameters())
        ours(*ours.prepare_inputs())
    plan = builder.build_engine(network, builder.create_builder_config(DTYPE, backend=backend))
    assert plan
    if backend == "tensorrt" and not GPU:
        return
    session = Session.from_serialized_engine(plan)

    ids, lengths = torch.randint(VOCABULARY, (3, 6)).int(), torch.tensor([6, 2, 4]).int()
    mask = (torch.arange(6) < lengths[:, None]).int()
    texts = [row[:length] for row, length in zip(ids, lengths, strict=True)]
    pasts = [torch.empty(3, 2, KV_HEADS, 0, HEAD_SIZE)] * LAYERS
    for _ in range(3):
        inputs = {
            "input_ids": ids,
            "position_ids": (mask.cumsum(1) - 1)[:, -ids.shape[1] :].int(),
            "last_token_ids": lengths,
            "attention_mask": mask,
            "cache_indirection": torch.zeros(3, 1, 16).int(),
            **{f"past_key_value_{i}": past for i, past in enumerate(pasts)},
        }
        outputs = run(session, inputs, "cuda" if GPU and backend != "torch" else "cpu")
        expected = torch.stack([theirs(text[None]).logits[0, -1] for text in texts])
        torch.testing.assert_close(outputs["logits"], expected, rtol=0, atol=1e-4)
        ids, lengths = expected.argmax(1, keepdim=True).int(), torch.ones_like(lengths)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        texts = [torch.cat(pair) for pair in zip(texts, ids, strict=True)]
        pasts = [outputs[f"present_key_value_{i}"] for i in range(LAYERS)]
