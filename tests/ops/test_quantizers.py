import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.activations import FORMATS, NAMES, assert_quantized, assert_rounded, forward

from glulam import ops
from glulam.dtypes import FP8
from glulam.ops import activate_and_quantize
from glulam.ops.compute import find_format
from glulam.quantization.formats import FP8_128X128, FP8_PER_ROW


def check(path, result, exact):
    if path.interpreted and result.format.dtype == FP8:  # only its scales can be trusted
        codes = result.format.encode(exact.float(), result.scale)
        result = ops.Quantized(codes, result.scale, result.format)
    assert_quantized(result, exact)


def assert_same(actual, expected):
    torch.testing.assert_close(
        actual.float().cpu(), expected.float(), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("width", [128, 2432])
def test_each_format_after_an_activation(path, format, width):
    x = path.randn(3, 2 * width, dtype=torch.float16, size=2.0)
    check(path, activate_and_quantize(x, "swiglu", format), forward("swiglu", x))


@pytest.mark.parametrize("name", NAMES)
def test_each_activation_before_a_format(path, name):
    x = path.randn(2, 3, 256, size=3.0)
    format = FORMATS[NAMES.index(name) % len(FORMATS)]
    check(path, activate_and_quantize(x, name, format), forward(name, x))


@settings(max_examples=15)
@given(
    format=st.sampled_from(FORMATS),
    leading=st.lists(st.integers(1, 4), max_size=2),
    blocks=st.integers(1, 12),
    interleave=st.sampled_from([None, 1, 4, 32]),
    layout=st.sampled_from(["gate_first", "gate_second"]),
    step=st.integers(1, 2),
)
def test_any_shape_strides_and_layout(path, format, leading, blocks, interleave, layout, step):
    width = blocks * (find_format(format).columns or interleave or 37)
    x = path.randn(*leading, 2 * width * step + 1)[..., 1::step]
    keywords = {"layout": layout, "glu_interleave_size": interleave}
    result = activate_and_quantize(x, "clamped_swiglu", format, limit=1.5, **keywords)
    check(path, result, forward("clamped_swiglu", x, limit=1.5, **keywords))


@pytest.mark.parametrize("shape", [(2, 14336), (1, 33000)])
def test_wide_rows(path, shape):
    x = path.randn(*shape, dtype=torch.float16)
    x[0, -1] = 50.0
    check(path, activate_and_quantize(x, "silu", "int8"), forward("silu", x))
    check(path, activate_and_quantize(x, "identity", "int8"), x.double())


@pytest.mark.parametrize("format", FORMATS)
def test_plain_quantization_is_the_layers_own_bit_for_bit(device, format):
    """bfloat16 data is full of ties, which only a true division rounds the right way."""
    x = (torch.randn(300, 4096) * torch.logspace(-36, 36, 300)[:, None]).bfloat16()
    if format == "fp8":
        x = torch.randn(300, 4096).bfloat16()
    x[0], x[1, 3], x[2, 200] = 0.0, math.nan, -math.inf
    result = activate_and_quantize(x.to(device), "identity", format)
    scale = result.format.scale_for(x)
    assert_same(result.scale, scale)
    assert_same(result.codes, result.format.encode(x.float(), scale))


@pytest.mark.parametrize("format", FORMATS)
def test_a_token_of_zeros(path, format):
    x = path.randn(2, 256)
    x[1] = 0.0
    for rows in (x, x[1:]):
        result = activate_and_quantize(rows, "swiglu", format)
        assert (result.codes[-1].float() == 0).all()
        assert result.format.multipliers(result.scale).isfinite().all()
        assert result.format.decode(result.codes, result.scale).isfinite().all()


def test_a_static_scale_saturates(path):
    path.needs("FP8")
    x = path.tensor([1000.0, -1000.0, math.inf, -math.inf, 3e38, 1.0, math.nan])
    for scale in (1.0, path.tensor([1.0]), torch.tensor(1.0, dtype=torch.bfloat16)):
        result = activate_and_quantize(x, "identity", "fp8", scale=scale)
        assert_same(result.codes, torch.tensor([448, -448, 448, -448, 448, 1, math.nan]))
        assert (result.scale.dtype, result.scale.tolist()) == (torch.float32, [1.0])
    assert activate_and_quantize(x, "identity", "fp8", scale=0.25).codes[5].item() == 4


@pytest.mark.parametrize("format", FORMATS)
def test_no_tokens(path, format):
    result = activate_and_quantize(path.randn(0, 256), "swiglu", format)
    assert result.codes.shape == (0, 128)
    assert result.scale.shape == result.format.scale_shape((0, 128))
    assert ops.silu(result).shape == (0, 128)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_nan_or_an_infinity_changes_no_other_token(path, format, poison):
    x = path.randn(3, 256)
    x[1, 40] = 0.0
    clean = activate_and_quantize(x, "relu", format)
    x[1, 40] = poison
    found = activate_and_quantize(x, "relu", format)
    before, after = (q.format.decode(q.codes, q.scale) for q in (clean, found))
    assert torch.equal(after[::2], before[::2])
    if math.isnan(poison) and not (path.interpreted and format == "fp8"):
        assert after[1, 40].isnan()
    if math.isnan(poison) and format == "mxfp8":
        assert (found.scale == 255).nonzero().tolist() == [[1, 1]]


def test_the_mxfp8_scale_steps_just_above_448(path):
    x = path.tensor([[448.0] * 32] * 2)
    x[1, 7] = torch.nextafter(x[0, 0], x[0, 0] + 1)
    assert activate_and_quantize(x, "identity", "mxfp8").scale.tolist() == [[127], [128]]


def test_swiglu_oai_mxfp8_quant(path):
    x = path.randn(2, 3, 128, dtype=torch.float16, size=4.0)
    x[0, 0] = 10.0
    codes, scale = ops.swiglu_oai_mxfp8_quant(x, 1.702, 1.0, 7.0)
    assert (codes.dtype, scale.dtype, scale.shape) == (FP8, torch.uint8, (2, 3, 2))
    result = ops.Quantized(codes, scale, find_format("mxfp8"))
    check(path, result, forward("clamped_swiglu", x))
    assert result.format.decode(codes, scale)[0, 0, 0].item() == 56.0


def test_symmetric_quantization_per_token(path):
    x = path.tensor([[[127.0, -63.5, 0.5, 1.5], [0.0, -2.0, 0.5, 0.0]]]).requires_grad_()
    codes, scale = ops.symmetric_quantization_per_token(x)
    assert (codes.dtype, codes.tolist()) == (torch.int8, [[[127, -64, 0, 2], [0, -127, 32, 0]]])
    assert_same(scale, torch.tensor([[[127.0], [2.0]]]) / 127)
    assert not scale.requires_grad


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 48), (5, 1), (48,)],
        [(2, 5, 48), (1, 48), (2, 5, 1)],
        [(2, 5, 48), (), (2, 1, 1)],
        [(5, 48), (5, 48), (1,)],
        [(1, 48), (5, 1), (3, 1, 1)],
        [(), (), ()],
    ],
)
def test_dequant_dynamic_broadcasts(path, shapes):
    x = path.randn(*shapes[0], size=1e7).int()
    first, second = (path.randn(*shape) for shape in shapes[1:])
    assert torch.equal(ops.dequant_dynamic(x, first, second), x.float() * second * first)


