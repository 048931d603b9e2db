"""`accelerate` on the models that have blocks of experts."""

import copy

import pytest
import torch
from support import oracle
from support.families import SPARSE, family_model, their_blocks, their_logits, token_ids
from support.models import assert_same_layer
from support.ranks import on_shared_ranks

import glulam
from glulam import accelerate
from glulam.errors import ArgumentError, CheckpointError
from glulam.hf.hosts import mlps_of
from glulam.hf.quality import quantize_and_compare
from glulam.layers import MOE


@pytest.mark.parametrize("variant", SPARSE)
def test_a_family_keeps_its_logits_and_saves_its_blocks(variant, tmp_path):
    model, ids, x = family_model(variant), token_ids(), torch.randn(1, 9, 64)
    expected, results = their_logits(model, ids), [block(x) for block in their_blocks(model)]
    count = sum(weight.numel() for weight in model.state_dict().values())
    accelerate(model)
    assert any(isinstance(module, MOE) for module in model.modules())
    assert sum(weight.numel() for weight in model.state_dict().values()) == count
    torch.testing.assert_close(their_logits(model, ids), expected, atol=1e-4, rtol=0)
    glulam.save_checkpoint(model, tmp_path, tp_size=2)
    for layer, y in enumerate(results):
        torch.testing.assert_close(glulam.load_mlp(tmp_path, layer)(x), y, atol=1e-5, rtol=0)


@pytest.mark.parametrize("variant", ["deepseek-v3", "llama4"])
def test_engines_generate_the_same_tokens(variant, device):
    model, ids = family_model(variant).to(device), token_ids(1, 5).to(device)
    expected = model.generate(ids, max_new_tokens=6, do_sample=False)
    accelerate(model, backend="torch" if device.type == "cpu" else None)
    assert mlps_of(model)[1].module.engine is not None
    assert torch.equal(model.generate(ids, max_new_tokens=6, do_sample=False), expected)


def test_a_block_that_counts_its_experts_is_not_taken_for_their_linear():
    model, x = family_model("llama4"), torch.randn(1, 9, 64)
    expected = their_blocks(model)[1](x)
    assert 0 < oracle.relative_error(their_blocks(accelerate(model, "int8"))[1](x), expected) < 0.06


def test_a_model_in_bfloat16_passes_the_check_despite_near_ties():
    model = family_model("qwen3-moe", num_experts=64, num_experts_per_tok=8).bfloat16()
    x = torch.randn(1, 64, 64, dtype=torch.bfloat16)
    expected = their_blocks(model)[0](x)
    errors = map(oracle.relative_error, their_blocks(accelerate(model))[0](x)[0], expected[0])
    assert sorted(errors)[32] < 0.02


def test_each_expert_is_calibrated_on_its_own_tokens():
    model, ids = family_model("qwen2-moe", decoder_sparse_step=1), token_ids(4)
    expected = glulam.quantize_model(
        glulam.load_model(model), "fp8", [ids], exclude=["attention", "shared_expert"]
    )
    accelerate(model, "fp8", iter([ids]), exclude=["shared_expert"])
    for theirs, ours in zip(model.model.layers, expected.transformer.layers, strict=True):
        torch.testing.assert_close(theirs.mlp.mlp.state_dict(), ours.mlp.state_dict())
        assert len(ours.mlp.proj.activation_scaling_factor.unique()) == 6


def test_the_quality_of_a_scheme_is_measured_on_each_block():
    model = family_model("granite-moe-shared")
    expected = glulam.quantize_model(glulam.load_mlp(model, 1), "int8")
    quality = quantize_and_compare(model, "int8", [{"input_ids": token_ids()}], None)
    assert_same_layer(model.model.layers[1].block_sparse_moe.mlp, expected)
    assert len(quality.errors) == 2
    assert all(0 < error < 0.05 for error in quality.errors.values())


def test_what_would_be_lost_is_refused():
    model, ids = family_model("mixtral"), token_ids()
    model(ids, output_router_logits=True)  # which leaves transformers' own hooks behind
    changed = copy.deepcopy(model)
    changed.model.layers[1].mlp.experts.act_fn = torch.nn.ReLU()
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp differs by"):
        accelerate(changed)
    assert hasattr(changed.model.layers[0].mlp, "experts")
    hook = model.model.layers[1].mlp.gate.register_forward_hook(lambda *args: None)
    with hook, pytest.raises(CheckpointError, match="gate has a hook"):
        accelerate(model)
    old = model.model.layers[0].mlp.experts.down_proj
    accelerate(model)
    with pytest.raises(ArgumentError, match="output_router_logits"):
        model(ids, output_router_logits=True)
    with pytest.raises(ArgumentError, match="has replaced this weight"):
        old.data.zero_()
    with pytest.raises(ArgumentError, match="accelerated already"):
        accelerate(model)


def logits_on_a_rank(ids):
    mappings = (glulam.Mapping(2, glulam.mpi_rank(), tp_size=2, moe_ep_size=n) for n in (1, 2))
    return [their_logits(accelerate(family_model("deepseek-v3"), mapping=x), ids) for x in mappings]


@pytest.mark.mpi
def test_two_ranks_divided_either_way():
    ids = token_ids()
    expected = their_logits(family_model("deepseek-v3"), ids)
    for results in on_shared_ranks(logits_on_a_rank, 2, ids):
        torch.testing.assert_close(results, [expected] * 2, atol=1e-4, rtol=0)
