"""Blocks of experts in the 8-bit formats, as transformers and compressed-tensors write them."""

import pytest
import torch
from safetensors.torch import load_file
from support import oracle
from support.families import family_model, their_blocks, token_ids
from support.models import assert_same_layer, compress_and_save, decoded, edit_config, edit_tensors

import glulam
from glulam import Mapping, load_mlp
from glulam.dtypes import FP8
from glulam.errors import CheckpointError
from glulam.quantization import SCHEMES

transformers = pytest.importorskip("transformers")
BLOCK = "model.layers.1.mlp"
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 128, "moe_intermediate_size": 128}
FUSED = "gate_up_proj", "down_proj"
FLOATS = ["lm_head", "shared_expert_gate"]
DIVISIONS = [Mapping(2, 1, tp_size=2), Mapping(4, 3, tp_size=4, moe_ep_size=2)]


def assert_loads(folder, scheme, fc, proj):
    """`fc` and `proj` are the values that the experts' codes stand for."""
    block = load_mlp(folder, 1)
    assert {linear.scheme.name for linear in (block.fc, block.proj)} == {scheme}
    for ours, theirs in ((block.fc, fc), (block.proj, proj)):
        assert ours.weight.itemsize == 1
        actual = torch.stack([*map(decoded, ours.experts())])
        assert torch.equal(actual.to(theirs.dtype), theirs)
    model = glulam.load_model(folder)
    assert_same_layer(model.transformer.layers[1].mlp, block)
    glulam.save_checkpoint(model, folder / "whole", tp_size=2)
    glulam.save_checkpoint(block, folder / "block", tp_size=2, moe_ep_size=2)
    assert torch.equal(glulam.load_model(folder / "whole")(token_ids()), model(token_ids()))
    for mapping in DIVISIONS:
        part = glulam.shard(block, mapping)
        for source, layer in ((folder, 1), (folder / "whole", 1), (folder / "block", 0)):
            assert_same_layer(load_mlp(source, layer, mapping=mapping), part)
    return block


@pytest.mark.parametrize(
    ("variant", "settings", "scheme", "original"),
    [
        ("glm4-moe", {}, "fp8_block", True),
        ("minimax-m2", {"scale_fmt": "ue8m0"}, "fp8_block", False),
        ("qwen2-moe", {"scale_fmt": "ue8m0", "weight_block_size": (1, 32)}, "mxfp8", True),
        ("granite-moe", {}, "fp8_block", True),
        ("olmoe", {"weight_block_size": None}, "fp8_rowwise", True),
        ("olmoe", {"weight_block_size": None, "activation_scheme": "static"}, "fp8", False),
    ],
)
def test_what_transformers_quantizes(variant, settings, scheme, original, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *a, **k: None)
    model, x = family_model(variant, **WIDE), torch.randn(1, 16, 256)
    model.save_pretrained(tmp_path / "floats")
    config = transformers.FineGrainedFP8Config(modules_to_not_convert=FLOATS, **settings)
    quantized = type(model).from_pretrained(tmp_path / "floats", quantization_config=config)
    for scale in (x for name, x in quantized.named_parameters() if "activation_scale" in name):
        scale.data.fill_(0.5)  # at which no input is clipped
    quantized.save_pretrained(tmp_path, save_original_format=original)
    layer = quantized.model.layers[1]
    experts = getattr(layer, "mlp", None) or layer.block_sparse_moe
    block = assert_loads(tmp_path, scheme, *(values(experts.experts, name) for name in FUSED))
    assert oracle.relative_error(block(x), their_blocks(model)[1](x).detach()) < 0.08


def values(experts, name):
    codes, scales = getattr(experts, name).float(), getattr(experts, f"{name}_scale_inv").float()
    tiles = codes.unflatten(2, (scales.shape[2], -1)).unflatten(1, (scales.shape[1], -1))
    return (tiles * scales[:, :, None, :, None]).view_as(codes).detach()


