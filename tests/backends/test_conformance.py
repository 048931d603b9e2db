"""Every backend, activation, dtype and scheme, against float64 torch."""

import pytest
import torch
from support import oracle
from support.backends import DTYPES, EIGHT_BIT, GPU, engine_for, quantized, runs
from support.oracle import ACTIVATIONS, relative_error

import glulam
from glulam.layers import MLP, ColumnLinear, GatedMLP
from glulam.quantization import SCHEMES
from glulam.runtime.storage.plan import serialize
from glulam.testing import assert_close

ALL_SCHEMES = (None, *SCHEMES)
TOKENS = (1, 40, 300) if GPU else (1, 70)  # each side of the switches between tiles
ODD_SHAPES = [(8, 20), (72, 285), (200, 40), (16, 3420), (300, 16)][: 5 if GPU else 2]


def normal(*shape, dtype):
    return torch.randn(shape).to(getattr(torch, dtype))


def quantization_limit(dtype, scheme):
    """Against fake quantization, from which a rounded inner value may move to the next code."""
    if scheme.endswith("weight_only"):
        return {"float32": 1e-5, "float16": 1.5e-3, "bfloat16": 1e-2}[dtype]
    return 0.015 if scheme == "int8" else 0.03


@pytest.mark.parametrize(
    ("backend", "dtype", "scheme", "name"),
    runs(*((dtype, None, name) for dtype in DTYPES for name in ACTIVATIONS)),
)
def test_each_activation_inside_an_mlp(backend, dtype, scheme, name):
    mlp, x = MLP(32, 48, name, dtype=dtype), 4 * normal(2, 7, 32, dtype=dtype)
    assert_close(engine_for(mlp, backend)(x), oracle.mlp(mlp, x), dtype=dtype)


@pytest.mark.parametrize(
    ("backend", "dtype", "scheme"), runs(*((d, s) for d in DTYPES for s in ALL_SCHEMES))
)
def test_each_scheme_in_a_gated_mlp(backend, dtype, scheme):
    mlp = GatedMLP(256, 128, "silu", bias=dtype != "bfloat16", dtype=dtype)
    mlp.gate.weight.value = 3 * mlp.gate.weight  # one scale for fc and gate would lose precision
    x = normal(max(TOKENS), 256, dtype=dtype)
    layer = quantized(mlp, scheme, x)
    engine, exact, faked = engine_for(layer, backend), oracle.mlp(mlp, x), oracle.mlp(mlp, x, layer)
    results = [engine(x[:tokens]) for tokens in TOKENS]
    y, rows = torch.cat(results), torch.cat([torch.arange(tokens) for tokens in TOKENS])
    assert_close(y, exact[rows], dtype=dtype, scheme=scheme)
    for result in results:
        assert_close(result, exact[: len(result)], dtype=dtype, scheme=scheme)
    if scheme:
        assert relative_error(y, faked[rows]) < quantization_limit(dtype, scheme)


@pytest.mark.parametrize(("backend", "dtype", "scheme"), runs(*(("float16", s) for s in SCHEMES)))
def test_one_linear_takes_the_codes_of_fake_quantization(backend, dtype, scheme):
    """576 columns are 4.5 blocks of 128, and 200 rows end in a partial block."""
    linear = ColumnLinear(576, 200, dtype=dtype)
    linear.weight.value = linear.weight * torch.logspace(-1, 1, 576) * torch.rand(200, 1)
    x = (torch.randn(3, 5, 576) * torch.logspace(1, -1, 576)).half()
    layer = quantized(linear, scheme, x)
    y = engine_for(layer, backend, example=x)(x)
    assert relative_error(y, oracle.linear(linear, x, layer)) < 5e-3


@pytest.mark.parametrize(
    ("backend", "dtype", "scheme", "hidden", "ffn"),
    runs(*(("float16", s, *shape) for s in ALL_SCHEMES for shape in ODD_SHAPES)),
)
def test_sizes_with_no_alignment(backend, dtype, scheme, hidden, ffn):
    mlp, x = GatedMLP(hidden, ffn, "gelu", dtype=dtype), normal(33, hidden, dtype=dtype)
    layer = quantized(mlp, scheme, x)
    engine, expected = engine_for(layer, backend), oracle.mlp(mlp, x, layer)
    y = torch.cat([engine(x[:1]), engine(x[1:])])
    assert relative_error(y, expected) < (quantization_limit(dtype, scheme) if scheme else 1.5e-3)


LAYOUTS = [("gate_first", None), ("gate_second", None), ("gate_second", 4)]


@pytest.mark.parametrize(
    ("backend", "dtype", "scheme", "layout", "interleave"),
    runs(*(("float16", s, *layout) for s in (None, "int8", "fp8_block") for layout in LAYOUTS)),
)
def test_each_layout_of_a_packed_mlp(backend, dtype, scheme, layout, interleave):
    mlp = MLP(128, 256, "swiglu", dtype=dtype, layout=layout, glu_interleave_size=interleave)
    x = 3 * normal(9, 128, dtype=dtype)
    layer = quantized(mlp, scheme, x)
    expected = oracle.mlp(mlp, x, layer, gate_first=layout == "gate_first", interleave=interleave)
    y = engine_for(layer, backend)(x)
    assert relative_error(y, expected) < (quantization_limit(dtype, scheme) if scheme else 1.5e-3)


