"""Blocks of experts, and models that have them, saved at one division and read at another."""

import pytest
import torch
from support.experts import block
from support.families import family_model, token_ids
from support.models import assert_same_layer, edit_config, edit_tensors

import glulam
from glulam import Mapping, load_mlp, save_checkpoint
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers import GatedMLP, Routing
from glulam.quantization import SCHEMES

ROUTING = Routing(score="sigmoid", corrected=True, groups=3, kept_groups=2, factor=2.5)
READERS = [
    Mapping(),
    Mapping(4, 3, tp_size=4, moe_ep_size=2),
    Mapping(4, 3, tp_size=4, moe_ep_size=4),
    Mapping(2, 1, tp_size=2),
]


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_blocks_and_mlps_are_read_back_at_any_division(scheme, tmp_path):
    options = {"use_shared_gate": True, "router_bias": True, "act_params": {"limit": None}}
    sparse = block(9, 2, 48, 160, "clamped_swiglu", 136, ROUTING, **options)
    layers, x = [GatedMLP(48, 72, "silu", bias=False), sparse], torch.randn(64, 48)
    if scheme:
        layers = [glulam.quantize_model(layer, scheme, [x]) for layer in layers]
    save_checkpoint(layers, tmp_path / "first", tp_size=4, moe_ep_size=2)
    save_checkpoint(tmp_path / "first", tmp_path / "second", tp_size=2, moe_ep_size=2)
    for index, layer in enumerate(layers):
        assert torch.equal(load_mlp(tmp_path / "second", index)(x), layer(x))
        for mapping in READERS:
            part = load_mlp(tmp_path / "first", index, mapping=mapping)
            assert_same_layer(part, glulam.shard(layer, mapping))


@pytest.mark.parametrize(
    ("variant", "scheme"), [("glm4-moe", "int8"), ("gpt-oss", "mxfp8"), ("qwen2-moe", "fp8")]
)
def test_a_whole_model_is_read_back_at_any_division(variant, scheme, tmp_path):
    ids = token_ids()
    model = glulam.quantize_model(glulam.load_model(family_model(variant)), scheme, [ids])
    assert model.transformer.layers[1].mlp.fc.scheme.name == scheme
    save_checkpoint(model, tmp_path, tp_size=4, moe_ep_size=2)
    assert torch.equal(glulam.load_model(tmp_path)(ids), model(ids))
    assert_same_layer(load_mlp(tmp_path, 1), model.transformer.layers[1].mlp)
    for mapping in READERS[1:]:
        assert_same_layer(
            glulam.load_model(tmp_path, mapping=mapping), glulam.shard(model, mapping)
        )


def test_each_rank_saves_its_part_and_then_needs_only_its_file(tmp_path):
    whole, ranks = block(), [Mapping(2, rank, tp_size=2, moe_ep_size=2) for rank in range(2)]
    for mapping in ranks:
        save_checkpoint(part := glulam.shard(whole, mapping), tmp_path)
    assert_same_layer(load_mlp(tmp_path), whole)
    (tmp_path / "rank0.safetensors").unlink()
    assert_same_layer(load_mlp(tmp_path, mapping=ranks[1]), part)
    with pytest.raises(ArgumentError, match="not of moe_ep_size=1"):
        save_checkpoint(part, tmp_path / "other", moe_ep_size=1)


def test_what_a_checkpoint_cannot_hold_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="has one moe"):
        save_checkpoint([block(), block(top_k=3)], tmp_path)
    with pytest.raises(ArgumentError, match="no sum over ranks"):
        save_checkpoint(block(use_all_reduce=False), tmp_path)
    with pytest.raises(ArgumentError, match="must be tp_size=3"):
        save_checkpoint(block(), tmp_path, tp_size=3, moe_ep_size=2)
    unlike = block(shared=32)
    unlike.shared_expert = glulam.layers.MLP(48, 32, "swiglu", False, layout="gate_first")
    with pytest.raises(ArgumentError, match="other experts' activation and layout"):
        save_checkpoint(unlike, tmp_path)
    hooked = block()
    hooked.router.register_forward_hook(lambda router, args, logits: -logits)
    with pytest.raises(ArgumentError, match="a hook"):
        save_checkpoint(hooked, tmp_path)
    model = glulam.load_model(family_model("mixtral"))
    model.transformer.layers[1].mlp.routing = Routing()
    with pytest.raises(ArgumentError, match=r"layers\.1\.mlp\.routing is"):
        save_checkpoint(model, tmp_path)


def test_damaged_files_are_refused(tmp_path):
    save_checkpoint(block(), tmp_path, tp_size=2)
    edit_tensors(
        tmp_path, {"transformer.layers.0.mlp.proj.bias": torch.ones(5, 48)}, "rank1.safetensors"
    )
    with pytest.raises(CheckpointError, match="the ranks disagree on bias"):
        load_mlp(tmp_path)
    edit_config(tmp_path, experts={"moe": {"num_experts": 5, "top_k": 6}})
    with pytest.raises(CheckpointError, match="6 of 5 experts"):
        load_mlp(tmp_path)
    edit_config(tmp_path, mapping={"tp_size": 2, "moe_ep_size": 3})
    with pytest.raises(CheckpointError, match="moe_ep_size must divide"):
        load_mlp(tmp_path)
