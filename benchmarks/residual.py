"""What `x + mlp(x)` costs as one Triton engine, beside `mlp(x)` alone and with torch's add.

python benchmarks/residual.py
"""

import torch

import glulam
from glulam.bench.timing import Replay, time_in_turns
from glulam.layers import GatedMLP

CASES = [
    ("bfloat16", 4096, 14336, False),
    ("float32", 2048, 5632, False),
    ("float32", 2048, 5632, True),
]


class Residual(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return x + self.mlp(x)


def microseconds(plain, fused, x):
    calls = {"mlp": lambda: plain(x), "apart": lambda: x + plain(x), "fused": lambda: fused(x)}
    times = time_in_turns({name: Replay([call]) for name, call in calls.items()}, rounds=5)
    return ", ".join(f"{name} {time:.0f}" for name, time in times.items())


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for dtype, hidden, ffn, bias in CASES:
        with torch.device("cuda"):
            mlp = GatedMLP(hidden, ffn, "silu", bias, dtype)
        example = torch.empty(1, hidden, dtype=mlp.dtype, device="meta")
        engines = [glulam.build(m, backend="triton", example=example) for m in (mlp, Residual(mlp))]
        for tokens in (1, 128, 2048):
            x = torch.randn(tokens, hidden, dtype=mlp.dtype, device="cuda")
            print(f"{dtype}, {bias=}, {tokens} tokens: {microseconds(*engines, x)}", flush=True)
