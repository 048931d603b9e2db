"""The models whose engines, plans and checkpoints are kept in tests/fixtures/8d316cb.

Running this file with that commit wrote them. They are never made again.
"""

import lzma
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import glulam
from glulam import functional as fn
from glulam.layers import MLP, ColumnLinear, GatedMLP
from glulam.quantization.functional import dequantize, quantize
from glulam.testing import run_on_ranks

SCHEMES = (None, "fp8", "fp8_rowwise", "fp8_block", "mxfp8", "int8", "int8_weight_only")


def wave(step, *shape):
    """Values that depend on no random generator."""
    angles = torch.arange(torch.Size(shape).numel(), dtype=torch.float64).square() * step
    return angles.sin().view(shape).half()


def filled(module, step=0.2):
    for index, parameter in enumerate(module.parameters()):
        parameter.value = wave(step + index / 10, *parameter.shape) / parameter.shape[-1] ** 0.5
    return module.requires_grad_(False)


X = wave(0.1, 12, 16)


def gated(scheme=None, step=0.2):
    mlp = filled(GatedMLP(16, 128, "silu", dtype="float16"), step)
    return glulam.quantize_model(mlp, scheme, [X]) if scheme else mlp


def packed(scheme=None):
    options = {"act_params": {"limit": 0.5}, "layout": "gate_second", "glu_interleave_size": 4}
    mlp = filled(MLP(16, 20, "clamped_swiglu", dtype="float16", **options))
    return glulam.quantize_model(mlp, scheme, [X]) if scheme else mlp


def users_activation():
    @glulam.register_activation("frozen_leaky")
    def leaky(x, slope=0.25):
        return torch.where(x > 0, x, slope * x) / (1 + x.abs())

    return filled(MLP(16, 24, "frozen_leaky", dtype="float16"))


class Mixer(glulam.Module):
    """Takes [batch, 4, 16] and mixes its tokens, with every op that an MLP does not have."""

    def __init__(self):
        super().__init__()
        self.mlp = packed()

    def forward(self, x):
        scores = fn.sigmoid(fn.matmul(x, x, transb=True) / 4)
        left, right = fn.matmul(scores, x).split([6, 10], -1)
        codes = quantize(fn.concat([right, left], -1), 1 / 32, "int8")
        y = x + self.mlp(dequantize(codes, 1 / 32))
        return fn.cast(y.permute([0, 2, 1]).view([0, 2, -1]), "float32")


def gathered():
    return torch.nn.Sequential(gated("int8"), filled(ColumnLinear(16, 9, dtype="float16")))


def half():
    """One rank of two, in float16."""
    return glulam.shard(gathered(), glulam.Mapping(2, 0, tp_size=2))


REFITTABLE = {"fp8": lambda: gated("fp8"), "mixer": Mixer, "half": half}


def network(module, tokens):
    builder = glulam.Builder()
    with glulam.net_guard(builder.create_network()) as net:
        net.set_named_parameters(module.named_parameters())
        inner = [4, 16] if isinstance(module, Mixer) else [16]
        ranges = {"tokens": tokens} | {f"axis{n}": [n] * len(tokens) for n in inner}
        module(glulam.Tensor("x", "float16", [-1, *inner], ranges)).mark_output("y")
    return builder, net


def run_my_rank(folder, x):
    engine = glulam.load_engine(folder)
    return engine(x.to(engine.device or "cpu")).cpu()


def write(root):
    data = {}
    engines = {scheme or "float": (gated(scheme), X, 1) for scheme in SCHEMES}
    engines["packed"] = packed("int8"), X, 1
    engines["activation"] = users_activation(), X, 1
    engines["mixer"] = Mixer(), X.view(3, 4, 16), 1
    engines["two-ranks"] = gathered(), X, 2
    for backend in ("torch", "triton"):
        for name, (module, x, ranks) in engines.items():
            folder = root / "engines" / f"{backend}-{name}"
            for rank in range(ranks):
                part = glulam.shard(module, glulam.Mapping(ranks, rank, tp_size=ranks))
                glulam.build(part, 16, backend, example=x).save(folder)
            if backend == "torch":
                ys = run_on_ranks(run_my_rank, 2, folder, x) if ranks > 1 else None
                data |= {f"{name}.x": x, f"{name}.y": ys[0] if ys else run_my_rank(folder, x)}
        builder, net = network(gated(), [(1, 2, 8), (9, 12, 16)])
        config = builder.create_builder_config(backend=backend)
        (root / f"{backend}-two-profiles.plan").write_bytes(builder.build_engine(net, config))
        engine = glulam.Engine(builder._program(net, config), glulam.Mapping())
        engine.save(root / "engines" / f"{backend}-two-profiles")
    data |= {"two-profiles.x": X, "two-profiles.y": data["float.y"]}
    for name, make in REFITTABLE.items():
        builder, net = network(make(), [(1, 3, 16)])
        config = builder.create_builder_config(backend="tensorrt", use_refit=True)
        plan = builder.build_engine(net, config)
        (root / f"tensorrt-{name}-refittable.plan.xz").write_bytes(lzma.compress(plan))
    checkpoints = {scheme or "float": gated(scheme) for scheme in SCHEMES}
    for name, mlp in (checkpoints | {"packed": packed("int8")}).items():
        glulam.save_checkpoint([mlp], root / "checkpoints" / name, tp_size=2)
        assert torch.equal(glulam.load_mlp(root / "checkpoints" / name)(X), data[f"{name}.y"])
    save_file({name: x.clone() for name, x in data.items()}, root / "results.safetensors")


if __name__ == "__main__":
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # as in the tests, since a run must match its build
    write(Path(sys.argv[1]))
