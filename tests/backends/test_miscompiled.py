"""Networks of which TensorRT-RTX would make a kernel that gives wrong values."""

import re

import pytest
import torch
from support.launches import Function
from support.networks import needs_tensorrt, plan_of, record, run_plan
from torch.nn.functional import gelu, silu

import glulam
from glulam.backends.tensorrt.layers import Layers
from glulam.errors import EngineError
from glulam.layers import ColumnLinear
from glulam.testing import assert_close

pytestmark = needs_tensorrt
GAINS = torch.linspace(0.5, 1.5, 256)


def scaled_gate(x, a, b):
    return silu((a(x).float() * GAINS).to(x.dtype)) * (b(x).float() * 1.7).to(x.dtype)


def widened(x, a, b):
    return silu(a(x)).float()


def two_activations(x, a, b):
    return silu(a(x)) + gelu(b(x * 2))


def module_of(function, dtype, scheme=None):
    module = Function(function, *(ColumnLinear(256, 256, False, dtype) for _ in range(2)))
    module.hidden_size = 256
    return glulam.quantize_model(module, scheme) if scheme else module


def each_network(test):
    networks = [(scaled_gate, "mxfp4_weight_only"), (widened, None), (two_activations, None)]
    test = pytest.mark.parametrize(("function", "scheme"), networks)(test)
    return pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])(test)


@each_network
@pytest.mark.parametrize("shapes", [{}, None], ids=["static", "dynamic"])
def test_no_product_ends_with_two_casts(function, scheme, dtype, shapes):
    module, x = module_of(function, dtype, scheme), torch.randn(300, 256).to(dtype)
    plan = glulam.build(module, 512, "tensorrt", example=x, dynamic_shapes=shapes)._program.plan
    assert b"__myl_" in plan
    assert not re.search(rb"Fc\w*CastCast\b", plan)


@each_network
def test_a_plan_that_the_guards_do_not_mend_is_refused(function, scheme, dtype, monkeypatch):
    monkeypatch.setattr(Layers, "guard_casts", lambda self: None)
    with pytest.raises(EngineError, match="which it gets wrong"):
        plan_of(*record(module_of(function, dtype, scheme), dtype), "tensorrt")


def test_the_guards_are_not_taken_for_layers_of_the_user():
    module, x = module_of(two_activations, torch.float16), torch.randn(4, 256).half()
    builder, network = record(module, x.dtype)
    unguarded = network.trt_network.num_layers
    plan_of(builder, network, "tensorrt")
    assert network.trt_network.num_layers > unguarded
    assert_close(run_plan(plan_of(builder, network, "torch"), "torch", x=x)["y"], module(x))


@pytest.mark.gpu
@each_network
@pytest.mark.parametrize("shapes", [{}, None], ids=["static", "dynamic"])
def test_the_results_are_right(function, scheme, dtype, shapes):
    module, x = module_of(function, dtype, scheme), torch.randn(300, 256).to(dtype)
    engine = glulam.build(module, 512, "tensorrt", example=x, dynamic_shapes=shapes)
    assert_close(engine(x.cuda()), module(x), dtype=dtype)
