"""Loading in a narrower dtype never makes an infinity."""

import pytest
import torch
from support.models import edit_config, edit_tensors, rank_of, small_model, write_llama

import glulam
from glulam.checkpoint import load_mlp, save_checkpoint
from glulam.errors import CheckpointError
from glulam.layers import MLP


def with_peak(name, peak, dtype="float32"):
    mlp = MLP(8, 12, "relu", dtype=dtype)
    mlp.get_parameter(name).data.view(-1)[-1] = peak
    return mlp


@pytest.mark.parametrize("mapping", [None, rank_of(2, 1)])
@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_from_hugging_face(model_type, name, mapping, tmp_path):
    model = small_model(model_type, mlp_bias=True).bfloat16()
    path, x = [(n, x) for n, x in model.named_parameters() if "0.mlp" in n and name in n][-1]
    x.data.view(-1)[-1] = -1e5
    model.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=f"{path} reaches 99840, .*dtype='bfloat16'"):
        load_mlp(tmp_path, dtype="float16", mapping=mapping)
    assert load_mlp(tmp_path, 1, "float16", mapping).dtype == torch.float16


@pytest.mark.parametrize("mapping", [None, rank_of(2, 1), rank_of(3, 2)])
@pytest.mark.parametrize("name", ["fc.weight", "fc.bias", "proj.weight", "proj.bias"])
def test_from_tensorrt_llm(name, mapping, tmp_path):
    save_checkpoint(with_peak(name, 1e5), tmp_path, 2)
    with pytest.raises(CheckpointError, match=f"{name} reaches 100000, which float16 cannot hold"):
        load_mlp(tmp_path, dtype="float16", mapping=mapping)


def test_to_a_dtype_that_the_checkpoint_chooses(tmp_path):
    save_checkpoint(with_peak("fc.weight", 1e5), tmp_path / "ours")
    edit_config(tmp_path / "ours", dtype="float16")
    write_llama(tmp_path / "theirs", 4, 4, torch.float16, mlp_bias=True)
    names = [f"model.layers.0.mlp.{name}_proj.bias" for name in ("gate", "up", "down")]
    edit_tensors(tmp_path / "theirs", {name: torch.full((4,), 1e5) for name in names})
    for folder in tmp_path.iterdir():
        with pytest.raises(CheckpointError, match="float16 cannot hold"):
            load_mlp(folder)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_from_float64(dtype, tmp_path):
    save_checkpoint(with_peak("fc.weight", 1e39, "float64"), tmp_path)
    with pytest.raises(CheckpointError, match=f"{dtype} cannot hold"):
        load_mlp(tmp_path, dtype=dtype)


@pytest.mark.parametrize(("peak", "kept"), [(65519, 65504), (torch.inf, torch.inf)])
def test_what_only_rounds_is_loaded(peak, kept, tmp_path):
    save_checkpoint(with_peak("fc.weight", peak), tmp_path)
    assert load_mlp(tmp_path, dtype="float16").fc.weight[-1, -1] == kept


@pytest.mark.parametrize("mapping", [None, rank_of(2, 1)])
def test_scales_are_never_narrowed_but_a_quantized_layers_bias_is(mapping, tmp_path):
    mlp = glulam.quantize_model(with_peak("fc.weight", 1e9), "int8_weight_only")
    save_checkpoint(mlp, tmp_path, 2)
    scale = load_mlp(tmp_path, dtype="float16", mapping=mapping).fc.weights_scaling_factor
    assert scale[-1] == mlp.fc.weights_scaling_factor[-1] > 65504
    mlp.fc.bias.data[-1] = 1e5
    save_checkpoint(mlp, tmp_path, 2)
    with pytest.raises(CheckpointError, match=r"fc\.bias reaches 100000"):
        load_mlp(tmp_path, dtype="float16", mapping=mapping)
