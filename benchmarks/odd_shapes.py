"""Runs engines on shapes that fit no tile, for compute-sanitizer to watch.

compute-sanitizer --tool memcheck --error-exitcode 1 python benchmarks/odd_shapes.py triton fp8
"""

import argparse
import os

# Inside a block of torch's allocator the tool would see no overrun. CUDA graphs need that
# allocator, so the engines run through Session, which launches the same kernels without one.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

import glulam
from glulam.layers import MOE, GatedMLP, MoeConfig
from glulam.runtime import Session
from glulam.testing import assert_close

SIZES = ((8, 20), (200, 331), (256, 384))
TOKENS = (1, 33, 131, 300)


def run(backend, scheme, experts, hidden, ffn):
    x = torch.randn(max(TOKENS), hidden, dtype=torch.bfloat16)
    mlp = GatedMLP(hidden, ffn, "silu", dtype=x.dtype)
    if experts:
        mlp = MOE(MoeConfig(experts, top_k=3), hidden, ffn, "swiglu", dtype=x.dtype)
    mlp = glulam.quantize_model(mlp, scheme, [x]) if scheme else mlp
    builder = glulam.Builder()
    with glulam.net_guard(builder.create_network()) as network:
        ranges = {"tokens": [(1, 16, len(x))], "hidden": [hidden]}
        mlp(glulam.Tensor("x", x.dtype, [-1, hidden], ranges)).mark_output("y")
    plan = builder.build_engine(network, builder.create_builder_config(backend=backend))
    session = Session.from_serialized_engine(plan)
    for tokens in TOKENS:
        y = torch.empty_like(x[:tokens], device="cuda")
        session.run({"x": x[:tokens].cuda()}, {"y": y}, 0)
        assert_close(y, mlp(x[:tokens]), scheme=scheme)
    print(
        f"{backend}, {scheme or 'bfloat16'}, H={hidden}, F={ffn}: ran {TOKENS} tokens", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("scheme", nargs="?")
    parser.add_argument("--experts", type=int, help="run a block of that many in place of an MLP")
    options = parser.parse_args()
    torch.manual_seed(0)
    for sizes in SIZES:
        run(options.backend, options.scheme, options.experts, *sizes)