@pytest.mark.parametrize(
    ("backend", "dtype", "scheme"), runs(*(("float16", s) for s in ALL_SCHEMES))
)
def test_a_bad_token_shows_and_stays_in_its_row(backend, dtype, scheme):
    mlp, x = MLP(128, 128, "relu", bias=False, dtype=dtype), normal(max(TOKENS), 128, dtype=dtype)
    engine = engine_for(quantized(mlp, scheme, x), backend)
    bad = x.clone()
    bad[1, 5], bad[2, 7], bad[3] = torch.nan, torch.inf, 0
    for tokens in (8, len(x)):
        clean, y = engine(x[:tokens]), engine(bad[:tokens])
        assert y[1].isnan().all()
        assert not y[3].any()
        assert torch.equal(y[0], clean[0])
        assert torch.equal(y[4:], clean[4:])


@pytest.mark.parametrize(("backend", "dtype", "scheme"), runs(("float32", None)))
def test_the_clamps_of_swiglu_oai_hold_in_a_fused_layer(backend, dtype, scheme):
    mlp = GatedMLP(1, 1, "clamped_swiglu", bias=False)
    for weight in mlp.parameters():
        weight.value = torch.ones(1, 1)
    assert engine_for(mlp, backend)(torch.tensor([10.0])).item() == pytest.approx(56, abs=1e-3)


@pytest.mark.parametrize(("backend", "dtype", "scheme"), runs(("float32", "fp8")))
def test_fp8_saturates_and_keeps_each_linears_scales(backend, dtype, scheme):
    mlp = GatedMLP(1, 1, "identity", bias=False, quant_mode=scheme)
    scales = {mlp.fc: (1.0, 1.0), mlp.gate: (2.0, 8.0), mlp.proj: (1.0, 2048.0)}
    for linear, (weight_scale, input_scale) in scales.items():
        linear.weight.value = torch.ones(1, 1).to(torch.float8_e4m3fn)
        linear.weights_scaling_factor.value = weight_scale
        linear.activation_scaling_factor.value = input_scale
    assert engine_for(mlp, backend)(torch.tensor([1024.0])).item() == 448 * 2 * 1024


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_tensorrt_builds_each_activation(name, dtype):
    engine = glulam.build(MLP(32, 48, name, dtype=dtype), backend="tensorrt")
    assert len(serialize(engine._program)) > 2 * 32 * 48 * 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", EIGHT_BIT)
def test_a_tensorrt_engine_holds_8_bit_weights(scheme, dtype):
    def size(ffn):
        mlp = quantized(
            GatedMLP(576, ffn, "silu", dtype=dtype), scheme, normal(4, 576, dtype=dtype)
        )
        return len(serialize(glulam.build(mlp, backend="tensorrt")._program))

    assert size(1536) - size(512) < 1.4 * 3 * 576 * 1024


MIXED = [("fp8_block", "fp8"), ("fp8", "fp8_block"), ("int8", None), (None, "int8")]


@pytest.mark.parametrize(
    ("backend", "dtype", "scheme", "first", "second"),
    runs(*(("float16", first or second, first, second) for first, second in MIXED)),
)
def test_proj_in_another_scheme_than_fc(backend, dtype, scheme, first, second):
    mlp, x = GatedMLP(128, 256, "silu", dtype=dtype), normal(70, 128, dtype=dtype)
    layer = glulam.quantize_model(mlp, first, [x], exclude=["proj"]) if first else mlp
    layer = glulam.quantize_model(layer, second, [x], exclude=["fc", "gate"]) if second else layer
    error = relative_error(engine_for(layer, backend)(x), oracle.mlp(mlp, x, layer))
    assert error < quantization_limit(dtype, scheme)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "tensorrt"])
@pytest.mark.parametrize("scheme", ["mxfp8", "fp8_block"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_padding_row_reaches_a_real_one(dtype, scheme, backend):
    """129 tokens are padded to 192, with whatever an earlier call has left in the other rows."""
    mlp, x = GatedMLP(1152, 2176, "silu", dtype=dtype), normal(192, 1152, dtype=dtype)
    layer = glulam.quantize_model(mlp, scheme)
    engine, expected = engine_for(layer, backend, max_tokens=2048), layer(x[:129])
    for left in (None, 0.0, 1e-6, torch.nan):
        if left is not None:
            engine(torch.cat([x[:129], left * x[129:]]))
        assert relative_error(engine(x[:129]), expected) < quantization_limit(dtype, scheme)


def test_tensorrt_refuses_codes_that_widen_past_float16():
    linear = ColumnLinear(64, 8)
    linear.weight.data[0, 0] = 1e5
    layer = glulam.quantize_model(linear, "int8_weight_only").half()
    assert engine_for(layer, "torch")(torch.full((1, 64), 0.1).half()).isfinite().all()
    with pytest.raises(glulam.errors.EngineError, match="values that float16 cannot hold"):
        glulam.build(layer, backend="tensorrt")
