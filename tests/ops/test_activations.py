import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.activations import GATED, NAMES, assert_rounded, backward, forward

import glulam
from glulam import ops
from glulam.functional import ACT2FN
from glulam.ops import ACTIVATION_BWD, ACTIVATION_FWD, GLU_VARIANTS

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
CORNERS = [0.0, -0.0, 7.0, -7.0, 2.0, -2.0, 7.0625, -7.0625, 6.9375, 2**-10, -(2**-10), 20.0, -20.0]


def check(name, x, dy, **keywords):
    y, dx = ACTIVATION_FWD[name](x, **keywords), ACTIVATION_BWD[name](x, dy, **keywords)
    assert y.dtype == dx.dtype == x.dtype
    terms = 2 * float(x.abs().max().clamp(min=1) * dy.abs().max().clamp(min=1))
    assert_rounded(y, forward(name, x, **keywords), terms)
    assert_rounded(dx, backward(name, x, dy, **keywords), terms)


def with_corners(path, name, dtype):
    """Random data, but for every pair of corners as a gate and a linear part."""
    x = path.randn(2, 2, 176, dtype=dtype, size=3.0)
    pairs = torch.cartesian_prod(*[path.tensor(CORNERS, dtype)] * 2)
    x[0, :, : len(pairs)] = pairs.T
    x = x.flatten(1)
    return x, path.randn(2, 176 if name in GATED else 352, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_are_float64s_rounded_once(path, name, dtype):
    check(name, *with_corners(path, name, dtype))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("gelu", {"approximate": "none"}),
        ("geglu", {"approximate": "none"}),
        ("clamped_swiglu", {"limit": 2, "alpha": 1.0, "glu_linear_offset": 0.0}),
        ("clamped_swiglu", {"limit": None}),
        ("clamped_swiglu", {"limit": math.inf}),
    ],
)
def test_parameters(path, name, params):
    check(name, *with_corners(path, name, torch.float32), **params)


def test_slopes_at_the_corners(path):
    slope = ops.relu_bwd(path.tensor([-1.0, 0.0, 1.0]), path.tensor([5.0] * 3))
    assert slope.tolist() == [0, 0, 5]
    x = path.tensor([[7.0, 7.0], [7.0, -7.0], [7.001, 7.001], [7.001, -7.001]])
    passed = ops.clamped_swiglu_bwd(x, path.tensor([[1.0]] * 4)) != 0
    assert passed.tolist() == [[True, True], [True, True], [False, False], [False, False]]


def test_the_slope_of_sigmoid_does_not_cancel_in_its_tails(path):
    x, dy = path.tensor([[18.0, 1.0], [-18.0, 1.0]]), path.tensor([[1.0], [1.0]])
    torch.testing.assert_close(
        ops.glu_bwd(x, dy)[:, 0].tolist(), [math.exp(-18)] * 2, atol=0, rtol=1e-5
    )


VIEWS = {
    "contiguous": lambda make, shape: make(*shape),
    "narrowed": lambda make, shape: make(*shape[:-1], shape[-1] + 5)[..., 3:-2],
    "stepped": lambda make, shape: make(*shape[:-1], shape[-1] * 2)[..., ::2],
    "reversed axes": lambda make, shape: make(*shape[::-1]).permute(*range(len(shape))[::-1]),
    "expanded": lambda make, shape: make(shape[-1]).expand(shape),
}


@settings(max_examples=25)
@given(
    name=st.sampled_from(["silu", "swiglu", "clamped_swiglu"]),
    leading=st.lists(st.integers(1, 5), max_size=3),
    blocks=st.integers(1, 40),
    interleave=st.sampled_from([None, 1, 2, 3, 4, 8, 32]),
    layout=st.sampled_from(["gate_first", "gate_second"]),
    views=st.tuples(*[st.sampled_from(list(VIEWS))] * 2),
)
def test_any_shape_strides_and_layout(path, name, leading, blocks, interleave, layout, views):
    width, gated = blocks * (interleave or 13), name in GATED
    x = VIEWS[views[0]](path.randn, (*leading, width * (1 + gated)))
    dy = VIEWS[views[1]](path.randn, (*leading, width))
    check(name, x, dy, **({"layout": layout, "glu_interleave_size": interleave} if gated else {}))


