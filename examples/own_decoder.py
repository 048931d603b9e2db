"""A decoder of your own, which quantizes, shards, builds and generates with no registration.

    python examples/own_decoder.py
    mpirun -n 2 python examples/own_decoder.py

Its attention and its MLP run side by side, as in GPT-J. The weights are random.
"""

import torch

import glulam
from glulam.layers import MLP, Attention, AttentionMaskType, ColumnLinear, Embedding, LayerNorm
from glulam.models import DecoderLayerList, DecoderModelForCausalLM, PretrainedConfig


class ParallelLayer(glulam.Module):
    def __init__(self, config, layer_idx):
        super().__init__()
        hidden, dtype = config.hidden_size, config.dtype
        self.input_layernorm = LayerNorm(hidden, dtype=dtype)
        self.attention = Attention(
            hidden,
            config.num_attention_heads,
            attention_mask_type=AttentionMaskType.causal,
            position_embedding_type=config.position_embedding_type,
            dtype=dtype,
        )
        self.mlp = MLP(hidden, config.intermediate_size, config.hidden_act, dtype=dtype)

    def forward(self, x, **keywords):
        normed = self.input_layernorm(x)
        return x + self.attention(normed, **keywords) + self.mlp(normed)


class ParallelModel(glulam.Module):
    def __init__(self, config):
        super().__init__()
        self.vocab_embedding = Embedding(config.vocab_size, config.hidden_size, config.dtype)
        self.layers = DecoderLayerList(ParallelLayer, config)
        self.ln_f = LayerNorm(config.hidden_size, dtype=config.dtype)

    def forward(self, input_ids, **keywords):
        return self.ln_f(self.layers(self.vocab_embedding(input_ids), **keywords))


class ParallelForCausalLM(DecoderModelForCausalLM):
    def __init__(self, config):
        lm_head = ColumnLinear(config.hidden_size, config.vocab_size, dtype=config.dtype)
        super().__init__(config, ParallelModel(config), lm_head)


if __name__ == "__main__":
    rank, ranks = glulam.mpi_rank(), glulam.mpi_world_size()
    torch.manual_seed(0)  # so that all ranks start from the same weights
    config = PretrainedConfig(
        architecture="ParallelForCausalLM",
        dtype="float16",
        hidden_size=192,
        num_hidden_layers=2,
        num_attention_heads=3,
        vocab_size=1001,
        position_embedding_type="rope_gptj",
    )
    model = glulam.quantize_model(ParallelForCausalLM(config), "int8")
    model = glulam.shard(model, glulam.Mapping(world_size=ranks, rank=rank, tp_size=ranks))
    engine = glulam.build(model, backend="fastest", max_batch_size=2, max_seq_len=64)

    prompts = [[1, 2, 3], [500], [7] * 20]
    results = glulam.LLM(engine).generate(prompts, glulam.SamplingParams(max_tokens=8))
    if rank == 0:
        print(engine, *(result.outputs[0].token_ids for result in results), sep="\n")
