"""Each family's block of experts against transformers' own, and what must be refused."""

import re

import pytest
import torch
from safetensors.torch import load_file
from support.families import ONLY_BLOCKS, SPARSE, VARIANTS, family_model, their_blocks
from support.models import assert_same_layer, edit_config, edit_tensors

import glulam
from glulam import Mapping, load_mlp
from glulam.checkpoint.families import FAMILIES
from glulam.checkpoint.tensors import Stored
from glulam.errors import CheckpointError
from glulam.layers import MOE

BLOCK = "model.layers.1.mlp"
DIVISIONS = [
    Mapping(3, 2, tp_size=3),
    Mapping(4, 3, tp_size=4, moe_ep_size=4),
    Mapping(4, 1, tp_size=4, moe_ep_size=2),
]


def test_every_family_of_experts_has_a_variant():
    tested = {(VARIANTS | ONLY_BLOCKS)[variant][0] for variant in SPARSE} | {"llama4"}
    assert tested == {name for name, family in FAMILIES.items() if family.experts}


@pytest.mark.parametrize("variant", SPARSE)
@torch.no_grad()
def test_a_family_matches_transformers(variant, tmp_path):
    model, x = family_model(variant), torch.randn(1, 40, 64)
    model.save_pretrained(tmp_path / "original")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    for source in (tmp_path / "original", tmp_path / "fused", model):
        blocks = [load_mlp(source, layer) for layer in range(2)]
        for ours, theirs in zip(blocks, their_blocks(model), strict=True):
            torch.testing.assert_close(ours(x), theirs(x), atol=1e-5, rtol=0)
        layer = max(i for i, block in enumerate(blocks) if isinstance(block, MOE))
        for mapping in DIVISIONS:
            part = load_mlp(source, layer, mapping=mapping)
            assert_same_layer(part, glulam.shard(blocks[layer], mapping))


@pytest.mark.parametrize("model_type", [x for x in FAMILIES if FAMILIES[x].experts])
def test_a_key_that_is_left_out_has_transformers_default(model_type):
    transformers = pytest.importorskip("transformers")
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    given = {"num_experts_per_tok": 2} if model_type == "deepseek_v2" else {}  # which has none
    full = transformers.AutoConfig.for_model(model_type, **given).get_text_config().to_dict()
    full = {key: x for key, x in full.items() if x is not None}
    bare, full = (FAMILIES[model_type].block_config(x, 8, torch.float32) for x in (given, full))
    assert bare == full


@pytest.mark.parametrize("variant", ["olmoe", "granite-moe", "gpt-oss"])
def test_a_rank_reads_only_its_own_experts(variant, tmp_path, monkeypatch):
    family_model(variant).save_pretrained(tmp_path)
    copy, counts = Stored._copy, []

    def counting(stored, rows, columns):
        counts.append(len(rows) * len(columns))
        return copy(stored, rows, columns)

    monkeypatch.setattr(Stored, "_copy", counting)
    part = load_mlp(tmp_path, mapping=Mapping(3, 1, tp_size=3, moe_ep_size=3))
    assert len(part.fc.weight) == 2
    assert sum(counts) == sum(x.numel() for x in part.parameters())


def test_a_router_in_float32_does_not_widen_the_model(tmp_path):
    family_model("glm4-moe").bfloat16().save_pretrained(tmp_path)
    router = torch.randn(9, 64)
    edit_tensors(tmp_path, {f"{BLOCK}.gate.weight": router})
    for block in (load_mlp(tmp_path, 1), glulam.load_model(tmp_path).transformer.layers[1].mlp):
        assert block.dtype == torch.bfloat16
        assert torch.equal(block.router.weight, router)


def test_the_layer_that_guesses_further_tokens_is_skipped(tmp_path):
    family_model("glm4-moe", num_hidden_layers=3).save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=2)
    assert len(glulam.load_model(tmp_path).transformer.layers) == 2
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(CheckpointError, match=r"model\.layers\.2"):
        glulam.load_model(tmp_path)


@pytest.mark.parametrize("variant", ONLY_BLOCKS)
def test_a_whole_model_whose_attention_we_lack_points_to_accelerate(variant, tmp_path):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{ONLY_BLOCKS[variant][0]}"}}')
    with pytest.raises(CheckpointError, match=r"glulam\.accelerate"):
        glulam.load_model(tmp_path)


@pytest.mark.parametrize("load", [glulam.load_model, lambda folder: load_mlp(folder, 1)])
@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({}, {"experts.7.up_proj.weight": None}, "experts.7.up_proj.weight is missing"),
        ({}, {"experts.9.up_proj.weight": torch.ones(40, 64)}, "experts.9.up_proj.weight"),
        ({}, {"experts.2.up_proj.bias": torch.ones(40)}, "experts.2.up_proj.bias"),
        ({}, {"gate.e_score_correction_bias": None}, "e_score_correction_bias is missing"),
        ({}, {"gate.bias": torch.ones(9)}, "gate.bias"),
        ({"n_shared_experts": 0}, {}, "shared_experts"),
        ({"n_routed_experts": 12}, {}, "gate.weight has the shape [9, 64]"),
        ({"moe_intermediate_size": 20}, {}, "gate_proj.weight has the shape [40, 64]"),
        ({"n_group": 4}, {}, "3 of 9 experts cannot be chosen"),
        ({"num_experts_per_tok": "3"}, {}, "num_experts_per_tok"),
        ({"scoring_func": "softmax"}, {}, "scoring_func is 'softmax'"),
        ({"topk_method": "greedy"}, {}, "topk_method is 'greedy'"),
        ({"quantization_config": {"quant_method": "quark"}}, {}, "quant_method is 'quark'"),
    ],
)
def test_what_is_refused(load, settings, tensors, message, tmp_path):
    family_model("glm4-moe").save_pretrained(tmp_path)
    edit_config(tmp_path, **settings)
    edit_tensors(tmp_path, {f"{BLOCK}.{name}": x for name, x in tensors.items()})
    with pytest.raises(CheckpointError, match=re.escape(message)):
        load(tmp_path)


def test_a_fused_tensor_of_too_few_experts_is_refused(tmp_path):
    family_model("gpt-oss").save_pretrained(tmp_path)
    name = f"{BLOCK}.experts.down_proj"
    edit_tensors(tmp_path, {name: load_file(tmp_path / "model.safetensors")[name][:5].clone()})
    with pytest.raises(CheckpointError, match="the config has 6 experts"):
        load_mlp(tmp_path, 1)


def test_a_model_in_memory_that_was_changed_is_refused():
    model = family_model("mixtral")
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, y: 2 * y)
    with pytest.raises(CheckpointError, match="has a hook"):
        load_mlp(model)
    model = family_model("mixtral")
    model.config.num_experts_per_tok = 1
    for load in (load_mlp, glulam.load_model):
        with pytest.raises(CheckpointError, match="top_k is 2, where the config makes 1"):
            load(model)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("changes", [{"norm_topk_prob": None}, {"n_shared_experts": 0}], ids=str)
@torch.no_grad()
def test_a_part_that_is_turned_off(changes, tmp_path):
    model, x = family_model("deepseek-v3", **changes), torch.randn(1, 9, 64)
    model.save_pretrained(tmp_path)
    for source in (tmp_path, model):
        y = load_mlp(source, 1)(x)
        torch.testing.assert_close(y, their_blocks(model)[1](x), atol=1e-5, rtol=0)
