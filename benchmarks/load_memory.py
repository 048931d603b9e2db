"""How much peak memory one rank of four adds when it loads its part of a 1 GB checkpoint.

    python benchmarks/load_memory.py

Each load runs in a new process. The figure is the growth of its peak resident set (Linux's
VmHWM), which counts the pages of mapped files too. It fails at 1.5 times the rank's share.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import glulam
from glulam.checkpoint import load_mlp, save_checkpoint

RANKS, RANK, LIMIT = 4, 1, 1.5
SHAPES = {"one layer": (1, 8192, 20480), "eight layers": (8, 2560, 8192)}  # layers, H, F


def write_llama(folder, layers, hidden, ffn):
    shapes = {"gate_proj": (ffn, hidden), "up_proj": (ffn, hidden), "down_proj": (hidden, ffn)}
    tensors = {
        f"model.layers.{layer}.mlp.{name}.weight": torch.ones(shape, dtype=torch.bfloat16)
        for layer in range(layers)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def load(folder, layers):
    """Print the bytes that this rank keeps, and the bytes that loading added to its peak."""
    mapping = glulam.Mapping(RANKS, RANK, tp_size=RANKS)
    before = resident("VmRSS")
    mlps = [load_mlp(folder, layer, mapping=mapping) for layer in range(layers)]
    added = resident("VmHWM") - before
    print(sum(p.nbytes for mlp in mlps for p in mlp.parameters()), added)


def measure(name, folder, layers):
    command = [sys.executable, __file__, str(folder), str(layers)]
    share, added = map(int, subprocess.check_output(command).split())
    size = sum(file.stat().st_size for file in folder.iterdir())
    megabytes = " | ".join(f"{n / 1e6:.0f}" for n in (size, share, added))
    print(f"| {name} | {megabytes} | {added / share:.2f} |", flush=True)
    return added / share


def main():
    print("| Checkpoint | Files (MB) | Share (MB) | Added (MB) | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for name, (layers, *sizes) in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            whole, halved = Path(scratch, "whole"), Path(scratch, "halved")
            write_llama(whole, layers, *sizes)
            ratios.append(measure(f"Hugging Face, {name}", whole, layers))
            save_checkpoint(whole, halved, tp_size=2)
            ratios.append(measure(f"TensorRT-LLM saved at TP 2, {name}", halved, layers))
    if max(ratios) >= LIMIT:
        sys.exit(f"a load added {max(ratios):.2f} times its share; the limit is {LIMIT}")


if __name__ == "__main__":
    load(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
