"""How many kernels the Triton backend takes, and that fusing changes no result."""

from functools import partial

import pytest
import torch
from support.backends import EIGHT_BIT, GPU, HERE, quantized, runs
from support.cases import assert_same
from support.launches import Function, kernels_of
from support.oracle import relative_error

import glulam
from glulam import functional as fn
from glulam.layers import MLP, ColumnLinear, GatedMLP
from glulam.testing import assert_close

ROW = torch.linspace(-1, 2, 48).half()


def on_triton(*rows):
    return [p for p in runs(*rows) if p.values[0] == "triton"]


def built(function, x, *layers):
    return glulam.build(Function(function, *layers), backend="triton", example=x)


@pytest.mark.parametrize(
    ("backend", "dtype", "scheme"),
    on_triton(("float32", None), ("bfloat16", None), *(("float16", s) for s in (None, *EIGHT_BIT))),
)
def test_a_residual_costs_no_kernel(backend, dtype, scheme, bias=True):
    hidden, ffn, counts = (1024, 2048, (1, 24, 100, 333, 2000)) if GPU else (32, 128, (1, 70))
    x = torch.randn(max(counts), hidden).to(getattr(torch, dtype))
    mlp = quantized(GatedMLP(hidden, ffn, "silu", bias, dtype), scheme, x)
    plain, residual = built(lambda x, f: f(x), x, mlp), built(lambda x, f: x + f(x), x, mlp)
    assert residual.explain().count("\n") == plain.explain().count("\n")
    for part in (x[:count].to(plain.device) for count in counts):
        assert 2 <= len(kernels_of(residual, part)) <= len(kernels_of(plain, part))
        assert_close(residual(part), part + plain(part), dtype=dtype)


@HERE
def test_cublas_adds_a_residual_itself_where_there_is_no_bias():
    test_a_residual_costs_no_kernel("triton", "float32", None, bias=False)
    x, mlp = torch.randn(2, 100, 32), MLP(32, 64, "relu", bias=False)
    assert "matmul" not in str(kernels_of(built(lambda x, f: f(x) + x, x, mlp), x))


@HERE
def test_a_mask_that_is_an_input_joins_each_kind_of_kernel():
    def function(x, mask, f):
        y = fn.where(mask, f(x), 0.0)
        return y, fn.layer_norm(fn.where(mask, y, x), 64), fn.where(mask, x, -torch.inf)

    x = torch.randn(2, 40, 64).half()
    module, mask = Function(function, ColumnLinear(64, 64, dtype="float16")), x[:, :, :1] > 0
    engine = glulam.build(module, backend="triton", example=(x, mask))
    assert len(kernels_of(engine, x, mask)) == 3
    assert_same(engine(x.to(engine.device), mask.to(engine.device)), module(x, mask))


FORMULAS = {
    "a chain": lambda x: fn.tanh(2 * x + 1) * 3 - 0.5,
    "a diamond": lambda x: (lambda h: h * fn.sigmoid(h) + x)(x * x - 1),
    "weights": lambda x: (x * ROW + ROW) / (ROW * ROW + 1),
    "casts": lambda x: fn.cast(fn.gelu(fn.cast(x, "float32")) * 1e6, "float16"),
    "masks": lambda x: fn.where((x > 0) & ~(x == 1) | (x < -1) ^ (ROW > 0), x * 2, -x) * (x != 0),
    "waves": lambda x: fn.maximum(fn.sin(x) * fn.cos(x), fn.minimum(x, ROW)) + x.floor() * x.ceil(),
    "a gate": lambda x: fn.swiglu(x) * ROW[:24] + 1,
}


@HERE
@pytest.mark.parametrize("name", FORMULAS)
def test_neighbouring_pointwise_ops_are_one_kernel(name):
    x = torch.randn(2, 5, 48).half()
    module = Function(FORMULAS[name])
    engine = glulam.build(module, backend="triton", example=x)
    assert len(kernels_of(engine, x)) == 1
    assert_close(engine(x.to(engine.device)), glulam.build(module, 16, "torch", example=x)(x))


@HERE
def test_a_composed_formula_rounds_where_its_parts_did():
    x = torch.tensor([[0.3, 0.7, 65000.0]]).half()
    engine = built(lambda x: (x + 1024) - 1024, x)
    assert engine(x.to(engine.device)).tolist() == [[0.0, 1.0, torch.inf]]


