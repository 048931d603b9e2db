"""Small decoders of our own, and the plainest way to generate with one."""

import torch

from glulam.models import LLaMAConfig, LLaMAForCausalLM

SMALL = {
    "dtype": "float32",
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "vocab_size": 97,
    "max_position_embeddings": 64,
}


def decoder(**options):
    torch.manual_seed(0)
    return LLaMAForCausalLM(LLaMAConfig(**SMALL | options)).requires_grad_(False)


def prompts_of(*lengths, vocabulary=97):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(1, vocabulary, (n,), generator=generator).tolist() for n in lengths]


def greedy(model, prompt, count, adjust=lambda ids, logits: logits):
    """The whole sequence is run again for each token, with no cache."""
    ids = torch.tensor([prompt])
    for _ in range(count):
        ids = torch.cat([ids, adjust(ids, model(ids)[:, -1]).argmax(-1, keepdim=True)], 1)
    return ids[0, len(prompt) :].tolist()


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]
