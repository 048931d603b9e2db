"""SmoothQuant's static input scales and its `smoother`, in layers and in TensorRT-LLM's files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.backends import engine_for, runs
from support.families import family_model, token_ids
from support.models import assert_same_layer, edit_tensors, rank_of
from support.oracle import relative_error

import glulam
from glulam.errors import CheckpointError
from glulam.layers import GatedMLP, RowLinear
from glulam.quantization import QuantMode

MODES = [QuantMode(bits) for bits in (6, 14, 22)]


def smoothed(mode, dtype="float32"):
    mlp, x = GatedMLP(40, 150, "silu", dtype=dtype), torch.randn(16, 40).to(getattr(torch, dtype))
    layer = glulam.quantize_model(mlp, mode, [x])
    assert relative_error(layer(x), mlp(x)) < 0.06
    layer.proj.smoother.value = 1 + torch.rand(1, 150)
    return layer, x


def test_the_input_is_divided_by_the_smoother_before_it_is_rounded():
    layer = RowLinear(2, 1, False, quant_mode=QuantMode.use_smooth_quant(per_channel=True))
    layer.weight.value = torch.tensor([[1, 10]], dtype=torch.int8)
    layer.weights_scaling_factor.value, layer.activation_scaling_factor.value = [[1.0]], 0.5
    assert layer(torch.tensor([1000.0, 1.1])).item() == 63.5 + 10
    layer.smoother.value = [[100.0, 0.25]]
    assert layer(torch.tensor([1000.0, 1.1])).item() == 10 + 45


@pytest.mark.parametrize(("backend", "dtype"), runs(("float16",)))
@pytest.mark.parametrize("mode", MODES)
def test_each_backend(backend, dtype, mode):
    layer, x = smoothed(mode, dtype)
    assert relative_error(engine_for(layer, backend)(x), layer(x)) < 0.015


@pytest.mark.parametrize("mode", MODES)
def test_it_builds_on_tensorrt_and_is_saved_at_any_tp_size(mode, tmp_path):
    layer, _ = smoothed(mode)
    assert "int8" in glulam.build(layer, backend="tensorrt").explain()
    glulam.save_checkpoint(layer, tmp_path, 2)
    assert_same_layer(loaded := glulam.load_mlp(tmp_path), layer)
    assert loaded.quant_mode == mode
    part = glulam.load_mlp(tmp_path, mapping=rank_of(4, 3))
    assert_same_layer(part, glulam.shard(layer, rank_of(4, 3)))


FEEDERS = {
    "attention.qkv": "input_layernorm.scale_to_int",
    "attention.dense": "attention.quantization_scaling_factor",
    "mlp.fc": "post_layernorm.scale_to_int",
    "mlp.gate": "post_layernorm.scale_to_int",
    "mlp.proj": "mlp.quantization_scaling_factor",
}


def write_as_upstream(model, folder, algo):
    """With the tensors of TensorRT-LLM's `get_tllm_linear_sq_weight`, and uneven smoothers."""
    glulam.save_checkpoint(model, folder)
    tensors, config = (
        load_file(folder / "rank0.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    for layer in range(model.config.num_hidden_layers):
        for linear, feeder in FEEDERS.items():
            start = f"transformer.layers.{layer}"
            path, is_row = f"{start}.{linear}", linear.endswith(("dense", "proj"))
            weight, to_codes, output = tensors[f"{path}.weight"], 20.0, 0.125
            if is_row:
                tensors[f"{path}.smoother"] = 2 ** (2 * torch.rand(1, weight.shape[1]))
                weight = weight * tensors[f"{path}.smoother"]
            by_row = "PER_CHANNEL" in algo or "qkv" in linear
            scale = weight.abs().amax(1 if by_row else (0, 1), True) / 127
            tensors[f"{path}.weight"] = (weight / scale).round().to(torch.int8)
            if "PER_TOKEN" not in algo:
                tensors[f"{path}.act_scale"], scale = (
                    torch.tensor([[output]]),
                    scale / to_codes / output,
                )
                tensors[f"{start}.{feeder}"] = torch.tensor([to_codes])
            elif not is_row:
                tensors[f"{start}.{feeder}"] = torch.ones(1)
            tensors[f"{path}.per_channel_scale"] = scale.view(1, -1)
    del config["producer"]
    config |= {"architecture": "LlamaForCausalLM", "quantization": {"quant_algo": algo}}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "rank0.safetensors")


@pytest.mark.parametrize(
    "kind",
    ["PER_TENSOR", "PER_CHANNEL_PER_TENSOR", "PER_TENSOR_PER_TOKEN", "PER_CHANNEL_PER_TOKEN"],
)
def test_tensorrt_llms_own_checkpoints(kind, tmp_path):
    exact = glulam.load_model(family_model())
    write_as_upstream(exact, tmp_path, f"W8A8_SQ_{kind}_PLUGIN")
    model = glulam.load_model(tmp_path)
    mlp, x = model.transformer.layers[1].mlp, torch.randn(8, exact.config.hidden_size)
    assert mlp.fc.scheme.static == ("TOKEN" not in kind)
    assert relative_error(mlp(x), exact.transformer.layers[1].mlp(x)) < 0.1
    assert relative_error(model(token_ids()), exact(token_ids())) < 0.15
    assert_same_layer(glulam.load_mlp(tmp_path, 1), mlp)
    glulam.save_checkpoint(model, tmp_path / "saved", 2)
    assert_same_layer(glulam.load_model(tmp_path / "saved"), model)


def test_a_static_scale_that_is_missing_is_named(tmp_path):
    write_as_upstream(glulam.load_model(family_model()), tmp_path, "W8A8_SQ_PER_TENSOR_PLUGIN")
    edit_tensors(
        tmp_path, {"transformer.layers.0.post_layernorm.scale_to_int": None}, "rank0.safetensors"
    )
    with pytest.raises(CheckpointError, match=r"post_layernorm\.scale_to_int is missing"):
        glulam.load_mlp(tmp_path)
