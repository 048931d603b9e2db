"""Estimates tensor-parallel times from one GPU: a measured shard plus a modelled all-reduce.

python benchmarks/shard_times.py [--latency 10] [--bandwidth 370]

The all-reduce of n bytes on p ranks is taken as latency + 2 (p - 1) / p x n / bandwidth.
"""

import argparse
from functools import partial

import torch

import glulam
from glulam.bench.timing import Replay, copies_past_l2, time_in_turns

HIDDEN, FFN = 4096, 14336
RANKS, TOKENS = (1, 2, 4, 8), (1, 16, 1024, 8192)


def engines_for(scheme, ranks, x):
    """Enough copies of one rank's share of the work that its weights never stay in L2."""
    with x.device:
        mlp = glulam.layers.GatedMLP(HIDDEN, FFN // ranks, "silu", bias=False, dtype=x.dtype)
    mlp = glulam.quantize_model(mlp, scheme, [x[:256]]) if scheme else mlp
    copies = copies_past_l2(sum(parameter.nbytes for parameter in mlp.parameters()))
    return [glulam.build(mlp, len(x), "triton") for _ in range(copies)]


def main(latency, bandwidth):
    x = torch.randn(max(TOKENS), HIDDEN, dtype=torch.bfloat16, device="cuda")
    print(torch.cuda.get_device_name())
    header = [f"Shard at TP {p}" for p in RANKS] + [f"Speed-up at TP {p}" for p in RANKS[1:]]
    print("| Scheme | Tokens |", " | ".join(header), "|")
    for scheme in (None, "fp8"):
        engines = {ranks: engines_for(scheme, ranks, x) for ranks in RANKS}
        for tokens in TOKENS:
            calls = {p: [partial(e, x[:tokens]) for e in engines[p]] for p in RANKS}
            times = time_in_turns({p: Replay(calls[p]) for p in RANKS})
            cells = [scheme or "bfloat16", tokens, *(f"{times[p]:.0f}" for p in RANKS)]
            for p in RANKS[1:]:
                summing = latency + 2 * (p - 1) / p * x[:tokens].nbytes / (bandwidth * 1e3)
                cells.append(f"{times[1] / (times[p] + summing):.1f}")
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=10, help="microseconds")
    parser.add_argument("--bandwidth", type=float, default=370, help="GB/s, each way")
    torch.manual_seed(0)
    main(**vars(parser.parse_args()))
