"""The scratch memory of a block of experts, and a step of a model of Qwen3-30B-A3B's shape.

python benchmarks/expert_costs.py [--layers 48]
"""

import argparse
import statistics
import time

import torch

import glulam
from glulam.bench.cases import FLOAT, Case
from glulam.bench.experts import make_experts
from glulam.bench.timing import measure_card
from glulam.layers import MoeConfig
from glulam.models import LLaMAConfig, LLaMAForCausalLM

HIDDEN, FFN, EXPERTS, TOP_K, FEW, MANY = 2048, 768, 128, 8, 4, 128


def scratch(tokens, experts, top_k):
    """The most MiB that a first call holds. Later ones take theirs from a CUDA graph's pool."""
    block = make_experts(Case(FLOAT, FFN, HIDDEN, (tokens,), experts, top_k), torch.device("cuda"))
    call = block.engine()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(block.x, block.routings[0])
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def qwen3(layers, device):
    """The seeded model, and the bytes of it that one token reads."""
    sizes = {"hidden_size": HIDDEN, "intermediate_size": FFN, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_size": 128}
    moe = {"moe": MoeConfig(EXPERTS, top_k=TOP_K), "hidden_act": "swiglu", "qk_layernorm": True}
    with torch.device("meta"):
        model = LLaMAForCausalLM(
            LLaMAConfig(dtype=FLOAT, vocab_size=151936, **sizes, **heads, **moe)
        )
    read = 0
    for name, weight in model.requires_grad_(False).named_parameters():
        mean, deviation = (1, 0.1) if weight.ndim == 1 else (0, weight.shape[-1] ** -0.5)
        if "embedding" in name:  # so that tokens differ in their experts
            deviation = 1
        weight.adopt(torch.empty_like(weight, device=device).normal_(mean, deviation))
        read += weight.nbytes * (TOP_K / EXPERTS if weight.ndim == 3 else "embedding" not in name)
    return model, read


def step_seconds(model):
    llm = glulam.LLM(model, max_batch_size=1, max_seq_len=2 * MANY)

    def seconds(count):
        start = time.perf_counter()
        llm.generate(list(range(MANY)), glulam.SamplingParams(max_tokens=count, ignore_eos=True))
        return time.perf_counter() - start

    rounds = [(seconds(MANY) - seconds(FEW)) / (MANY - FEW) for _ in range(4)]
    return statistics.median(rounds[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="of 48; a build copies the weights")
    options = parser.parse_args()
    torch.manual_seed(0)
    for sizes in ((2048, 16, 4), (2048, 128, 4), (2048, 128, 8), (4096, 128, 8)):
        print(
            "{} tokens, {} experts, top {}: {:.0f} MiB".format(*sizes, scratch(*sizes)), flush=True
        )
    bandwidth, (model, read) = measure_card().bandwidth * 1e6, qwen3(options.layers, "cuda")
    seconds = step_seconds(model)
    print(
        f"{seconds * 1000:.3f} ms a step at batch 1: {read / bandwidth / seconds:.0%} of the floor"
    )
