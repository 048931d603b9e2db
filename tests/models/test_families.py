"""Each family's logits against transformers' own."""

import json
import re

import pytest
import torch
from support.families import LIMIT, VARIANTS, family_model, their_logits, token_ids
from support.models import assert_same_layer, from_hub
from support.ranks import on_shared_ranks

import glulam
from glulam.checkpoint.decoder_config import llama_config, settings_of
from glulam.checkpoint.decoders import DECODERS
from glulam.checkpoint.text import end_tokens


def assert_matches(ours, theirs, ids=None):
    ids = token_ids() if ids is None else ids
    torch.testing.assert_close(ours(ids), their_logits(theirs, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_model_matches_transformers(variant, tmp_path):
    theirs = family_model(variant)
    theirs.save_pretrained(tmp_path)
    ours = glulam.load_model(tmp_path)
    assert ours.config.model_type == theirs.config.model_type
    assert not any(layer.training for layer in ours.modules())
    for length in (1, LIMIT, LIMIT + 1, 3 * LIMIT):
        assert_matches(ours, theirs, token_ids(length=length))

    ids = token_ids(4)
    real = [slice(None), slice(7, None), slice(None, -3), slice(-4, None)]
    mask = torch.zeros_like(ids)
    for row, cut in enumerate(real):
        mask[row, cut] = 1
    padded = ours(ids, attention_mask=mask)
    for row, cut in enumerate(real):
        alone = their_logits(theirs, ids[row, cut][None])[0]
        torch.testing.assert_close(padded[row, cut], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_in_memory_matches_transformers(variant):
    theirs = family_model(variant)
    assert_matches(glulam.load_model(theirs), theirs)


def with_old_rotary_keys(config):
    """As transformers 4 wrote them."""
    new = config.pop("rope_parameters")
    if "full_attention" in new:
        config["rope_local_base_freq"] = new["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"], config["layer_types"] = 2, None
        new = new["full_attention"]
    if config["model_type"] == "phi3":
        new.pop("original_max_position_embeddings", None)
    config |= {key: new.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in new}
    kind = new.pop("rope_type").replace(
        "longrope", "su" if "phi3" in config.values() else "longrope"
    )
    return config | {"rope_scaling": None if kind == "default" else new | {"type": kind}}


@pytest.mark.parametrize("variant", [x for x in VARIANTS if re.search("llama|gemma3$|phi|glm", x)])
def test_the_older_rotary_keys(variant, tmp_path):
    theirs, path = family_model(variant), tmp_path / "config.json"
    theirs.save_pretrained(tmp_path)
    path.write_text(json.dumps(with_old_rotary_keys(json.loads(path.read_text()))))
    assert_matches(glulam.load_model(tmp_path), theirs)


@pytest.mark.parametrize(
    ("model_type", "given"),
    [
        *((model_type, {}) for model_type in DECODERS if model_type != "glm4_moe"),
        ("glm4_moe", {"head_dim": 128}),  # its own sizes leave an odd number of channels to turn
        ("qwen2_moe", {"use_sliding_window": True, "max_window_layers": 5}),
        ("qwen3_moe", {"use_sliding_window": True}),
        ("minimax_m2", {"rotary_dim": 64}),
        ("qwen2", {"use_sliding_window": True, "num_key_value_heads": None}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
        ("mistral", {"sliding_window": None}),
    ],
)
def test_a_key_that_is_left_out_has_transformers_default(model_type, given):
    transformers = pytest.importorskip("transformers")
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    full = transformers.AutoConfig.for_model(model_type, **given).to_dict()
    bare, full = (settings_of(x) for x in ({"model_type": model_type, **given}, full))
    assert (
        llama_config(bare, torch.float32).to_dict() == llama_config(full, torch.float32).to_dict()
    )
    assert end_tokens(bare) == end_tokens(full)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("mistral", {"sliding_window": None, "max_position_embeddings": 8192}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("qwen2", {"use_sliding_window": False}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    ],
)
def test_a_feature_that_is_turned_off(variant, changes, tmp_path):
    theirs = family_model(variant, **changes)
    theirs.save_pretrained(tmp_path)
    ours = glulam.load_model(tmp_path)
    assert_matches(ours, theirs)
    if variant in ("mistral", "qwen2"):
        assert ours.config.layer_options is None


def test_gemma_in_bfloat16_rounds_its_embedding_factor():
    theirs = family_model("gemma", hidden_size=96).bfloat16()
    assert glulam.load_model(theirs).config.embedding_multiplier == 9.8125


UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
DIVIDED = {
    "llama-biases": UNEVEN | {"intermediate_size": 50},
    "qwen3": UNEVEN,
    "gemma": {},
    "gemma2": {},
    "phi3-longrope": {"intermediate_size": 50},
    "olmo2": {},
    "glm4": UNEVEN,
    "gpt2": {"n_head": 3, "n_embd": 48},
    "glm4-moe": {},
    "minimax-m2": {},
    "gpt-oss": UNEVEN,
}


def on_ranks(root, ids):
    size = glulam.mpi_world_size()
    mapping, logits = glulam.Mapping(size, glulam.mpi_rank(), tp_size=size, moe_ep_size=2), {}
    for variant in DIVIDED:
        part = glulam.load_model(root / variant, mapping=mapping)
        glulam.save_checkpoint(part, root / f"{variant}-saved")
        logits[variant] = part(ids).detach()
    return logits


@pytest.mark.mpi
@pytest.mark.parametrize("size", [2, 4])
def test_uneven_heads_and_vocabulary_on_real_ranks(size, tmp_path):
    models, ids = {x: family_model(x, **changes) for x, changes in DIVIDED.items()}, token_ids()
    for variant, theirs in models.items():
        theirs.save_pretrained(tmp_path / variant)
        (tmp_path / variant / "tokenizer.json").write_text(variant)
    results = on_shared_ranks(on_ranks, size, tmp_path, ids)
    for variant, theirs in models.items():
        for logits in results:
            torch.testing.assert_close(
                logits[variant], their_logits(theirs, ids), atol=1e-4, rtol=0
            )
        joined = glulam.load_model(tmp_path / f"{variant}-saved")
        assert_same_layer(joined, glulam.load_model(theirs))
        assert joined.tokenizer_files == {"tokenizer.json": variant.encode()}


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "ends"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", [2]), ("openai-community/gpt2", [50256])],
)
def test_a_published_model(name, ends):
    ours = from_hub(glulam.load_model, name, "float32")
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = token_ids(1, 24, 5000)
    with torch.no_grad():
        torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=5e-4, rtol=0)
    assert ours.config.eos_token_id == ends
    assert ours.lm_head.weight is ours.transformer.vocab_embedding.weight
    assert ours.tokenizer_files.keys() & {"tokenizer.json", "vocab.json"} == {"tokenizer.json"}
