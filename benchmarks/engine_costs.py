"""What a Triton engine costs besides its kernels: first call, Python's share, and memory.

python benchmarks/engine_costs.py
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import triton

import glulam
from glulam.bench.cases import Case, make_block

CASES = [Case("bfloat16"), Case("fp8"), Case("fp8_block"), Case("fp8", 1792)]


def seconds(function, repeats=1):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def first_calls(case):
    """Seconds of the first call at 1 and then 1024 tokens, and later compilations in between."""
    block = make_block(case, torch.device("cuda"))
    engine = glulam.build(block.layer, backend="triton")
    times = [seconds(lambda n=n: engine(block.x[:n])) for n in (1, 1024)]
    compiled = []
    triton.knobs.compilation.listener = lambda **call: compiled.append(call["src"])
    for tokens in (2, 3, 4, 897, 1000, 1001):
        engine(block.x[:tokens])
    return [*times, len(compiled)]


def cold_and_warm(index):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--first-calls", str(index)]
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        return [json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)]


def python_overhead(engine, x):
    """Microseconds of `engine(x)` in a loop, and of replaying its kernels with no copies."""
    engine(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        engine(x)
    calls = (lambda: engine(x), graph.replay)
    return [1e6 * statistics.median(seconds(call, 1000) for _ in range(9)) for call in calls]


def held():
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def main():
    with ThreadPoolExecutor() as pool:
        starts = list(pool.map(cold_and_warm, range(len(CASES))))
    for case, (cold, warm) in zip(CASES, starts, strict=True):
        block = make_block(case, torch.device("cuda"))
        before = held()
        engine = glulam.build(block.layer, backend="triton")
        looped, replayed = python_overhead(engine, block.x[:1])
        for tokens in (16, 128, 8192):
            engine(block.x[:tokens])
        share = (held() - before) / case.weight_bytes
        other = glulam.build(block.layer, backend="triton")
        held()
        reserved = torch.cuda.memory_reserved()
        other(block.x[:128])
        held()
        print(
            f"{case}\n"
            f"  first call at 1 and 1024 tokens: {cold[0]:.1f} and {cold[1]:.1f} s cold, "
            f"{warm[0]:.2f} and {warm[1]:.2f} s warm; {cold[2]} compilations for other counts\n"
            f"  engine(x) {looped:.1f} us, its kernels alone {replayed:.1f} us\n"
            f"  holds {share:.3f} times its weights; a second engine's graph reserves "
            f"{(torch.cuda.memory_reserved() - reserved) / 2**20:.0f} MiB more",
            flush=True,
        )
        del engine, other


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-calls", type=int, help=argparse.SUPPRESS)
    index = parser.parse_args().first_calls
    main() if index is None else print(json.dumps(first_calls(CASES[index])))
