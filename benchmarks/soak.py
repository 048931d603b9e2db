"""Calls an engine many times with mixed token counts, and fails if memory grows.

python benchmarks/soak.py [--backend triton tensorrt] [--calls 100000]
"""

import argparse
import itertools
import random
import resource
import sys
import time
from pathlib import Path

import torch

import glulam

HIDDEN, FFN, MAX_TOKENS = 256, 1000, 640
TOKENS = (0, 1, 2, 3, 7, 16, 17, 31, 100, 128, 129, 500) * 6 + (600, 640, 641, 1300)
SLACK = 2 << 20  # one block of torch's allocator, or 21 bytes a call


def memory():
    used = {"host": int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()}
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        used |= {"GPU tensors": torch.cuda.memory_allocated(), "whole GPU": total - free}
    return used


def soak(backend, calls):
    """How much each kind of memory grew, after a warm-up that compiles every kernel."""
    x = torch.randn(max(TOKENS), HIDDEN, dtype=torch.bfloat16)
    mlp = glulam.layers.GatedMLP(HIDDEN, FFN, "silu", dtype=x.dtype)
    engine = glulam.build(glulam.quantize_model(mlp, "fp8", [x]), MAX_TOKENS, backend)
    x = x.to(engine.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    order = itertools.cycle(random.Random(0).choices(TOKENS, k=1009))
    readings = []
    for count in (calls // 10, calls):
        start = time.perf_counter()
        for tokens in itertools.islice(order, count):
            engine(x[:tokens])
        readings.append(memory())
    before, after = readings
    growth = {kind: after[kind] - before[kind] for kind in after}
    changes = ", ".join(f"{kind} {size / 2**20:+.2f} MiB" for kind, size in growth.items())
    print(
        f"{backend}: {calls:,} calls in {time.perf_counter() - start:.1f} s; {changes}", flush=True
    )
    return max(growth.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=["triton", "tensorrt"])
    parser.add_argument("--calls", type=int, default=100_000)
    options = parser.parse_args()
    torch.manual_seed(0)
    worst = max(soak(backend, options.calls) for backend in options.backend)
    sys.exit("memory grew" if worst > SLACK else 0)
