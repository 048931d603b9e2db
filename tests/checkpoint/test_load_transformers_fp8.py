"""FP8 checkpoints that transformers itself has quantized and written."""

import pytest
import torch
from safetensors.torch import load_file
from support import oracle
from support.models import (
    assert_same_layer,
    decoded,
    edit_config,
    edit_tensors,
    rank_of,
    small_model,
    their_mlps,
    write_llama,
)

import glulam
from glulam.checkpoint import load_mlp
from glulam.errors import CheckpointError

transformers = pytest.importorskip("transformers")
BLOCK = "model.layers.0.mlp"
SIZES = {"hidden_size": 256, "intermediate_size": 384}


@pytest.fixture
def quantize(tmp_path, monkeypatch):
    """Writes a model in FP8 to `tmp_path`. Only running it there would need a GPU."""
    pytest.importorskip("accelerate")
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *a, **k: None)

    def write(model, **settings):
        model.save_pretrained(tmp_path / "floats")
        config = transformers.FineGrainedFP8Config(**settings)
        quantized = type(model).from_pretrained(tmp_path / "floats", quantization_config=config)
        for name, parameter in quantized.named_parameters():
            if name.endswith("activation_scale"):
                parameter.data.fill_(0.5)  # at which no input is clipped
        quantized.save_pretrained(tmp_path)
        return model

    return write


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
@pytest.mark.parametrize(
    ("settings", "scheme"),
    [
        ({}, "fp8_block"),
        ({"scale_fmt": "ue8m0"}, "fp8_block"),
        ({"scale_fmt": "ue8m0", "weight_block_size": (1, 32)}, "mxfp8"),
        ({"weight_block_size": None}, "fp8_rowwise"),
        ({"weight_block_size": None, "scale_fmt": "ue8m0"}, "fp8_rowwise"),
        ({"weight_block_size": None, "activation_scheme": "static"}, "fp8"),
    ],
)
def test_each_kind_has_the_values_that_transformers_reads(
    model_type, settings, scheme, quantize, tmp_path
):
    model = quantize(small_model(model_type, **SIZES), **settings)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = their_mlps(type(model).from_pretrained(tmp_path, quantization_config=config))[0]
    mlp = load_mlp(tmp_path)
    assert {linear.scheme.name for linear in mlp.named_linears().values()} == {scheme}
    assert torch.equal(decoded(mlp.fc), next(theirs.children()).weight)
    assert torch.equal(decoded(mlp.proj), theirs.down_proj.weight)
    x = torch.randn(16, 256)
    assert oracle.relative_error(mlp(x), theirs(x).detach()) < 0.06
    for mapping in (rank_of(2, 1), rank_of(4, 0)):
        assert_same_layer(load_mlp(tmp_path, mapping=mapping), glulam.shard(mlp, mapping))


def test_ministrals_scalars(quantize, tmp_path):
    quantize(small_model("ministral3"), weight_block_size=None, activation_scheme="static")
    stored = load_file(tmp_path / "model.safetensors")
    scalars = {name: x.reshape(()).bfloat16() for name, x in stored.items() if "scale" in name}
    edit_tensors(tmp_path, scalars)
    edit_config(
        tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "Static"}
    )
    proj = load_mlp(tmp_path).proj
    assert proj.activation_scaling_factor.tolist() == [0.5]
    assert proj.weights_scaling_factor == scalars[f"{BLOCK}.down_proj.weight_scale_inv"]


def test_a_weight_with_partial_blocks_was_left_in_floats(quantize, tmp_path):
    model = quantize(small_model(hidden_size=160, intermediate_size=384))
    assert torch.equal(load_mlp(tmp_path).fc.weight, their_mlps(model)[0].gate_proj.weight)
    assert_same_layer(load_mlp(tmp_path), load_mlp(tmp_path / "floats"))


@pytest.mark.parametrize(("model_type", "fc_is_quantized"), [("t5", True), ("gpt2", False)])
def test_linears_that_it_never_converts(model_type, fc_is_quantized, quantize, tmp_path):
    quantize(small_model(model_type), weight_block_size=None)
    mlp = load_mlp(tmp_path)
    assert bool(mlp.fc.scheme) == fc_is_quantized
    assert_same_layer(mlp.proj, load_mlp(tmp_path / "floats").proj)


@pytest.mark.parametrize(
    "pattern",
    [
        r"model\.layers\.(0|2)\.mlp",
        r"model.layers.\d+",
        r".*\.0\..*_proj$",
        "model.layers.0.",
        "model.layers.[02]",
        "_proj",
        "model.lay",
        r"model\.layers\.1.*",
    ],
)
def test_modules_to_not_convert_means_what_it_does_there(pattern, tmp_path):
    from transformers.quantizers.quantizers_utils import should_convert_module

    settings = {"quant_method": "fp8", "modules_to_not_convert": [pattern]}
    write_llama(tmp_path, quantization_config=settings)
    if should_convert_module(f"{BLOCK}.up_proj", [pattern]):
        with pytest.raises(CheckpointError, match="weight_scale_inv is missing"):
            load_mlp(tmp_path)
    else:
        assert load_mlp(tmp_path).gate.scheme is None


def test_a_wildcard_that_is_no_expression(tmp_path):
    settings = {"quant_method": "fp8", "modules_to_not_convert": ["*.gate", "*.mlp"]}
    write_llama(tmp_path, quantization_config=settings)
    assert load_mlp(tmp_path).gate.scheme is None
