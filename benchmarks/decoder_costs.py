"""What a decoder's engine costs besides its steps: the wait for its first token, and memory.

python benchmarks/decoder_costs.py [--model 1b] [--prompts 10000]
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time

import torch
from soak import memory

import glulam
from glulam.bench.decode.cases import MODELS
from glulam.bench.decode.contenders import our_model
from glulam.generation.sources import usual_device

SLOTS, POSITIONS, LONGEST_PROMPT = 16, 4096, 200
FIRST_TOKEN = """
import sys, time, glulam
glulam.LLM(sys.argv[1]).generate(list(range(128)), glulam.SamplingParams(max_tokens=1))
print(time.time())
"""


def first_tokens(folder):
    """Seconds from a process's start to its first token, with empty caches and warm ones."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache, "CUDA_CACHE_PATH": cache}
        for _ in range(2):
            start, command = time.time(), [sys.executable, "-c", FIRST_TOKEN, folder]
            yield float(subprocess.check_output(command, env=environment)) - start


def generate(llm, lengths):
    prompts = [[1] * length for length in lengths]
    llm.generate(prompts, glulam.SamplingParams(max_tokens=3, ignore_eos=True))


def report_memory(folder, shape, prompts):
    llm, lengths = glulam.LLM(folder), range(1, LONGEST_PROMPT)
    generate(llm, [POSITIONS - 3, *lengths])
    for batch in range(1, SLOTS + 1):  # so that every CUDA graph exists
        generate(llm, [1] * batch)
    if torch.cuda.is_available():
        piece = 2 * 2048 * (2 * shape.ffn + 4 * shape.hidden)  # what one layer holds in its MLP
        needed = shape.weight_bytes + SLOTS * POSITIONS * shape.cache_bytes_a_token + piece
        share = torch.cuda.max_memory_reserved() / needed
        print(f"torch reserves {share:.3f} times the weights, the cache and a piece's activations")
    before = memory()
    generate(llm, random.Random(0).choices(lengths, k=prompts))
    for kind, size in memory().items():
        print(f"after {prompts:,} prompts, {kind}: {(size - before[kind]) / 2**20:+.2f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="1b")
    parser.add_argument("--prompts", type=int, default=10_000)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    shape = MODELS[options.model]
    if options.folder:  # in a process of its own, which never held the model
        report_memory(options.folder, shape, options.prompts)
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        limits = {"max_batch_size": SLOTS, "max_seq_len": POSITIONS}
        glulam.build(our_model(shape, usual_device()), backend="fastest", **limits).save(folder)
        print("first token: {:.1f} s cold, {:.1f} s warm".format(*first_tokens(folder)), flush=True)
        subprocess.run([sys.executable, *sys.argv, "--folder", folder], check=True)
