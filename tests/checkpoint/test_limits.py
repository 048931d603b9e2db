"""Wild values are refused at once, numbers of another type work, and a file's text stays text."""

import json
import os
import traceback

import numpy as np
import pytest
import torch
from support.models import assert_same_layer, edit_config, edit_tensors, rank_of, write_llama

from glulam.checkpoint import load_mlp, save_checkpoint
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers import MLP

ESCAPE = "\x1b]0;title\x07\r\x9b2J"


@pytest.fixture
def ours(tmp_path):
    save_checkpoint(MLP(8, 12, "clamped_swiglu", glu_interleave_size=2), tmp_path, 2)
    return tmp_path


@pytest.fixture(params=["huggingface", "tensorrt_llm"])
def either(request, tmp_path):
    if request.param == "tensorrt_llm":
        return request.getfixturevalue("ours")
    write_llama(tmp_path)
    return tmp_path


@pytest.mark.parametrize("key", ["num_hidden_layers", "hidden_size", "intermediate_size"])
@pytest.mark.parametrize("size", [10**9, 10**400, 1e30, float("inf"), float("nan"), 0, True, [2]])
def test_a_wild_size(key, size, either):
    edit_config(either, **{key: size})
    with pytest.raises(CheckpointError, match=f"{key} (is .*the limit is|must be a positive)"):
        load_mlp(either)


@pytest.mark.parametrize("key", ["tp_size", "pp_size"])
def test_a_wild_number_of_ranks(key, ours):
    edit_config(ours, mapping={key: 10**9})
    with pytest.raises(CheckpointError, match=f"{key} is 1000000000, and the limit is 4,096"):
        load_mlp(ours)


def test_sizes_at_the_limits_cost_nothing(ours):
    sizes = {"hidden_size": 2**12, "intermediate_size": 2**23, "num_hidden_layers": 100_000}
    edit_config(ours, **sizes, mapping={"tp_size": 4096, "pp_size": 4096})
    with pytest.raises(CheckpointError, match=r"rank\d+.safetensors is missing"):
        load_mlp(ours, 99_999)
    with pytest.raises(CheckpointError, match="has the shape"):
        load_mlp(ours, mapping=rank_of(4096, 0))


@pytest.mark.parametrize("size", [10**9, 4097, 0, 2.5, "2", True])
def test_a_wild_tp_size_to_save(size, tmp_path):
    with pytest.raises(ArgumentError, match=r"tp_size (is .*4,096|must be a positive)"):
        save_checkpoint(MLP(8, 8, "relu"), tmp_path / "new", size)
    assert not (tmp_path / "new").exists()


def test_a_wild_tp_size_to_load(either):
    with pytest.raises(ArgumentError, match="the limit is"):
        load_mlp(either, mapping=rank_of(10**7, 0))


@pytest.mark.parametrize("number", [np.int64, np.int32, float, np.float32])
def test_numbers_of_another_type(number, tmp_path):
    layers = [
        MLP(np.int64(8), np.int32(12), "clamped_swiglu", act_params={"limit": number(1)})
        for _ in range(2)
    ]
    save_checkpoint(layers, tmp_path, number(4))
    edit_config(tmp_path, num_hidden_layers=2.0, mapping={"tp_size": 4.0, "world_size": 4.0})
    loaded = load_mlp(tmp_path, number(1))
    assert_same_layer(loaded, layers[1])
    assert loaded.act_params == {"limit": 1}


def test_an_interleave_size_that_is_a_float(ours):
    x = torch.randn(3, 8)
    expected = load_mlp(ours)(x)
    edit_config(ours, mlp_options={"glu_interleave_size": 2.0})
    assert torch.equal(load_mlp(ours)(x), expected)


@pytest.mark.parametrize("depth", [64, 900, 100_000])
def test_json_that_is_nested_deeply(depth, either):
    path = either / "config.json"
    path.write_text(f'{path.read_text().rstrip()[:-1]}, "dtype": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(CheckpointError, match="nested more than 64 levels"):
        load_mlp(either)


def test_json_that_is_too_long(either):
    (either / "config.json").write_text(f'{{"hidden_size": {"9" * 5000}}}')
    with pytest.raises(CheckpointError, match="cannot be read as JSON"):
        load_mlp(either)
    os.truncate(either / "config.json", 2**28 + 1)
    with pytest.raises(CheckpointError, match="268,435,457 bytes, and the limit"):
        load_mlp(either)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mlp_options": "x"}, "mlp_options must be an object"),
        ({"mlp_options": {"act_params": "x"}}, "act_params must pair"),
        ({"mlp_options": {"act_params": [1]}}, "act_params must pair"),
        ({"mlp_options": {"act_params": {"alpha": "x"}}}, "describes no MLP"),
        ({"mlp_options": {"act_params": {"limit": 10**400}}}, "describes no MLP"),
        ({"mlp_options": {"act_params": {"beta": 1}}}, "'beta'"),
        ({"mlp_options": {"glu_interleave_size": 10**9}}, "glu_interleave_size is"),
        ({"mlp_options": {"layout": ["gate_first"]}}, "unknown layout"),
        ({"mlp_options": {"tp_size": 10**9}}, "mlp_options has 'tp_size'"),
        ({"mlp_options": {"quant_mode": "fp8"}}, "mlp_options has 'quant_mode'"),
        ({"architecture": "LlamaForCausalLM", "hidden_act": ["silu"]}, "hidden_act is"),
        ({"mlp_bias": "false"}, "mlp_bias must be true or false"),
    ],
)
def test_odd_settings(changes, message, ours):
    edit_config(ours, **changes)
    with pytest.raises(CheckpointError, match=message):
        load_mlp(ours)


def assert_refused_in_text(folder):
    with pytest.raises(CheckpointError, match="title") as caught:
        load_mlp(folder)
    assert str(caught.value).isprintable()
    assert "\x1b" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("name", [f"model.layers.0.mlp.{ESCAPE}", f"{ESCAPE}.layers.0.mlp.x"])
def test_escape_codes_in_a_tensors_name(name, tmp_path):
    write_llama(tmp_path)
    edit_tensors(tmp_path, {name: torch.ones(1)})
    assert_refused_in_text(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq", "bits": ESCAPE},
        {"config_groups": {ESCAPE: 1}},
        {"config_groups": {"a": {"targets": ["Linear"], "weights": {"type": ESCAPE}}}},
    ],
)
def test_escape_codes_in_a_config(settings, tmp_path):
    write_llama(tmp_path, quantization_config=settings)
    assert_refused_in_text(tmp_path)


def test_escape_codes_in_an_index_or_a_header(tmp_path):
    homes = dict.fromkeys(write_llama(tmp_path), ESCAPE)
    header = json.dumps({ESCAPE: {"dtype": "U8", "shape": [1], "data_offsets": [1, 2]}}).encode()
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert_refused_in_text(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_refused_in_text(tmp_path)


def test_a_name_that_the_system_refuses(tmp_path):
    with pytest.raises(CheckpointError, match="too long"):
        load_mlp(tmp_path / ("x" * 300))
    with pytest.raises(CheckpointError, match="too long"):
        save_checkpoint(MLP(8, 8, "relu"), tmp_path / ("x" * 300))
