"""Whole models from quantized Hugging Face checkpoints, with no code or scale changed."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import oracle
from support.families import family_model, their_logits, token_ids
from support.models import (
    assert_same_layer,
    compress_and_save,
    decoded,
    edit_config,
    edit_tensors,
    rank_of,
)

import glulam
from glulam.errors import CheckpointError
from glulam.quantization import SCHEMES

SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
ATTENTION = "model.layers.1.self_attn"
INT8_ROWS = {
    "targets": ["Linear"],
    "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
}


def assert_loads(folder, theirs, scheme):
    """`theirs` has the values that the codes stand for. The model must also shard and save."""
    ours = glulam.load_model(folder)
    layer, other = ours.transformer.layers[1], theirs.model.layers[1].self_attn
    assert {x.scheme.name for x in layer.modules() if hasattr(x, "scheme")} == {scheme}
    assert (ours.lm_head.scheme, ours.config.quantization.scheme.name) == (None, scheme)
    parts = [x.weight for name, x in other.named_children() if name[0] in "qkv" and "proj" in name]
    assert torch.equal(decoded(layer.attention.qkv), torch.cat(parts))
    assert torch.equal(decoded(layer.attention.dense), other.o_proj.weight)
    assert_same_layer(layer.mlp, glulam.load_mlp(folder, 1))
    assert oracle.relative_error(ours(token_ids()), their_logits(theirs, token_ids())) < 0.2
    glulam.save_checkpoint(ours, folder / "saved", 2)
    assert_same_layer(glulam.load_model(folder / "saved"), ours)
    for mapping in (rank_of(2, 1), rank_of(4, 0), rank_of(4, 3)):
        for source in (folder, folder / "saved"):
            assert_same_layer(
                glulam.load_model(source, mapping=mapping), glulam.shard(ours, mapping)
            )
    return ours


def write(folder, scheme, settings, variant="llama", scale="weight_scale", **changes):
    """Quantize each linear apart, as other programs do. Gives the model with decoded weights."""
    theirs, format, tensors = family_model(variant, **SIZES | changes), SCHEMES[scheme].weight, {}
    theirs.save_pretrained(folder)
    for path, linear in theirs.named_modules():
        if path.endswith("_proj"):
            scales = format.scale_for(linear.weight)
            codes = format.encode(linear.weight, scales)
            tensors |= {f"{path}.weight": codes, f"{path}.{scale}": scales}
            if SCHEMES[scheme].static:
                tensors[f"{path}.input_scale"] = torch.tensor(0.06 if "k_proj" in path else 0.05)
            linear.weight.data = format.decode(codes, scales)
    edit_tensors(folder, tensors)
    edit_config(folder, quantization_config=settings)
    return theirs


@pytest.mark.parametrize("variant", ["qwen2", "phi3"])
@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("fp8", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("fp8_block", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("mxfp8", {"quant_method": "mxfp8"}),
        ("fp8_rowwise", {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
        ("int8_weight_only", {"config_groups": {"all": INT8_ROWS}}),
    ],
)
def test_each_format(variant, scheme, settings, tmp_path):
    assert_loads(tmp_path, write(tmp_path, scheme, settings, variant), scheme)


def test_blocks_that_end_inside_the_keys(tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576}
    theirs = write(tmp_path, "fp8_block", settings, scale="weight_scale_inv", **sizes)
    assert_loads(tmp_path, theirs, "fp8_block")


@pytest.fixture
def per_tensor(tmp_path):
    theirs = write(tmp_path, "fp8", None)
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "FP8"}})
    )
    return theirs


def test_three_scales_are_kept_row_by_row(per_tensor, tmp_path):
    qkv = assert_loads(tmp_path, per_tensor, "fp8").transformer.layers[1].attention.qkv
    assert len(qkv.weights_scaling_factor.unique()) == 3
    assert qkv.activation_scaling_factor == torch.tensor(0.06)
    edit_tensors(tmp_path, {f"{ATTENTION}.{x}_proj.weight_scale": torch.tensor(0.5) for x in "qkv"})
    qkv = glulam.load_model(tmp_path).transformer.layers[1].attention.qkv
    assert qkv.scheme == SCHEMES["fp8"]


@pytest.mark.parametrize("backend", ["torch", "triton", "tensorrt"])
def test_the_backends_take_row_scales_with_a_static_input(backend, per_tensor, tmp_path, device):
    pytest.importorskip({"tensorrt": "tensorrt_rtx"}.get(backend, backend))
    qkv = glulam.load_model(tmp_path, "float16").transformer.layers[1].attention.qkv.to(device)
    engine = glulam.build(qkv, backend=backend)
    if backend == "triton":
        assert "Triton matmul" in engine.explain()
    if device.type == "cuda" or backend == "torch":
        x = torch.randn(8, 256, dtype=torch.float16, device=device)
        assert oracle.relative_error(engine(x), qkv(x)) < 5e-3


def test_q_k_and_v_need_one_scheme_and_good_scales(per_tensor, tmp_path):
    edit_tensors(tmp_path, {f"{ATTENTION}.k_proj.weight_scale": torch.tensor(0.0)})
    with pytest.raises(CheckpointError, match=r"k_proj\.weight_scale.* finite and positive"):
        glulam.load_model(tmp_path)
    floats = {"weight": torch.ones(128, 256), "weight_scale": None, "input_scale": None}
    edit_tensors(tmp_path, {f"{ATTENTION}.k_proj.{name}": x for name, x in floats.items()})
    settings = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["k_proj"]}
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(CheckpointError, match="need one scheme, but are in fp8, floats, fp8"):
        glulam.load_model(tmp_path)


@pytest.mark.parametrize(
    ("groups", "format", "scheme"),
    [
        ({"FP8": ["Linear"]}, None, "fp8"),
        ({"FP8_DYNAMIC": ["Linear"]}, None, "fp8_rowwise"),
        ({"FP8_BLOCK": ["Linear"]}, None, "fp8_block"),
        ({"MXFP8": ["Linear"]}, None, "mxfp8"),
        ({"W8A8": ["Linear"]}, None, "int8"),
        ({"all": INT8_ROWS}, "pack-quantized", "int8_weight_only"),
    ],
)
def test_compressed_tensors_own_files(groups, format, scheme, tmp_path):
    theirs = family_model(**SIZES)
    compress_and_save(theirs, tmp_path, groups, format=format)
    plain = family_model(**SIZES)
    plain.load_state_dict(theirs.state_dict(), strict=False)
    qkv = assert_loads(tmp_path, plain, scheme).transformer.layers[1].attention.qkv
    if format is None:
        codes = load_file(tmp_path / "model.safetensors")[f"{ATTENTION}.v_proj.weight"]
        assert torch.equal(qkv.weight[-128:].float(), codes.float())
