"""Modules whose recorded network could differ from what they compute in eager mode."""

import pytest
import torch
from support.networks import needs_tensorrt

import glulam
from glulam.errors import ArgumentError
from glulam.functional import ACT2FN
from glulam.layers import MLP
from glulam.quantization.layers import FP8Linear
from glulam.testing import check_module


def test_linears_that_share_a_float_weight_keep_their_own_scales():
    first = FP8Linear(8, 8)
    second = FP8Linear(8, 8, share_weight=first.weight)
    for linear, scale in ((first, 0.01), (second, 0.04)):
        linear.weights_scaling_factor.value = scale
        linear.activation_scaling_factor.value = 0.1
    both, x = torch.nn.Sequential(first, second), torch.randn(3, 8)
    assert torch.equal(glulam.build(both, backend="torch")(x), both(x))


def test_an_operand_is_taken_as_it_is_when_it_is_used():
    class Steps(glulam.Module):
        def forward(self, x):
            step = torch.empty(8)
            for size in (1, 2):
                x = x + step.fill_(size)
            return x

    x = torch.zeros(3, 8)
    assert torch.equal(glulam.build(Steps(), backend="torch", example=x)(x), x + 3)


def test_a_constant_that_follows_the_input_shape_is_refused():
    class PerPosition(glulam.Module):
        def forward(self, x):
            return x / torch.tensor([float(x.shape[1])])

    with pytest.raises(ArgumentError, match="another input shape"):
        glulam.build(PerPosition(), backend="torch", example=torch.ones(2, 4, 8))


@needs_tensorrt
def test_a_formula_may_multiply_by_a_comparison(monkeypatch):
    monkeypatch.setitem(ACT2FN, "masked", lambda x: x * (x > 0.25))
    mlp = MLP(16, 16, "masked", bias=False)
    mlp.fc.weight.value = mlp.proj.weight.value = torch.eye(16)
    x = torch.arange(-16.0, 16.0).view(2, 16) / 8
    check_module(mlp, x, torch.threshold(x, 0.25, 0.0), backends=["torch", "tensorrt"])
