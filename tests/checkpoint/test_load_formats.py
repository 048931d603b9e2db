"""Quantized Hugging Face checkpoints: compressed-tensors' own files, and ours for the rest."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import oracle
from support.models import (
    assert_same_layer,
    compress_and_save,
    decoded,
    edit_config,
    edit_tensors,
    rank_of,
    small_model,
    write_llama,
)

import glulam
from glulam.checkpoint import load_mlp
from glulam.dtypes import FP8
from glulam.errors import CheckpointError

BLOCK = "model.layers.0.mlp"
NAMES = {"fc": "gate_proj", "gate": "up_proj", "proj": "down_proj"}
INT8_ROWS = {"num_bits": 8, "type": "int", "strategy": "channel"}
PRESETS = {
    "FP8": "fp8",
    "FP8_DYNAMIC": "fp8_rowwise",
    "FP8_BLOCK": "fp8_block",
    "MXFP8": "mxfp8",
    "W8A8": "int8",
}


def compress(folder, groups, model_type="llama", ignore=(), format=None, intermediate_size=384):
    """Have compressed-tensors quantize and write a model. Returns it with its weights decoded."""
    model = small_model(model_type, hidden_size=256, intermediate_size=intermediate_size).bfloat16()
    compress_and_save(model, folder, groups, ignore, format)
    return model


def assert_taken_as_it_is(folder, model, scheme):
    mlp, stored = load_mlp(folder), load_file(folder / "model.safetensors")
    assert mlp.dtype == torch.bfloat16
    for ours, theirs in NAMES.items():
        linear, path = getattr(mlp, ours), f"{BLOCK}.{theirs}"
        assert (linear.scheme.name, linear.weight.itemsize) == (scheme, 1)
        assert torch.equal(linear.weight.float(), stored[f"{path}.weight"].float())
        scale = linear.weights_scaling_factor.float()
        assert torch.equal(scale, stored[f"{path}.weight_scale"].float())
        assert oracle.relative_error(decoded(linear), model.get_submodule(path).weight) < 4e-3
    x = torch.randn(16, 256, dtype=torch.bfloat16)
    with torch.no_grad():  # compressed-tensors rounds the inputs too, with bfloat16 scales
        assert oracle.relative_error(mlp(x), model.get_submodule(BLOCK)(x)) < 0.06
    for rank in range(4):
        mapping = glulam.Mapping(4, rank, tp_size=4)
        assert_same_layer(load_mlp(folder, mapping=mapping), glulam.shard(mlp, mapping))


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors(preset, tmp_path):
    assert_taken_as_it_is(tmp_path, compress(tmp_path, {preset: ["Linear"]}), PRESETS[preset])


def test_compressed_tensors_with_int8_weights_alone(tmp_path):
    groups = {"group_0": {"targets": ["Linear"], "weights": INT8_ROWS}}
    model = compress(tmp_path, groups, format="int-quantized")
    assert_taken_as_it_is(tmp_path, model, "int8_weight_only")


@pytest.mark.parametrize("ffn", [384, 301])
def test_int8_codes_that_are_packed_into_words(ffn, tmp_path):
    groups = {"group_0": {"targets": ["Linear"], "weights": INT8_ROWS}}
    for format in ("int-quantized", "pack-quantized"):
        compress(tmp_path / format, groups, format=format, intermediate_size=ffn)
    for mapping in (None, rank_of(3, 1), rank_of(3, 2)):
        packed = load_mlp(tmp_path / "pack-quantized", mapping=mapping)
        assert_same_layer(packed, load_mlp(tmp_path / "int-quantized", mapping=mapping))
    edit_tensors(tmp_path / "pack-quantized", {f"{BLOCK}.up_proj.weight_shape": torch.tensor([9])})
    with pytest.raises(CheckpointError, match="does not hold the 8-bit codes"):
        load_mlp(tmp_path / "pack-quantized")


def test_compressed_tensors_with_one_scale_and_dynamic_inputs(tmp_path):
    inputs = {"type": "float", "strategy": "token", "dynamic": True}
    weights = {"type": "float", "strategy": "tensor"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    model, mlp = compress(tmp_path, {"group_0": group}), load_mlp(tmp_path)
    assert mlp.fc.scheme.name == "fp8_rowwise"
    assert (
        oracle.relative_error(decoded(mlp.fc), model.get_submodule(BLOCK).gate_proj.weight) < 4e-3
    )


@pytest.mark.parametrize("targets", [("re:.*mlp.*", "re:.*_proj"), ("Linear", "Linear")])
def test_the_group_that_wins_is_the_one_that_compressed_tensors_takes(targets, tmp_path):
    inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
    groups = {
        "group_0": {"targets": [targets[0]], "weights": INT8_ROWS, "input_activations": inputs},
        "group_1": {"targets": [targets[1]], "weights": INT8_ROWS},
    }
    theirs = compress(tmp_path, groups, format="int-quantized").get_submodule(BLOCK).gate_proj
    edit_config(tmp_path, quantization_config={"config_groups": groups})
    assert theirs.quantization_scheme.input_activations is None
    assert load_mlp(tmp_path).fc.scheme.name == "int8_weight_only"


@pytest.mark.parametrize(
    ("on_disk", "in_memory"),
    [
        ("language_model.model", "model.language_model"),  # Gemma 3 and Mistral 3
        ("model", "model.language_model"),  # Qwen2-VL
        ("model.language_model", "language_model.model"),
        ("model.language_model", "model"),
    ],
)
@pytest.mark.parametrize("spelling", ["{}.layers.{}.mlp.{}", r"re:{}\.layers\.{}\.mlp\.{}"])
def test_a_config_names_the_text_model_as_it_is_in_memory(on_disk, in_memory, spelling, tmp_path):
    targets = [spelling.format(in_memory, n, name) for n in (0, 1) for name in NAMES.values()]
    compress(tmp_path, {"FP8_DYNAMIC": ["re:.*mlp.*proj"]}, ignore=[f"{BLOCK}.down_proj"])
    expected, stored = load_mlp(tmp_path), load_file(tmp_path / "model.safetensors")
    save_file(
        {on_disk + name.removeprefix("model"): x for name, x in stored.items() if "mlp" in name},
        tmp_path / "model.safetensors",
    )
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    for group in settings["config_groups"].values():
        group["targets"] = targets
    edit_config(tmp_path, quantization_config=settings | {"ignore": [targets[2]]})
    assert_same_layer(load_mlp(tmp_path), expected)
    assert (expected.fc.scheme.name, expected.proj.scheme) == ("fp8_rowwise", None)


def test_compressed_tensors_with_several_groups_and_ignored_layers(tmp_path):
    groups = {"FP8_DYNAMIC": ["re:.*(gate|up)_proj"], "W8A8": ["re:.*down_proj"]}
    compress(tmp_path, groups | {"W4A16": ["re:.*q_proj"]}, ignore=["re:.*layers.1.*down_proj"])
    first, second = load_mlp(tmp_path, 0), load_mlp(tmp_path, 1)
    assert (first.gate.scheme.name, first.proj.scheme.name) == ("fp8_rowwise", "int8")
    assert (second.gate.scheme.name, second.proj.scheme) == ("fp8_rowwise", None)


@pytest.mark.parametrize("preset", ["FP8", "FP8_BLOCK", "W8A8"])
def test_a_quantized_packed_weight_is_divided_half_by_half(preset, tmp_path):
    model = compress(tmp_path, {preset: ["Linear"]}, "phi3")
    weight = model.get_submodule(BLOCK).gate_up_proj.weight.unflatten(0, (2, 3, 128))
    part = load_mlp(tmp_path, mapping=glulam.Mapping(3, 1, tp_size=3))
    assert oracle.relative_error(decoded(part.fc), weight[:, 1].flatten(0, 1)) < 4e-3


@pytest.mark.parametrize(
    ("preset", "message"),
    [("W4A8", "4-bit int.*inputs: dynamic 8-bit"), ("W8A16", "8-bit int per group of 128")],
)
def test_compressed_tensors_that_are_refused(preset, message, tmp_path):
    compress(tmp_path, {preset: ["re:.*mlp.*proj"]})
    with pytest.raises(CheckpointError, match=message):
        load_mlp(tmp_path)


# The config, the scheme, the name of the scale, and the rows and columns that share one.
OTHERS = {
    "deepseek": (
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        ("fp8_block", "weight_scale_inv", (128, 128)),
    ),
    "minimax": ({"quant_method": "mxfp8"}, ("mxfp8", "weight_scale_inv", (1, 32))),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, ("fp8", "weight_scale", None)),
    "modelopt rows": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        ("fp8_rowwise", "weight_scale", (1, 300)),
    ),
    "modelopt mx": (
        {"quant_method": "modelopt", "quant_algo": "MXFP8"},
        ("mxfp8", "weight_scale", (1, 32)),
    ),
    "deepseek v4": (
        {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
        ("fp8_block", "scale", (128, 128)),
    ),
    "mistral": ({"quant_method": "fp8"}, ("fp8_block", "qscale_weight", (128, 128))),
    "static": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        ("fp8", "weight_scale", None),
    ),
}


def write_quantized(folder, format):
    """Random codes and scales, with partial blocks. Returns the values that they stand for."""
    settings, (scheme, scale_name, block) = OTHERS[format]
    tensors = write_llama(folder, 160, 300, quantization_config=settings, torch_dtype="float16")
    changes, values = {}, {}
    for name, weight in tensors.items():
        (height, width), path = weight.shape, name.removesuffix(".weight")
        rows, columns = block or weight.shape
        exponents = torch.randint(-8, -2, (-(-height // rows), -(-width // columns)))
        as_bytes = scheme == "mxfp8" or "scale_fmt" in settings
        scale = (exponents + 127).byte() if as_bytes else exponents.exp2()
        changes[name] = torch.randn_like(weight).to(FP8)
        changes[f"{path}.{scale_name}"] = scale if block else scale.view(())
        if not block:
            changes[f"{path}.input_scale"] = torch.tensor(0.125)
        spread = torch.kron(exponents.exp2(), torch.ones(rows, columns))[:height, :width]
        values[path] = changes[name].float() * spread
    edit_tensors(folder, changes)
    return values


@pytest.mark.parametrize("format", OTHERS)
def test_the_other_formats(format, tmp_path):
    values, mlp = write_quantized(tmp_path, format), load_mlp(tmp_path)
    assert (mlp.dtype, mlp.proj.scheme.name) == (torch.float16, OTHERS[format][1][0])
    for ours, theirs in NAMES.items():
        assert torch.equal(decoded(getattr(mlp, ours)), values[f"{BLOCK}.{theirs}"])
    if mlp.proj.scheme.static:
        assert mlp.proj.activation_scaling_factor.tolist() == [0.125]
    for rank in range(4):
        mapping = glulam.Mapping(4, rank, tp_size=4)
        assert_same_layer(load_mlp(tmp_path, mapping=mapping), glulam.shard(mlp, mapping))


def test_modelopts_own_file(tmp_path):
    write_quantized(tmp_path, "modelopt")
    expected = load_mlp(tmp_path)
    edit_config(tmp_path, quantization_config=None)
    with pytest.raises(CheckpointError, match=r"is fp8, but the config's quantization \(none\)"):
        load_mlp(tmp_path)
    settings = {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_same_layer(load_mlp(tmp_path), expected)


def test_modelopts_mixed_precision(tmp_path):
    values = write_quantized(tmp_path, "modelopt")
    algos = {"gate_proj": "FP8", "up_proj": "FP8_PER_CHANNEL_PER_TOKEN"}
    layers = {f"{BLOCK}.{name}": {"quant_algo": algo} for name, algo in algos.items()}
    layers["model.layers.1.mlp.up_proj"] = {"quant_algo": "W4A8_AWQ", "group_size": 128}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_config(tmp_path, quantization_config=settings | {"quant_method": "modelopt"})
    gone = ["up_proj.input_scale", "down_proj.input_scale", "down_proj.weight_scale"]
    floats = {f"{BLOCK}.down_proj.weight": values[f"{BLOCK}.down_proj"]}
    edit_tensors(tmp_path, floats | {f"{BLOCK}.{name}": None for name in gone})
    mlp = load_mlp(tmp_path)
    assert (mlp.fc.scheme.name, mlp.gate.scheme.name) == ("fp8", "fp8_rowwise")
    assert torch.equal(decoded(mlp.gate), values[f"{BLOCK}.up_proj"])
    assert torch.equal(mlp.proj.weight, values[f"{BLOCK}.down_proj"])
    with pytest.raises(CheckpointError, match="up_proj has the quant_algo W4A8_AWQ"):
        load_mlp(tmp_path, 1)


def test_a_float_layer_must_be_one_that_the_config_leaves_out(tmp_path):
    settings = OTHERS["deepseek"][0]
    write_llama(tmp_path, quantization_config=settings | {"modules_to_not_convert": ["layers.0"]})
    assert load_mlp(tmp_path, 0).fc.scheme is None
    with pytest.raises(CheckpointError, match="weight_scale_inv is missing"):
        load_mlp(tmp_path, 1)


@pytest.mark.parametrize(
    ("format", "name", "value", "message"),
    [
        ("modelopt", "input_scale", None, "input_scale is missing"),
        ("modelopt", "weight_scale", None, "weight_scale is missing"),
        ("modelopt", "weight_scale", torch.tensor(torch.nan), "weight_scale must be finite"),
        ("modelopt", "input_scale", torch.tensor(0.0), "input_scale must be finite and positive"),
        ("modelopt", "weight_zero_point", torch.ones(1), "weight_zero_point"),
        ("deepseek", "weight_scale_inv", torch.ones(2, 3), r"\[2, 3\].*\[3, 2\]"),
        ("deepseek v4", "scale", torch.full((3, 2), 255).byte(), "scale must be finite"),
        ("deepseek", "weight_scale", torch.ones(3, 2), "does not explain.*weight_scale"),
        ("modelopt", "weight", torch.full((300, 160), torch.inf), "up_proj.weight, the weight"),
        ("minimax", "weight_scale_inv", torch.ones(300, 5), "is float32.*asks for uint8"),
    ],
)
def test_scales_that_are_refused(format, name, value, message, tmp_path):
    write_quantized(tmp_path, format)
    edit_tensors(tmp_path, {f"{BLOCK}.up_proj.{name}": value})
    with pytest.raises(CheckpointError, match=message):
        load_mlp(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "hqq", "bits": 4}, "'hqq' with 4-bit weights"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "'NVFP4_SVD'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"\[64, 64\]"),
        ({"quant_method": "fbgemm_fp8"}, "'fbgemm_fp8'"),
        (OTHERS["deepseek"][0] | {"activation_scheme": "static"}, "'static' with weight_block"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_formats_that_are_refused(settings, message, tmp_path):
    write_llama(tmp_path, quantization_config=settings)
    with pytest.raises(CheckpointError, match=message):
        load_mlp(tmp_path)