def test_dequant_dynamic_gives_its_scales_their_gradients(device):
    x = torch.arange(6, dtype=torch.int32, device=device).view(2, 3)
    scale = torch.ones(3, device=device, requires_grad=True)
    ops.dequant_dynamic(x, 2.0, scale, torch.float16).sum().backward()
    assert scale.grad.tolist() == [6, 10, 14]


@pytest.mark.parametrize("interleave", [None, 2])
def test_the_int8_chain(path, interleave):
    x = path.randn(3, 2400, size=1e4).int()
    scales = path.randn(2400).abs() / 100, path.randn(3, 1).abs() / 100
    layout = {"glu_interleave_size": interleave}
    result = activate_and_quantize(x, "swiglu", "int8", input_scales=scales, **layout)
    check(path, result, forward("swiglu", x.double() * scales[0] * scales[1], **layout))


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_input(path, format):
    codes = activate_and_quantize(path.randn(2, 3, 512, size=2.0), "identity", format)
    if path.interpreted:  # which also misreads FP8's subnormals
        codes = ops.Quantized(
            codes.codes.float().abs().clamp(min=1).to(codes.codes.dtype), codes.scale, codes.format
        )
    values = codes.format.decode(codes.codes, codes.scale)
    assert_rounded(ops.swiglu(codes), forward("swiglu", values))


def quantized(format, scale_shape):
    return ops.Quantized(torch.ones(2, 128).to(FP8), torch.ones(scale_shape), format)


def plain(format, shape=(2, 128), **keywords):
    return activate_and_quantize(torch.ones(shape), "identity", format, **keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ops.swiglu_oai_mxfp8_quant(torch.ones(2, 96), 1, 1, 7),
            "multiple of 32.* 48 wide",
        ),
        (lambda: ops.swiglu_oai_mxfp8_quant(torch.ones(2, 65), 1, 1, 7), "even width, not 65"),
        (lambda: plain("fp8_block", (2, 192)), "multiple of 128.* 192 wide"),
        (lambda: plain("int8", ()), "no axes"),
        (lambda: plain("fp4"), "fp8_block, fp8_rowwise"),
        (lambda: plain("int8", scale=1.0), "only the format 'fp8'"),
        (lambda: plain("fp8", scale=0.0), "positive"),
        (lambda: plain("fp8", scale=torch.ones(2)), "one number"),
        (lambda: plain("int8", input_scales=[torch.ones(2)]), r"\[2\] does not broadcast"),
        (lambda: ops.symmetric_quantization_per_token(torch.ones(2, 8).int()), "not int32"),
        (lambda: ops.dequant_dynamic(torch.ones(2, 8), torch.ones(2), 1.0), r"\[\.\.\., 1\]"),
        (lambda: ops.dequant_dynamic(torch.ones(2), torch.ones(2).byte(), 1.0), "not uint8"),
        (lambda: ops.silu(quantized(FP8_PER_ROW, (2,))), r"needs scales float32 \[2, 1\]"),
        (lambda: ops.silu(quantized(FP8_128X128, (1, 1))), "for weights"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
