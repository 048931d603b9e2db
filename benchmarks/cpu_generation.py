"""Milliseconds a token on a CPU, in float32 and in each scheme, against transformers in float32.

python benchmarks/cpu_generation.py [MODEL]
"""

import statistics
import sys
import time

import torch
import transformers

import glulam
from glulam.quantization import SCHEMES

TOKENS, ROUNDS = 32, 5


def milliseconds(generate):
    start = time.perf_counter()
    generate()
    return (time.perf_counter() - start) * 1000 / TOKENS


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)("Once upon a time")["input_ids"]
    params = glulam.SamplingParams(max_tokens=TOKENS, ignore_eos=True)
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}
    print(f"{name}, {torch.get_num_threads()} threads")
    for scheme in (None, *SCHEMES):
        limits = {"max_batch_size": 1, "max_seq_len": 128}
        llm = glulam.LLM(name, dtype="float32", quantization=scheme, backend="torch", **limits)
        contenders = (
            lambda llm=llm: llm.generate(ids, params),
            lambda: theirs.generate(torch.tensor([ids]), do_sample=False, **options),
        )
        rounds = [list(map(milliseconds, contenders)) for _ in range(1 + ROUNDS)][1:]
        ours, peer = map(statistics.median, zip(*rounds, strict=True))
        print(f"{scheme or 'float32':17} {ours:5.1f} / {peer:5.1f} = {ours / peer:.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
