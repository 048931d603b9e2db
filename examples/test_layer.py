"""Unit tests for a layer of your own, on every backend that works on this machine.

pytest examples/test_layer.py
"""

import pytest
import torch
import torch.nn.functional as F

import glulam
from glulam.layers import GatedMLP
from glulam.testing import assert_close, check_module, run_on_ranks


class ResidualMLP(glulam.Module):
    """x + mlp(x) / 2"""

    def __init__(self, hidden_size, ffn_hidden_size, dtype):
        super().__init__()
        self.mlp = GatedMLP(hidden_size, ffn_hidden_size, "silu", bias=False, dtype=dtype)

    def forward(self, x):
        return x + 0.5 * self.mlp(x)


def make_case(dtype):
    """A layer, an input, and the result that plain PyTorch gives in float64."""
    torch.manual_seed(0)
    layer, x = ResidualMLP(64, 160, dtype), 3 * torch.randn(2, 16, 64, dtype=dtype)
    fc, gate, proj = (weight.detach().double() for weight in layer.parameters())
    v = x.double()
    return layer, x, v + 0.5 * F.linear(F.silu(F.linear(v, fc)) * F.linear(v, gate), proj)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_float(dtype):
    layer, x, expected = make_case(dtype)
    check_module(layer, x, expected)


def test_fp8():
    layer, x, expected = make_case(torch.bfloat16)
    check_module(glulam.quantize_model(layer, "fp8", calibration=[x]), x, expected)


def run_my_shard(layer, x):
    mapping = glulam.Mapping(world_size=2, rank=glulam.mpi_rank(), tp_size=2)
    engine = glulam.build(glulam.shard(layer, mapping), example=x)
    return engine(x.to(engine.device or x.device)).cpu()


def test_two_ranks():
    layer, x, expected = make_case(torch.bfloat16)
    for y in run_on_ranks(run_my_shard, 2, layer, x):
        assert_close(y, expected)
