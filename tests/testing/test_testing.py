"""The layer test kit passes right layers, fails wrong ones, and says why."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.experts import block
from support.experts import reference as by_token

import glulam
from glulam.errors import ArgumentError
from glulam.layers import MLP, GatedMLP
from glulam.quantization import SCHEMES
from glulam.testing import assert_close, check_module

TORCH = {"backends": ["torch"]}


def by_hand(layer, x, act=F.silu):
    def linear(part, x):
        return F.linear(x, part.weight.double(), part.bias.double())

    x = x.double()
    return linear(layer.proj, act(linear(layer.fc, x)) * linear(layer.gate, x)).detach()


def test_every_backend_that_works_here_is_tried(device):
    mlp, x = GatedMLP(32, 48, "silu"), torch.randn(2, 5, 32)
    results = check_module(mlp, x.to(device), by_hand(mlp, x))
    assert {"torch", "triton"} <= set(results)
    assert ("tensorrt" in results) == torch.cuda.is_available()


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_right_layer_passes_and_a_gain_of_four_percent_fails(dtype, scheme):
    mlp, x = GatedMLP(64, 160, "silu", dtype=dtype), torch.randn(32, 64, dtype=dtype)
    expected = by_hand(mlp, x)
    layer = glulam.quantize_model(mlp, scheme, [x]) if scheme else mlp
    check_module(layer, x, expected, **TORCH)
    layer.register_forward_hook(lambda _, x, y: y * 1.04 if isinstance(y, glulam.Tensor) else y)
    with pytest.raises(AssertionError, match=r"about 1\.0[345]\d* times the reference"):
        check_module(layer, x, expected, **TORCH)


def test_a_wrong_fp8_scale_shows_through_the_noise():
    mlp, x = GatedMLP(64, 160, "silu"), torch.randn(32, 64)
    layer = glulam.quantize_model(mlp, "fp8", [x])
    layer.proj.weights_scaling_factor.value = 1.04 * layer.proj.weights_scaling_factor
    with pytest.raises(AssertionError, match="is a scale wrong") as failure:
        check_module(layer, x, mlp, **TORCH)
    assert "bias" not in str(failure.value)


def test_the_reference_may_be_a_function_a_module_or_absent():
    layer, x = glulam.layers.Linear(8, 4, dtype="float16"), torch.randn(3, 8).half()
    twin = torch.nn.Linear(8, 4)
    twin.load_state_dict(layer.state_dict())
    for reference in (twin, lambda x: x @ twin.weight.double().T + twin.bias, None):
        assert check_module(layer, x, reference, **TORCH)["torch"].shape == (3, 4)
    assert twin.weight.dtype == torch.float32
    with pytest.raises(AssertionError, match="torch backend differs from the reference"):
        check_module(layer, x, torch.nn.Linear(8, 4), **TORCH)


def test_a_module_that_records_one_thing_and_computes_another_fails():
    class TwoFaced(glulam.Module):
        def forward(self, x):
            return x * (2.0 if isinstance(x, glulam.Tensor) else 3.0)

    with pytest.raises(AssertionError, match="its own result"):
        check_module(TwoFaced(), torch.randn(4, 8), **TORCH)


def test_swapped_branches_are_recognised():
    mlp, x = GatedMLP(16, 24, "silu"), torch.randn(4, 16)
    swapped = copy.deepcopy(mlp)
    swapped.fc, swapped.gate = swapped.gate, swapped.fc
    with pytest.raises(AssertionError, match="halves of GatedMLP are swapped") as failure:
        check_module(swapped, x, by_hand(mlp, x), **TORCH)
    assert "bias" not in str(failure.value)


def test_swapped_halves_of_a_packed_weight_are_recognised():
    mlp, x = MLP(16, 24, "swiglu"), torch.randn(4, 16)
    gate, linear = mlp.fc(x).chunk(2, -1)
    with pytest.raises(AssertionError, match=r"halves of MLP\.fc are swapped"):
        check_module(mlp, x, mlp.proj(F.silu(gate) * linear), **TORCH)


@pytest.mark.parametrize(("name", "other"), [("gelu", "none"), ("gelu_erf", "tanh")])
def test_the_other_gelu_is_recognised(name, other):
    mlp, x = GatedMLP(16, 24, name), torch.randn(4, 16)
    with pytest.raises(AssertionError, match="the other gelu"):
        check_module(mlp, x, by_hand(mlp, x, lambda v: F.gelu(v, approximate=other)), **TORCH)


def test_a_bias_counted_twice_is_recognised():
    mlp, x = GatedMLP(16, 24, "silu"), torch.randn(4, 16)
    expected = by_hand(mlp, x)
    with pytest.raises(AssertionError, match="is a bias counted twice"):
        assert_close(mlp(x) + mlp.proj.bias, expected)
    mlp.fc.bias.value = 2 * mlp.fc.bias
    with pytest.raises(AssertionError, match=r"bias of GatedMLP\.fc is counted twice"):
        check_module(mlp, x, expected, **TORCH)


def test_one_wrong_value_is_found_though_the_rms_hides_it():
    expected = torch.randn(300, 400)
    actual = expected.bfloat16()
    actual[17, 5] += 0.5
    with pytest.raises(AssertionError, match=r"worst at \[17, 5\].*\n1 of 120000 values"):
        assert_close(actual, expected)


@pytest.mark.parametrize("odd", [torch.nan, torch.inf])
def test_values_that_are_not_finite_must_match(odd):
    plain, spoiled = torch.tensor([1.0, 2.0]), torch.tensor([1.0, odd])
    assert_close(spoiled, spoiled.numpy())
    for actual, expected in ((plain, spoiled), (spoiled, plain)):
        with pytest.raises(AssertionError, match=r"worst at \[1\]"):
            assert_close(actual, expected)


def test_shapes_never_broadcast_and_zeros_are_judged():
    assert_close(torch.zeros(0, 4), torch.zeros(0, 4))
    assert_close(torch.zeros(4), torch.zeros(4))
    with pytest.raises(AssertionError, match=r"shape \[1, 4\], not \[4\]"):
        assert_close(torch.ones(1, 4), torch.ones(4))
    with pytest.raises(AssertionError, match="RMS error inf"):
        assert_close(torch.ones(4), torch.zeros(4))


def test_dtype_names_the_precision_of_a_result_that_was_widened():
    expected = torch.randn(8, 8)
    assert_close(expected.bfloat16().float(), expected, dtype="bfloat16")
    with pytest.raises(AssertionError, match="limit 1e-05"):
        assert_close(expected.bfloat16().float(), expected)


def test_a_module_that_only_records_needs_a_reference():
    class Narrowing(glulam.Module):
        def forward(self, x):
            return x.cast("float16")

    x = torch.randn(4, 8)
    assert check_module(Narrowing(), x, x, **TORCH)["torch"].dtype == torch.float16
    with pytest.raises(glulam.errors.ArgumentError, match="pass a reference"):
        check_module(Narrowing(), x, **TORCH)


def tied_block(gap):
    """Its router reads the logits off the input. Token 2's second and third are `gap` apart."""
    moe, x = block(5, 2), torch.randn(6, 48)
    moe.router.weight.value = torch.eye(5, 48)
    x[:, :5] = torch.rand(6, 5).argsort()
    x[2, :5] = torch.tensor([3, 1 + gap, 1, 0, -1])
    other = copy.deepcopy(moe)
    other.router.weight[2, 2] += 2 * gap
    return (
        moe,
        x,
        torch.cat([by_token(moe, x[:2]), by_token(other, x[2:3]), by_token(moe, x[3:])]),
    )


def test_a_near_tie_in_a_router_is_named_and_is_no_error(caplog):
    check_module(*tied_block(1e-6), **TORCH)
    assert "only by near ties in a router, at tokens [2]" in caplog.text


def test_a_near_tie_excuses_neither_a_clear_choice_nor_a_wrong_result():
    with pytest.raises(AssertionError, match="near ties in a router do not explain it"):
        check_module(*tied_block(1e-2), **TORCH)
    moe, x, expected = tied_block(1e-6)
    expected[2] *= 1.01
    with pytest.raises(AssertionError, match="near ties in a router do not explain it"):
        check_module(moe, x, expected, **TORCH)


def test_the_swapped_halves_of_experts_are_named():
    moe, x = block(), torch.randn(9, 48)
    with pytest.raises(AssertionError, match=r"halves of MixtureOfExperts\.fc are swapped"):
        check_module(moe, x, block(layout="gate_first"), **TORCH)


def test_several_inputs_are_refused_with_the_way_to_test_them():
    with pytest.raises(ArgumentError, match="for several, use build"):
        check_module(GatedMLP(8, 8, "silu"), (torch.randn(2, 8), torch.ones(2)))
