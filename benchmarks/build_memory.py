"""Peak memory and time of building and saving an engine, from one block to ten.

python benchmarks/build_memory.py [--backend torch triton tensorrt] [--scheme fp8_rowwise]

Each build has a process of its own. The peak counts the model itself, and all that is above the
process's size once it has imported everything and built a tiny engine.
"""

import argparse
import ctypes
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import glulam

BLOCKS = (1, 2, 5, 10)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def block(hidden, ffn, scheme):
    mlp = glulam.layers.GatedMLP(hidden, ffn, "silu", bias=False, dtype="bfloat16")
    x = torch.randn(4, hidden, dtype=mlp.dtype)
    return glulam.quantize_model(mlp, scheme, [x]) if scheme else mlp


def measure(backend, scheme, shape, blocks):
    """The weights' bytes, the peak above the imports, and the seconds."""
    glulam.build(block(128, 128, scheme), backend=backend)
    imports = resident("VmRSS")
    model = torch.nn.Sequential(*(block(*shape, scheme) for _ in range(blocks)))
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of making the model
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        glulam.build(model, backend=backend).save(folder)
        seconds = time.process_time() - start
    return sum(p.nbytes for p in model.parameters()), resident("VmHWM") - imports, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=["torch", "triton", "tensorrt"])
    parser.add_argument("--scheme")
    parser.add_argument("--shape", type=int, nargs=2, default=[4096, 14336], metavar=("H", "F"))
    options = parser.parse_args()
    print("backend   blocks  weights MiB  peak MiB  ratio  CPU seconds")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for backend in options.backend:
            for blocks in BLOCKS:
                job = pool.submit(measure, backend, options.scheme, options.shape, blocks)
                weights, peak, seconds = job.result()
                sizes = f"{weights / 2**20:12.0f} {peak / 2**20:9.0f} {peak / weights:6.2f}"
                print(f"{backend:9} {blocks:6} {sizes} {seconds:12.2f}", flush=True)