@HERE
def test_a_value_that_is_read_twice_is_stored_once():
    def function(x, linear):
        h = fn.relu(x) + 1
        return linear(h) * h + x

    x, linear = torch.randn(9, 48).half(), ColumnLinear(48, 48, dtype="float16")
    engine = built(function, x, linear)
    assert [step.operation for step in engine._program.description.steps] == [
        "elementwise",
        "linear + elementwise",
    ]
    assert_close(engine(x.to(engine.device)), function(x, linear))


@pytest.mark.parametrize(
    ("backend", "dtype", "scheme"),
    on_triton(*(("float16", s) for s in (None, "fp8", "fp8_block", "int8"))),
)
def test_a_gate_written_by_hand_is_merged_with_all_that_follows(backend, dtype, scheme):
    def function(x, mlp):
        return mlp.proj(gains * fn.silu(mlp.fc(x)) * mlp.gate(x)) * ROW + x

    x, gains = torch.randn(3, 70, 48).half(), torch.rand(256).half()
    module = quantized(Function(function, GatedMLP(48, 256, "silu", dtype=dtype)), scheme, x)
    engine = glulam.build(module, backend=backend, example=x)
    plain = glulam.build(module.layers[0], backend=backend)
    assert engine.explain().count("\n") == plain.explain().count("\n")
    for part in (x[0, :2], x):
        error = relative_error(engine(part.to(engine.device)), module(part))
        assert error < (0.02 if scheme else 1.5e-3)


@HERE
def test_a_position_is_not_taken_for_a_constant():
    """The steps of these two differ only in `1` against `1.0`."""
    x = torch.randn(4, 8)
    for function in (lambda v: v.tanh() + v.tanh(), lambda v: v.tanh() + 1.0):
        engine = built(lambda x, f=function: fn.elementwise.pointwise(f, x), x)
        assert_close(engine(x.to(engine.device)), function(x))


def test_an_activation_before_a_residual_keeps_its_own_kernel():
    x, mlp = torch.randn(4, 48), MLP(48, 64, "gelu")
    steps = built(lambda x, f: x + f(x), x, mlp)._program.description.steps
    assert [step.operation for step in steps] == ["linear + elementwise"] * 2


def block(x, update, linear, norm_first):
    """The norm's input goes on as the residual if the norm comes first, and its result if not."""
    weight = torch.linspace(0.5, 2, x.shape[-1]).to(x.dtype)
    h = x + update
    if norm_first:
        return h, linear(fn.rms_norm(h, h.shape[-1], weight=weight))
    y = fn.layer_norm(h, h.shape[-1], weight, weight - 0.25)
    return y, linear(y)


@pytest.mark.parametrize("norm_first", [False, True], ids=["layer", "rms"])
@pytest.mark.parametrize(
    ("backend", "dtype", "scheme"),
    on_triton(
        ("float32", None), ("bfloat16", "int8"), *(("float16", s) for s in (None, *EIGHT_BIT))
    ),
)
def test_a_residual_a_norm_and_a_quantization_are_one_kernel(backend, dtype, scheme, norm_first):
    x, update = (torch.randn(3, 5, 200).to(getattr(torch, dtype)) * size for size in (1, 30))
    module = Function(partial(block, norm_first=norm_first), ColumnLinear(200, 16, dtype=dtype))
    module = glulam.quantize_model(module, scheme, [(x, update)]) if scheme else module
    engine = glulam.build(module, backend=backend, example=(x, update))
    kernels = [step.kernel.split(",")[0][:13] for step in engine._program.description.steps]
    assert kernels == ["Triton norm", "Triton matmul"]
    assert kernels_of(engine, x, update).count("_normalize") == 1
    (kept, y), expected = engine(x.to(engine.device), update.to(engine.device)), module(x, update)
    assert_close(kept, expected[0])
    assert relative_error(y, expected[1]) < (0.015 if scheme else 1e-3)


@HERE
def test_a_norm_sees_the_rounded_sum():
    x, update = (
        torch.tensor([[2048.0, 2048, 2048, 2050]]).half(),
        torch.tensor([0.9, 0, -0.4, 0]).half(),
    )
    engine = built(lambda x: fn.layer_norm(x + update, 4), x)
    assert_close(engine(x.to(engine.device)), torch.tensor([[-1, -1, -1, 3]]) / 3**0.5)


@HERE
@pytest.mark.parametrize("width", [1, 768, 16384, 16400])
def test_a_norm_of_any_width_with_weights_that_come_late(width):
    def function(x):
        h = x * x
        early = fn.concat([h, h], -1)
        return early, fn.layer_norm(h, width) * fn.concat(fn.split(early, width, -1)[:1]), h

    x = torch.randn(3, width)
    engine = built(function, x)
    for y, expected in zip(engine(x.to(engine.device)), function(x), strict=True):
        assert_close(y, expected)