@pytest.mark.parametrize(
    ("preset", "scheme"),
    [
        ("FP8", "fp8"),
        ("FP8_DYNAMIC", "fp8_rowwise"),
        ("FP8_BLOCK", "fp8_block"),
        ("MXFP8", "mxfp8"),
        ("W8A8", "int8"),
        ({"weights": {"num_bits": 8, "type": "int", "strategy": "channel"}}, "int8_weight_only"),
    ],
)
def test_what_compressed_tensors_quantizes(preset, scheme, tmp_path):
    """It takes only linears, so the experts are taken apart first, as its users' tools do."""
    model = family_model("glm4-moe", **WIDE).bfloat16()
    host, dense = model.model.layers[1].mlp, type(model.model.layers[0].mlp)
    fused, host.experts = host.experts, torch.nn.ModuleList()
    for packed, down in zip(fused.gate_up_proj.detach(), fused.down_proj.detach(), strict=True):
        host.experts.append(expert := dense(model.config))
        for linear, weight in zip(expert.children(), (*packed.chunk(2), down), strict=False):
            linear.weight.data = weight.clone()
    targets = [r"re:.*mlp\..*_proj$"]
    groups = {preset: targets} if isinstance(preset, str) else {"g": preset | {"targets": targets}}
    compress_and_save(model, tmp_path, groups, save_original_format=False)
    fc = torch.stack([torch.cat([x.gate_proj.weight, x.up_proj.weight]) for x in host.experts])
    proj = torch.stack([expert.down_proj.weight for expert in host.experts])
    block = assert_loads(tmp_path, scheme, fc, proj)
    assert {linear.scheme.name for linear in block.named_linears().values()} == {scheme}


def test_blocks_with_scales_for_each_expert_as_minimax_publishes_them(tmp_path):
    family_model("minimax-m2", **WIDE | {"intermediate_size": 192}).save_pretrained(tmp_path)
    format, changes, exact = SCHEMES["fp8_block"].weight, {}, {}
    for name, weight in load_file(tmp_path / "model.safetensors").items():
        if ".experts." in name or "_proj" in name:
            changes[f"{name}_scale_inv"] = scale = format.scale_for(weight)
            changes[name] = format.encode(weight, scale)
            exact[name] = format.decode(changes[name], scale)
    edit_tensors(tmp_path, changes)
    settings = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
    edit_config(tmp_path, quantization_config=settings | {"modules_to_not_convert": ["gate"]})
    names = [f"model.layers.1.block_sparse_moe.experts.{e}.w{{}}.weight" for e in range(6)]
    w1, w2, w3 = (torch.stack([exact[name.format(n)] for name in names]) for n in (1, 2, 3))
    assert_loads(tmp_path, "fp8_block", torch.cat([w1, w3], 1), w2)


def in_fp8(folder, names):
    """Quantize these tensors of the block with one scale each, under ModelOpt's names."""
    stored, changes = load_file(folder / "model.safetensors"), {}
    for name, start in names.items():
        scale = stored[name].abs().max() / 448
        changes[name], changes[f"{start}weight_scale"] = (stored[name] / scale).to(FP8), scale
        changes[f"{start}input_scale"] = torch.tensor(0.05)
    edit_tensors(folder, changes)
    settings = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["self_attn"]}
    edit_config(folder, quantization_config=settings)


def test_transposed_experts_that_share_one_scale(tmp_path):
    model, x = family_model("llama4"), torch.randn(1, 16, 64)
    model.save_pretrained(tmp_path)
    names = [f"model.layers.1.feed_forward.experts.{name}" for name in FUSED]
    in_fp8(tmp_path, {name: f"{name}_" for name in names})
    block = load_mlp(tmp_path, 1)
    assert block.fc.scheme.name == "fp8"
    assert oracle.relative_error(block(x), their_blocks(model)[1](x).detach()) < 0.06


@pytest.mark.parametrize(
    ("path", "message"),
    [("experts.3.down_proj", r"3\.down_proj is not stored as"), ("gate", "must be in floats")],
)
def test_one_quantized_expert_or_a_quantized_router_is_refused(path, message, tmp_path):
    family_model("olmoe").save_pretrained(tmp_path)
    in_fp8(tmp_path, {f"{BLOCK}.{path}.weight": f"{BLOCK}.{path}."})
    with pytest.raises(CheckpointError, match=message):
        load_mlp(tmp_path, 1)
