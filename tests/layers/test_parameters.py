"""Parameters keep their meaning through everything that torch does to a module."""

import copy
import io

import numpy as np
import pytest
import torch

import glulam
from glulam.errors import ArgumentError
from glulam.layers import ColumnLinear, GatedMLP
from glulam.quantization import SCHEMES
from glulam.quantization.layers import FP8Linear

FP8 = torch.float8_e4m3fn


def fp8_mlp():
    x = torch.randn(6, 8)
    return glulam.quantize_model(GatedMLP(8, 12, "silu"), "fp8", [x]), x


def test_a_value_is_a_converted_copy_of_data_with_any_strides():
    weight, data = ColumnLinear(3, 2, dtype="float16").weight, np.arange(6.0).reshape(3, 2)
    weight.value = data.T[::-1]
    data[:] = 0
    assert weight.raw_value.dtype == torch.float16
    assert weight.raw_value.tolist() == [[1, 3, 5], [0, 2, 4]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.ones(3, 2), r"shape \[2, 3\] cannot take .*\[3, 2\]"),
        (torch.ones(2, 3).to(FP8), "fp8"),
    ],
)
def test_a_value_of_another_shape_or_kind_is_refused(data, message):
    with pytest.raises(ArgumentError, match=message):
        ColumnLinear(3, 2).weight.value = data


def test_a_weight_that_was_never_set_is_xavier():
    weight = glulam.Parameter(shape=(200, 400)).raw_value
    assert weight.abs().max() <= 0.1
    assert weight.std().item() == pytest.approx(0.1 / 3**0.5, rel=0.02)


def test_inside_a_network_value_is_symbolic_and_read_at_build_time():
    builder, parameter = glulam.Builder(), glulam.Parameter(torch.zeros(2))
    with glulam.net_guard(builder.create_network()) as network:
        assert isinstance(parameter.value, glulam.Tensor)
        (glulam.Tensor("x", "float32", [2]) + parameter.value).mark_output("y")
    parameter.value = torch.tensor([1.0, 2.0])
    plan = builder.build_engine(network, builder.create_builder_config(backend="torch"))
    y = torch.empty(2)
    glulam.runtime.Session.from_serialized_engine(plan).run({"x": torch.ones(2)}, {"y": y}, 0)
    assert y.tolist() == [2.0, 3.0]


@pytest.mark.parametrize("order", [1, -1])
def test_weight_and_scales_may_be_set_in_either_order(order):
    linear = FP8Linear(1, 1, bias=False)
    values = {
        "weight": [[1000.0]],
        "weights_scaling_factor": [2.0],
        "activation_scaling_factor": [1.0],
    }
    for name, value in list(values.items())[::order]:
        getattr(linear, name).value = np.array(value)
    assert linear(torch.ones(1)).item() == 2 * 448


