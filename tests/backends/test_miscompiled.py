"""Networks of which TensorRT-RTX would make a kernel that gives wrong values."""

import math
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
GAINS = torch.linspace(0.5, 1.5, 128)
STATIC = {}
each_shape = pytest.mark.parametrize("shapes", [STATIC, None], ids=["static", "dynamic"])


def scaled_gate(x, a, b):
    return (silu((a(x).float() * GAINS).to(x.dtype)) * (b(x).float() * 1.7).to(x.dtype),)


def two_activations(x, a, b):
    return (silu(a(x)) + gelu(b(x * 2)),)


def widened(x, a, b):
    return (silu(a(x)).float(),)


def widened_midway(x, a, b):
    y = a(x) + x
    return y.float(), y * x


def exact_gelu(x, a, b):
    return (gelu(a(x)) * x,)


def gelu_by_hand(x, a, b):
    y = a(x)
    return (0.5 * y * (1.0 + (math.sqrt(2 / math.pi) * (y + 0.044715 * y**3.0)).tanh()) * x,)


def engine_of(function, dtype, shapes, scheme=None):
    """An engine, with its module and an input."""
    module = Function(function, *(ColumnLinear(128, 128, not scheme, dtype) for _ in range(2)))
    module = glulam.quantize_model(module, scheme) if scheme else module
    x = torch.randn(300, 128).to(dtype)
    return glulam.build(module, 512, "tensorrt", example=x, dynamic_shapes=shapes), module, x


def check(engine, module, x):
    for actual, expected in zip(engine(x.cuda()), module(x), strict=True):
        assert_close(actual, expected, dtype=torch.half if x.dtype == torch.float else x.dtype)


def each_with_two_casts(test):
    networks = [(function, None) for function in (two_activations, widened, widened_midway)]
    networks.append((scaled_gate, "mxfp4_weight_only"))
    test = pytest.mark.parametrize(("function", "scheme"), networks)(each_shape(test))
    return pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])(test)


@each_with_two_casts
def test_no_product_is_fused_with_two_casts(function, scheme, dtype, shapes):
    plan = engine_of(function, dtype, shapes, scheme)[0]._program.plan
    assert b"__myl_" in plan
    assert not re.search(rb"Fc\w*CastCast", plan)


@pytest.mark.gpu
@each_with_two_casts
def test_two_casts_after_a_product_are_right(function, scheme, dtype, shapes):
    check(*engine_of(function, dtype, shapes, scheme))


@pytest.mark.gpu
def test_two_casts_after_a_convolution_are_right():
    def function(x, convolution):
        return (convolution(x).tanh().relu(),)

    module = Function(function, torch.nn.Conv1d(32, 32, 3)).bfloat16()
    x = torch.randn(2, 32, 128).bfloat16()
    check(glulam.build(module, backend="tensorrt", example=x, dynamic_shapes=STATIC), module, x)


def test_a_plan_that_the_guards_do_not_mend_is_refused(monkeypatch):
    monkeypatch.setattr(Layers, "guard_casts", lambda self: None)
    with pytest.raises(EngineError, match="which it gets wrong"):
        engine_of(widened, torch.float16, STATIC)


def test_the_guards_are_not_taken_for_layers_of_the_user():
    module = Function(
        lambda x, a: silu(a(x)).float().abs(), ColumnLinear(128, 128, dtype="float16")
    )
    module.hidden_size, x = 128, torch.randn(4, 128).half()
    builder, network = record(module, x.dtype)
    unguarded = network.trt_network.num_layers
    plan_of(builder, network, "tensorrt")
    assert network.trt_network.num_layers > unguarded
    assert_close(run_plan(plan_of(builder, network, "torch"), "torch", x=x)["y"], module(x).half())


def test_a_shape_that_is_computed_in_floats_gets_no_guard():
    builder = glulam.Builder()
    with glulam.net_guard(network := builder.create_network()):
        x = glulam.Tensor("x", "float16", [-1, 128], {"tokens": [(1, 4, 16)], "hidden": [128]})
        widened(x, ColumnLinear(128, 128, dtype="float16"), None)[0].mark_output("y")
        add = Layers(network.trt_network)
        lengths = add.binary("PROD", add.cast(add.lengths(x.trt_tensor, [0, 1]), torch.float), 2.0)
        resize = add.add("add_resize", x.trt_tensor)
        resize.set_input(1, add.cast(lengths, torch.int64))
        network.trt_network.mark_output(resize.get_output(0))
    assert b"Isna" in plan_of(builder, network, "tensorrt")


@pytest.mark.parametrize(("function", "step"), [(exact_gelu, b"Erf"), (gelu_by_hand, b"Tanh")])
def test_no_gelu_vanishes_into_a_product(function, step):
    assert re.search(rb"__myl_\w*" + step, engine_of(function, torch.float, None)[0]._program.plan)


@pytest.mark.gpu
@each_shape
@pytest.mark.parametrize("function", [exact_gelu, gelu_by_hand])
def test_a_bias_before_a_gelu_is_kept(function, shapes):
    check(*engine_of(function, torch.float, shapes))
