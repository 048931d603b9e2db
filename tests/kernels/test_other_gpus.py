"""The kernels on GPUs that we do not have: compiled for them, and scheduled as they would be."""

import re

import pytest
import torch
import triton
from support.backends import EIGHT_BIT, HERE, engine_for, quantized
from support.oracle import relative_error
from support.sm90 import compile_launches

import glulam
from glulam.kernels import target
from glulam.layers import ColumnLinear, GatedMLP
from glulam.runtime.storage.plan import load_program, serialize


def launch_every_scheme():
    for scheme in (None, *EIGHT_BIT):
        mlp, x = GatedMLP(256, 256, "silu", dtype="bfloat16"), torch.randn(96, 256).bfloat16()
        layer = quantized(mlp, scheme, x)
        glulam.build(layer, backend="triton")(x[:1])
        glulam.build(layer.fc, backend="triton")(x)  # large tiles are slow to compile


@pytest.mark.parametrize("sm", [75, 80, 89, 100, 120])
def test_every_scheme_compiles(sm):
    kernels = compile_launches(launch_every_scheme, sm=sm)
    assert kernels
    for kernel in kernels:
        assert f".target sm_{sm}" in kernel["ptx"]
        assert kernel["shared"] <= (64 if sm == 75 else 99) * 1024
        assert ("griddepcontrol" in kernel["ptx"]) == (sm >= 90)
    products = [kernel["ptx"] for kernel in kernels if "matmul" in kernel["name"]]
    assert len(products) == {75: 0, 80: 8}.get(sm, 20)  # cuBLAS takes many tokens in floats
    assert all(re.search(r"mma\.sync|tcgen05\.mma", ptx) for ptx in products)


def launch_int8_weights_on_float32():
    engine = glulam.build(
        glulam.quantize_model(ColumnLinear(256, 256), "int8_weight_only"), 96, "triton"
    )
    for tokens in (32, 64, 96):
        engine(torch.zeros(tokens, 256))


def test_blackwell_does_not_round_float32_to_tf32():
    kernels = compile_launches(launch_int8_weights_on_float32, sm=100)
    assert len(kernels) == 3 and not any("tf32" in kernel["ptx"] for kernel in kernels)


def pretend(capability, monkeypatch):
    monkeypatch.setattr(target, "target_of", lambda device: target.Target(capability, 40))


@HERE
@pytest.mark.parametrize(
    ("capability", "scheme"),
    [((7, 5), "int8"), *(((8, 0), name) for name in EIGHT_BIT if "fp8" in name)],
    ids=str,
)
def test_torch_runs_what_a_gpu_lacks(capability, scheme, monkeypatch):
    pretend(capability, monkeypatch)
    x = torch.randn(5, 128)
    layer = quantized(GatedMLP(128, 128, "silu"), scheme, x)
    steps = glulam.build(layer, backend="triton")._program.description.steps
    assert {step.kernel for step in steps if "linear" in step.operation} == {"torch"}
    assert relative_error(engine_for(layer, "triton")(x), layer(x)) < 0.01


def test_the_gpu_that_loads_an_engine_decides_its_kernels(monkeypatch):
    layer = glulam.quantize_model(GatedMLP(128, 128, "silu"), "fp8_rowwise")
    plan = serialize(glulam.build(layer, backend="triton")._program)
    for capability, kernel in (((8, 6), "torch"), ((8, 9), "Triton matmul")):
        pretend(capability, monkeypatch)
        assert load_program(plan).description.steps[-1].kernel == kernel


def test_an_unknown_triton_drops_the_hopper_kernel_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(triton, "__version__", "3.100.0")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    assert not target.Target((8, 0), 108).gluon and not caplog.messages
    assert not any(target.Target(target.HOPPER, count).gluon for count in (114, 132))
    (message,) = caplog.messages
    assert "3.6.x to 3.9.x" in message and "Triton 3.100.0" in message