@pytest.mark.parametrize("interleave", [None, 1, 2, 4, 16])
def test_each_layout_over_several_tiles(path, interleave):
    x, dy = path.randn(2, 2 * 1104, dtype=torch.float16), path.randn(2, 1104, dtype=torch.float16)
    check("swiglu", x, dy, layout="gate_second", glu_interleave_size=interleave)


def test_the_first_half_is_the_gate_here_and_the_second_in_the_layers(path):
    x = path.tensor([1.0, 2.0])
    assert ops.swiglu(x).item() == pytest.approx(1.4621, abs=1e-4)
    assert ACT2FN["swiglu"](x).item() == pytest.approx(1.7616, abs=1e-4)
    assert ops.swiglu(x, layout="gate_second").item() == pytest.approx(1.7616, abs=1e-4)


def test_gelu_is_the_tanh_form_unless_told(path):
    one = path.tensor(1.0)
    assert ops.gelu(one).item() == pytest.approx(0.84119, abs=1e-5)
    assert ops.gelu(one, approximate="none").item() == pytest.approx(0.84134, abs=1e-5)
    assert ACTIVATION_FWD["gelu_erf"](one).item() == pytest.approx(0.84134, abs=1e-5)


def test_a_slice_gives_what_its_copy_gives(path):
    x = path.randn(2, 12)[:, :8]
    assert torch.equal(ops.swiglu(x), ops.swiglu(x.contiguous()))