@pytest.mark.parametrize("backend", [None, "torch", "triton", "tensorrt"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scale_that_was_never_set_is_named(scheme, backend):
    mlp = GatedMLP(8, 12, "silu", quant_mode=scheme)
    with pytest.raises(ArgumentError, match=r"GatedMLP\.fc: \w+_scaling_factor was never set"):
        glulam.build(mlp, backend=backend) if backend else mlp(torch.ones(8))


@pytest.mark.parametrize("value", [0.0, -1.0, torch.inf])
def test_a_scale_must_be_finite_and_positive(value):
    mlp, x = fp8_mlp()
    mlp(x)
    mlp.proj.activation_scaling_factor.value = value
    with pytest.raises(ArgumentError, match=r"proj: activation_scaling_factor must be finite"):
        mlp(x)


def pickled(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def loaded(module, assign):
    with torch.device("meta"):
        empty = GatedMLP(8, 12, "silu", quant_mode="fp8")
    empty = empty if assign else empty.to_empty(device="cpu")
    empty.load_state_dict(copy.deepcopy(module.state_dict()), assign=assign)
    return empty


@pytest.mark.parametrize(
    "again",
    [copy.deepcopy, pickled, lambda m: loaded(m, assign=True), lambda m: loaded(m, assign=False)],
    ids=["deepcopy", "pickle", "assign", "to_empty"],
)
def test_a_copy_computes_the_same_and_still_takes_values(again):
    mlp, x = fp8_mlp()
    other = again(mlp)
    assert other.fc.weight.dtype == FP8
    assert torch.equal(other(x), mlp(x))
    other.proj.weight.value = torch.zeros(8, 12)
    assert torch.equal(other(x), other.proj.bias.expand(6, 8))
    assert not torch.equal(other(x), mlp(x))


def test_to_empty_leaves_no_bytes_that_pass_for_a_scale():
    with torch.device("meta"):
        linear = FP8Linear(4, 4)
    with pytest.raises(ArgumentError, match="never set"):
        linear.to_empty(device="cpu")(torch.ones(4))


def test_half_casts_neither_codes_nor_scales(device):
    mlp, x = fp8_mlp()
    expected = mlp(x)
    mlp.to(device).half()
    assert (mlp.fc.weight.dtype, mlp.fc.weights_scaling_factor.dtype) == (FP8, torch.float32)
    glulam.testing.assert_close(mlp(x.to(device).half()), expected, scheme="fp8")


def test_a_float_checkpoint_is_scaled_into_an_fp8_layer_and_codes_fit_no_float_one():
    exact, x = GatedMLP(8, 12, "silu"), torch.randn(6, 8)
    mlp = glulam.quantize_model(exact, "fp8", [x])
    expected, codes = mlp(x), copy.deepcopy(mlp.state_dict())
    mlp.load_state_dict(exact.state_dict(), strict=False)
    assert torch.equal(mlp(x), expected)
    with pytest.raises(ArgumentError, match=r"fc\.weight: .*cannot take fp8"):
        exact.load_state_dict(codes, strict=False)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_an_engine_is_a_snapshot(backend):
    mlp = GatedMLP(8, 16, "silu")
    engine = glulam.build(mlp, backend=backend)
    x = torch.randn(2, 8, device=engine.device)
    before = engine(x)
    for parameter in mlp.parameters():
        parameter.raw_value.zero_()
    assert before.any()
    assert torch.equal(engine(x), before)


def test_a_weight_that_cannot_be_held_is_refused():
    with pytest.raises(ArgumentError, match="100000, which float16 cannot hold"):
        ColumnLinear(1, 1, dtype="float16").weight.value = [[1e5]]
    linear = glulam.quantize_model(ColumnLinear(1, 1), "int8")
    linear.weight.value = [[torch.nan]]
    with pytest.raises(ArgumentError, match="NaN or an infinity"):
        linear(torch.ones(1))


def test_a_state_dict_that_float16_cannot_hold_changes_nothing():
    mlp, state = GatedMLP(8, 12, "silu", dtype="float16"), GatedMLP(8, 12, "silu").state_dict()
    before = copy.deepcopy(mlp.state_dict())
    state["proj.weight"][0, 0] = 1e5
    with pytest.raises(ArgumentError, match=r"proj\.weight: .*100000, which float16 cannot hold"):
        mlp.load_state_dict(state)
    torch.testing.assert_close(mlp.state_dict(), before, rtol=0, atol=0)
    mlp.load_state_dict(state, assign=True)
    assert mlp.proj.weight[0, 0] == 1e5


@pytest.mark.parametrize("scale", [0.0, torch.nan])
def test_quantize_refuses_a_scale_that_means_nothing(scale):
    with pytest.raises(ArgumentError, match="finite, positive scales"):
        glulam.quantization.functional.quantize(torch.ones(2), scale, "int8")


def test_a_checkpoint_refuses_an_mlp_that_computes_something_else(tmp_path):
    class Residual(GatedMLP):
        def forward(self, x):
            return x + super().forward(x)

    with pytest.raises(ArgumentError, match="Residual has a forward of its own"):
        glulam.save_checkpoint(Residual(4, 4, "silu"), tmp_path)


def test_assigning_data_to_a_weight_points_to_value():
    with pytest.raises(ArgumentError, match=r"weight\.value = "):
        ColumnLinear(1, 1).weight = np.zeros((1, 1))


def block(base, linear, dtype=torch.float32):
    module = base()
    module.up, module.norm = linear(4, 6), torch.nn.LayerNorm(6)
    torch.nn.init.normal_(module.norm.weight)
    return module.to(dtype)


def test_update_parameters_copies_by_name_into_our_layers_and_stock_ones():
    ours = block(glulam.Module, ColumnLinear, torch.float16)
    theirs, held = block(torch.nn.Module, torch.nn.Linear), list(ours.parameters())
    ours.update_parameters(theirs)
    for parameter, source in zip(held, theirs.parameters(), strict=True):
        assert torch.equal(parameter, source.half())
    assert ours.up.weight.is_inited()


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (None, r"only this module has \['norm\.bias'\]"),
        (torch.ones(1), r"norm\.bias: .*shape \[6\]"),
        (torch.full((6,), 1e5), r"norm\.bias: .*float16 cannot hold"),
        (torch.ones(6, device="meta"), r"norm\.bias: .*meta"),
    ],
)
def test_update_parameters_changes_nothing_if_it_refuses(bias, message):
    ours = block(glulam.Module, ColumnLinear, torch.float16)
    theirs, before = block(torch.nn.Module, torch.nn.Linear), copy.deepcopy(ours.state_dict())
    theirs.norm.bias = None if bias is None else torch.nn.Parameter(bias)
    with pytest.raises(ArgumentError, match=message):
        ours.update_parameters(theirs)
    torch.testing.assert_close(ours.state_dict(), before, rtol=0, atol=0)


def test_a_layer_inside_may_convert_its_part_of_a_state_dict():
    class Decoding(ColumnLinear):
        def _load_from_state_dict(self, state, prefix, *args):
            state[f"{prefix}weight"] = state[f"{prefix}weight"].float()
            super()._load_from_state_dict(state, prefix, *args)

    layers = glulam.module.ModuleList([Decoding(1, 1, bias=False, dtype="float16")])
    layers.load_state_dict({"0.weight": torch.tensor([[3]], dtype=torch.int8)})
    assert layers[0].weight.item() == 3
