"""What the manual says can be imported, and what importing needs."""

import re
import subprocess
import sys
from pathlib import Path

from glulam import functional, layers

ROOT = Path(__file__).parents[2]


def first_table(heading):
    section = (ROOT / "docs" / "networks.md").read_text().partition(f"\n## {heading}\n")[2]
    return [row.split("|")[1:-1] for row in re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()]


def test_each_function_and_layer_is_exported():
    for module, heading, column in ((functional, "Functions", 1), (layers, "Layers", 0)):
        names = [n for row in first_table(heading) for n in re.findall(r"`(\w+)`", row[column])]
        assert len(names) > 10
        assert not set(names) - set(module.__all__)


def test_torch_and_numpy_are_enough():
    extras = (
        "triton tensorrt tensorrt_rtx mpi4py transformers safetensors huggingface_hub typer rich"
    )
    script = f"""
import sys
sys.modules.update(dict.fromkeys({extras.split()}))
import torch, glulam
from glulam import *
x = torch.ones(1, 3, 8)
assert build(layers.Attention(8, 2), backend="torch", example=(x,))(x).shape == x.shape
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
