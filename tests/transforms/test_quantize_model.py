import copy
import re
import sys

import pytest
import torch
from support import oracle
from support.models import assert_same_layer

import glulam
from glulam.errors import ArgumentError
from glulam.layers import MLP, ColumnLinear, GatedMLP
from glulam.quantization import SCHEMES, QuantAlgo, QuantMode
from glulam.transforms.calibrate import SAMPLE_TOKENS, Observer
from glulam.transforms.quantize import matches

DYNAMIC = [name for name, scheme in SCHEMES.items() if scheme.activation and not scheme.static]


def stack(layers=2):
    return torch.nn.Sequential(*(GatedMLP(40, 150, "silu") for _ in range(layers)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_plain_fake_quantization_in_eight_bits(scheme, device):
    mlp, x = GatedMLP(40, 150, "silu").to(device), torch.randn(2, 8, 40, device=device)
    before = copy.deepcopy(mlp)
    result = glulam.quantize_model(mlp, scheme, [x])
    assert_same_layer(mlp, before)
    assert {result.fc.weight.itemsize, result.gate.weight.itemsize} == {1}
    assert oracle.relative_error(result(x), oracle.mlp(mlp, x, result)) < 2e-3


@pytest.mark.parametrize(
    "name", ["fp8_rowwise", QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN, QuantMode(536)]
)
def test_a_scheme_by_any_name(name):
    assert glulam.quantize_model(ColumnLinear(4, 4), name).scheme is SCHEMES["fp8_rowwise"]


def test_a_static_scale_is_the_maximum_over_all_batches():
    batches = [torch.randn(600, 40), torch.randn(2, 3, 40), torch.randn(0, 40)]
    batches[0][301, 7] = -3000
    result = glulam.quantize_model(stack(), "fp8", iter(batches))
    assert result[0].fc.activation_scaling_factor.item() == pytest.approx(3000 / 448)


class Masked(torch.nn.Module):
    def __init__(self, arrange):
        super().__init__()
        self.mlp, self.arrange = MLP(4, 8, "relu"), arrange

    def forward(self, x, attention_mask=None):
        return self.mlp(self.arrange(x))


SHOWN = torch.tensor([[True, True, False], [False, True, False]])


@pytest.mark.parametrize(
    "arrange", [lambda x: x, lambda x: x.flatten(0, 1), lambda x: x.transpose(0, 1)]
)
@pytest.mark.parametrize(
    "mask", [SHOWN, SHOWN.long(), SHOWN.float(), SHOWN.float().log()[:, None, None]]
)
def test_hidden_tokens_count_for_neither_the_scale_nor_the_error(arrange, mask, capsys):
    model, x = Masked(arrange), torch.randn(2, 3, 4)
    x[~SHOWN] = 1000
    expected = glulam.quantize_model(model.mlp, "fp8", x[SHOWN], report=True)
    error = capsys.readouterr().err.split()[-1]
    for batch in ((x, mask), {"x": x, "attention_mask": mask}):
        result = glulam.quantize_model(model, "fp8", [batch], report=True)
        torch.testing.assert_close(result.mlp(x[SHOWN]), expected(x[SHOWN]))
        assert capsys.readouterr().err.split()[-1] == error


def test_calibration_neither_drops_out_nor_trains():
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.BatchNorm1d(4), MLP(4, 4, "relu"))
    result = glulam.quantize_model(model, "fp8", torch.ones(8, 4))
    assert result[2].fc.activation_scaling_factor.item() == pytest.approx(1 / 448, rel=1e-4)
    assert (model.training, model[0].training, model[1].num_batches_tracked) == (True, True, 0)


def test_the_sample_is_bounded_and_comes_from_every_batch():
    observer = Observer(ColumnLinear(1, 1), keep_sample=True)
    for batch in range(10):
        observer.add(torch.full((300, 1), float(batch)))
    assert SAMPLE_TOKENS // 2 <= len(observer.sample) <= SAMPLE_TOKENS
    assert observer.sample.unique().tolist() == list(range(10))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_fc_and_gate_keep_their_own_scales(scheme):
    mlp = GatedMLP(1, 1, "silu", bias=False)
    for linear, weight in ((mlp.fc, 1.0), (mlp.gate, 2.0), (mlp.proj, 1.0)):
        linear.weight.value = torch.tensor([[weight]])
    x = torch.ones(1, 1)
    result = glulam.quantize_model(mlp, scheme, [x], exclude="proj")
    assert torch.equal(result.fc.weight.float(), result.gate.weight.float())
    for run in (result, glulam.build(result, backend="torch")):
        assert run(x).item() == pytest.approx(1.4621, abs=1e-4)


@pytest.mark.parametrize("scheme", DYNAMIC)
def test_a_token_of_zeros(scheme):
    x = torch.randn(3, 40)
    x[1] = 0
    format = SCHEMES[scheme].activation
    scale = format.scale_for(x)
    assert format.multipliers(scale).isfinite().all()
    assert not format.encode(x, scale)[1].float().any()
    y = glulam.quantize_model(GatedMLP(40, 150, "silu", bias=False), scheme)(x)
    assert y.isfinite().all()
    assert not y[1].any()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_weight_of_zeros(scheme):
    linear, x = ColumnLinear(4, 4), torch.randn(2, 4)
    linear.weight.value = torch.zeros(4, 4)
    assert torch.equal(glulam.quantize_model(linear, scheme, [x])(x), linear(x))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scale_that_was_never_set_is_an_error_after_sharding_too(scheme):
    mlp = GatedMLP(8, 8, "silu", quant_mode=scheme)
    for layer in (mlp, glulam.shard(mlp, glulam.Mapping())):
        with pytest.raises(ArgumentError, match="scaling_factor was never set"):
            glulam.build(layer, backend="torch")


def test_exclude_matches_whole_parts_of_a_path():
    result = glulam.quantize_model(stack(11), "int8", exclude=["1", "2.g*"])
    floats = [name for name, m in result.named_modules() if getattr(m, "scheme", 0) is None]
    assert floats == ["1.fc", "1.gate", "1.proj", "2.gate"]


@pytest.mark.parametrize(
    ("pattern", "floats"),
    [
        ("a[0]", ["a[0]"]),
        ("a[*]", ["a[0]", "a[1]"]),
        ("?[1]", ["a[1]"]),
        ("a[01]", ["a0", "a1"]),
        ("a[[]0]", ["a[0]"]),
    ],
)
def test_brackets_in_exclude_are_a_set_only_where_no_path_has_them(pattern, floats):
    model = torch.nn.ModuleDict({name: ColumnLinear(4, 4) for name in ("a[0]", "a[1]", "a0", "a1")})
    result = glulam.quantize_model(model, "int8", exclude=pattern)
    assert [name for name, linear in result.items() if linear.scheme is None] == floats
    assert all(matches(f"model.{name}.fc", pattern) for name in floats)


def test_a_second_scheme_for_what_was_left_out():
    first = glulam.quantize_model(stack(), "fp8_block", exclude=["proj"])
    second = glulam.quantize_model(first, "int8", exclude=["fc", "gate"])
    assert_same_layer(second[1].fc, first[1].fc)
    assert second[1].proj.scheme.name == "int8"


def test_the_table_gives_each_layers_own_error(capsys):
    model, x = stack(), torch.randn(32, 40)
    result = glulam.quantize_model(model, "fp8", [x], report=True)
    printed = dict(re.findall(r"^(\d) +([\d.]+)%", capsys.readouterr().err, re.MULTILINE))
    inner = model[0](x)
    error = oracle.relative_error(result[1](inner), model[1](inner))
    assert list(printed) == ["0", "1"]
    assert float(printed["1"]) == pytest.approx(100 * error, abs=0.006)


def test_it_is_silent_except_on_a_terminal(capsys, caplog, monkeypatch):
    model, state = stack(), torch.get_rng_state()
    glulam.quantize_model(model, "int8")
    assert (*capsys.readouterr(), caplog.text) == ("", "", "")
    assert torch.equal(torch.get_rng_state(), state)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    glulam.quantize_model(model, "int8")
    assert "int8 error on random inputs" in capsys.readouterr().err


def test_a_large_error_is_a_warning(caplog):
    model, x = stack(1), torch.randn(32, 40)
    x[:, 0] = 500  # an outlier that the weights ignore leaves INT8 no steps for the rest
    for linear in (model[0].fc, model[0].gate):
        linear.weight.data[:, 0] = 0
    glulam.quantize_model(model, "fp8_rowwise", [x])
    assert not caplog.records
    glulam.quantize_model(model, "int8", [x])
    assert re.search(r"WARNING.* 0 has an error of \d+\.\d% in int8", caplog.text)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "calibration="),
        ([], "0.fc no data"),
        ([torch.zeros(0, 40)], "0.fc no data"),
        ([torch.zeros(2, 40)], "0.fc only zeros"),
        ([torch.ones(2, 40), torch.full((1, 40), torch.nan)], "0.fc a non-finite nan"),
        ([torch.full((1, 40), -torch.inf), torch.ones(2, 40)], "0.fc a non-finite inf"),
        ([torch.ones(2, 40), torch.ones(2, 41)], "last axis of 40"),
        (3, "batches"),
    ],
)
def test_calibration_data_that_is_refused(calibration, message):
    model = stack()
    with pytest.raises(ArgumentError, match=message):
        glulam.quantize_model(model, "fp8", calibration)
    assert not any(module._forward_hooks for module in model.modules())


def test_other_refusals():
    spoiled = stack()
    spoiled[1].gate.weight.data[3, 3] = torch.nan
    for model, scheme, exclude, message in (
        (stack(), "int4", (), "unknown quantization scheme"),
        (stack(), None, (), "quantizes nothing"),
        (stack(), "int8", ["down_proj"], "matches no linear"),
        (spoiled, "int8", (), r"1\.gate is not finite"),
        (torch.nn.Linear(2, 2), "int8", (), "no glulam layer"),
        (glulam.quantize_model(stack(), "int8"), "mxfp8", (), "already in int8"),
        (glulam.shard(stack(), glulam.Mapping(2, 0, tp_size=2)), "int8", (), "not running"),
    ):
        with pytest.raises(ArgumentError, match=message):
            glulam.quantize_model(model, scheme, exclude=exclude)