@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8), (3, 0)])
def test_nothing_in_gives_nothing_out(path, shape):
    x = path.randn(*shape)
    y = ops.swiglu(x)
    assert y.shape == (*shape[:-1], shape[-1] // 2)
    assert ops.swiglu_bwd(x, y).shape == ops.silu(x).shape == shape
    check("swiglu", path.randn(2, 8), path.randn(2, 4))


def test_swiglu_oai_keeps_its_clamp(path):
    x = path.tensor([[10.0] * 32], torch.float16)
    y = ops.swiglu_oai_split(x, 1.702, 1.0, 7.0, torch.float32)
    assert (y.dtype, y[0, 0].item()) == (torch.float32, pytest.approx(56.0, abs=5e-3))
    assert ops.swiglu_oai_split(x, 1.702, 1.0, None)[0, 0].item() == 110.0


@pytest.mark.parametrize("name", NAMES)
def test_a_nan_stays_in_its_own_element(path, name):
    x, dy = with_corners(path, name, torch.float32)
    clean = ACTIVATION_FWD[name](x), ACTIVATION_BWD[name](x, dy)
    x[1, 5] = math.nan
    y, dx = ACTIVATION_FWD[name](x), ACTIVATION_BWD[name](x, dy)
    assert y.isnan().nonzero().tolist() == [[1, 5]]
    assert dx.isnan().nonzero().tolist() == [[1, 5], [1, 181]][: 1 + (name in GATED)]
    for found, expected in zip((y, dx), clean, strict=True):
        assert ((found == expected) | found.isnan()).all()


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.empty(90000, 24576, dtype=torch.bfloat16, device="cuda").normal_()
    y = ops.swiglu(x)
    assert torch.equal(y[-1], ops.swiglu(x[-1].clone()))
    assert torch.equal(ops.swiglu_bwd(x, y)[-1], ops.swiglu_bwd(x[-1].clone(), y[-1].clone()))
    assert torch.equal(ops.relu(x.view(-1))[-999:], x[-1, -999:].relu())
    assert torch.equal(ops.relu(x.T[:8]), x.T[:8].relu())
    for format, scale in (("int8", None), ("mxfp8", None), ("fp8", 0.01)):
        whole, last = (
            ops.activate_and_quantize(rows, "swiglu", format, scale=scale) for rows in (x, x[-2:])
        )
        assert torch.equal(whole.codes[-2:].float(), last.codes.float())
        assert torch.equal(whole.scale[-1], last.scale[-1])
    del x, y, whole
    torch.cuda.empty_cache()


def test_the_result_is_never_the_input(path):
    x = path.randn(4, 16)
    assert ACTIVATION_FWD["identity"](x).data_ptr() != x.data_ptr()
    assert ACTIVATION_BWD["identity"](x * 2, x).data_ptr() != x.data_ptr()


def test_the_tables_are_views_of_the_registry(registry):
    assert list(ACTIVATION_FWD) == list(ACTIVATION_BWD) == list(ACT2FN)
    assert GLU_VARIANTS & set(NAMES) == set(GATED)
    for name in NAMES:
        assert ACTIVATION_FWD[name] is getattr(ops, f"{name}_fwd")
        assert ACTIVATION_BWD[name] is getattr(ops, f"{name}_bwd")
    assert "product" not in ACTIVATION_FWD
    assert "product" not in GLU_VARIANTS
    glulam.register_activation("product", gated=True)(lambda gate, linear: gate * linear)
    assert "product" in ACTIVATION_BWD
    assert "product" in GLU_VARIANTS


def test_a_registered_formula_needs_no_more_code(path, registry):
    @glulam.register_activation("leaky_glu", gated=True)
    def leaky_glu(gate, linear, slope=0.1):
        return torch.where(gate > 0, gate, slope * gate) * linear.tanh()

    x, dy = path.randn(3, 64).requires_grad_(), path.randn(3, 32)
    gate, linear = x.double().chunk(2, -1)
    exact = torch.nn.functional.leaky_relu(gate, 0.25) * linear.tanh()
    y = ops.Activation("leaky_glu", slope=0.25)(x)
    assert_rounded(y, exact)
    assert_rounded(*(torch.autograd.grad(out, x, dy.to(out.dtype))[0] for out in (y, exact)))
    result = ops.activate_and_quantize(x, "leaky_glu", "int8", slope=0.25)
    assert ((result.codes * result.scale - exact).abs() <= 0.501 * result.scale).all()


def test_a_replaced_entry_is_not_remembered(registry):
    for factor in (2.0, 3.0):
        ACT2FN["scaled"] = lambda x, factor=factor: x * factor
        assert ACTIVATION_FWD["scaled"](torch.ones(1)).item() == factor


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.swiglu(torch.ones(2, 7)), "even width, not 7"),
        (lambda: ops.swiglu(torch.ones(2, 12), glu_interleave_size=4), "multiple of 8, not 12"),
        (lambda: ops.swiglu(torch.ones(2, 8), glu_interleave_size=0), "positive integer, not 0"),
        (lambda: ops.swiglu(torch.ones(())), "no axes"),
        (lambda: ops.silu(torch.ones(2, 8, dtype=torch.int32)), r"floats, not int32 \[2, 8\]"),
        (lambda: ops.silu([1.0]), "not list"),
        (lambda: ops.silu(torch.ones(8), layout="gate_first"), "no gate"),
        (lambda: ops.swiglu(torch.ones(8), layout="first"), "gate_first, gate_second"),
        (lambda: ops.swiglu(torch.ones(8), limit=7.0), "limit"),
        (lambda: ops.gelu(torch.ones(8), approximate="fast"), "none, tanh"),
        (lambda: ops.clamped_swiglu(torch.ones(8), limit=torch.ones(())), "limit must be a number"),
        (lambda: ops.silu(torch.ones(8), out_dtype=torch.int8), "out_dtype"),
        (lambda: ops.swiglu_bwd(torch.ones(2, 8), torch.ones(2, 8)), r"floats \[2, 4\]"),
        (lambda: ops.silu_bwd(torch.ones(2), torch.ones(2, dtype=torch.int64)), "not int64"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
