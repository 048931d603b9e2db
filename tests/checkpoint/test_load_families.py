"""Every family against transformers' own modules, and the checkpoints that must be refused."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support.models import (
    FFN,
    HIDDEN,
    assert_same_layer,
    edit_config,
    edit_tensors,
    small_model,
    their_mlps,
    write_llama,
)

import glulam
from glulam.checkpoint import load_mlp
from glulam.checkpoint.families import ACTIVATIONS, FAMILIES
from glulam.errors import ArgumentError, CheckpointError
from glulam.hf.pretrained import Pretrained

DOWN = "model.layers.0.mlp.down_proj"
SETTINGS = {
    "llama": {"mlp_bias": True},
    "glm4_moe": {"first_k_dense_replace": 2},
    "deepseek_v3": {"first_k_dense_replace": 2, "q_lora_rank": 8, "kv_lora_rank": 8},
    "qwen2_moe": {"mlp_only_layers": [0, 1]},
    "qwen3_moe": {"mlp_only_layers": [0, 1]},
}
DENSE = [name for name, family in FAMILIES.items() if not family.experts or name in SETTINGS]
MULTIMODAL = ("gemma3", "qwen2_vl", "qwen2_5_vl")


def assert_matches(folder, model):
    x = torch.randn(2, 5, HIDDEN)
    expected = their_mlps(model)
    assert expected
    for layer, theirs in enumerate(expected):
        torch.testing.assert_close(load_mlp(folder, layer)(x), theirs(x), atol=1e-5, rtol=1e-5)
    with pytest.raises(CheckpointError, match=f"no layer {len(expected)}"):
        load_mlp(folder, len(expected))


@pytest.mark.parametrize("model_type", [name for name in DENSE if name not in MULTIMODAL])
def test_a_family_matches_transformers(model_type, tmp_path):
    model = small_model(model_type, **SETTINGS.get(model_type, {}))
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_multimodal_model_gives_its_text_layers(model_type, tmp_path):
    transformers = pytest.importorskip("transformers")
    text = small_model(f"{model_type}_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"depth": 1, "num_hidden_layers": 1, "embed_dim": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, model.language_model)


@pytest.mark.parametrize("kind", ["gated-gelu", "gated-silu", "gelu"])
def test_t5s_variants(kind, tmp_path):
    model = small_model("t5", feed_forward_proj=kind, num_decoder_layers=1)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, dense_act_fn=None, is_gated_act=None)  # as in the published files
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    "model_type", ["gpt2", "olmo", "phi", "falcon", "gpt_neox", "gptj", "opt", "bloom", "whisper"]
)
def test_a_model_without_its_prefix(model_type, tmp_path):
    model = small_model(model_type).base_model
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, model)
    assert_same_layer(load_mlp(model, 1), load_mlp(tmp_path, 1))


@pytest.mark.parametrize(
    ("model_type", "settings", "published"),
    [
        ("vit", {}, "intermediate.dense"),
        ("dinov2", {"mlp_ratio": 2, "hidden_act": "relu"}, "mlp.fc1"),
        ("dinov2", {"use_swiglu_ffn": True}, "mlp.weights_in"),
    ],
)
def test_an_image_model_under_each_of_its_names(model_type, settings, published, tmp_path):
    base = small_model(model_type, **settings)
    auto = pytest.importorskip("transformers").AutoModelForImageClassification
    model = auto.from_config(base.config).eval()
    model.base_model.load_state_dict(base.state_dict(), strict=False)
    for saved, prefix in ((base, ""), (model, f"{model_type}.")):
        saved.save_pretrained(tmp_path)
        names = load_file(tmp_path / "model.safetensors")
        assert f"{prefix}encoder.layer.1.{published}.weight" in names
        assert_matches(tmp_path, base)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_matches(tmp_path, base)
    assert_matches(model, base)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("seed_oss", {"mlp_bias": True}),
        ("ernie4_5", {"use_bias": True}),
        ("olmo", {"mlp_bias": True}),  # which transformers does not read
        ("starcoder2", {"use_bias": False}),
        ("falcon", {"bias": True, "activation": "relu", "ffn_hidden_size": FFN}),
        ("gptj", {"n_inner": FFN, "activation_function": "silu"}),
        ("opt", {"enable_bias": False, "activation_function": "gelu"}),
        ("bloom", {"hidden_act": "relu", "slow_but_exact": True}),  # nor these
        ("whisper", {"encoder_layers": 1, "activation_function": "relu"}),
    ],
)
def test_a_familys_own_keys(model_type, settings, tmp_path):
    model = small_model(model_type, **settings)
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=model.config.num_hidden_layers)  # as published
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    "model_type",
    [
        "ernie4_5",
        "phi",
        "falcon",
        "gpt_neox",
        "gptj",
        "starcoder2",
        "opt",
        "bloom",
        "vit",
        "dinov2",
        "whisper",
    ],
)
def test_a_key_that_is_left_out_has_transformers_default(model_type, tmp_path):
    model = small_model(model_type)
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("model_type", ["vit", "dinov2", "whisper"])
def test_a_model_of_images_or_sound_is_not_given_a_text(model_type, tmp_path):
    write_llama(tmp_path, model_type=model_type)
    with pytest.raises(CheckpointError, match=f"a {model_type} model cannot be run on a text"):
        Pretrained(tmp_path)


def test_blooms_sum_without_a_bias_is_refused(tmp_path):
    model = small_model("bloom", slow_but_exact=True, pretraining_tp=2)
    model.save_pretrained(tmp_path)
    for act in (lambda: load_mlp(tmp_path), lambda: glulam.accelerate(model)):
        with pytest.raises(CheckpointError, match="slow_but_exact"):
            act()


def test_gemmas_gelu_is_the_tanh_form(tmp_path):
    write_llama(tmp_path, model_type="gemma", hidden_act="gelu")
    assert load_mlp(tmp_path).hidden_act == "gelu"
    edit_config(tmp_path, model_type="llama")
    assert load_mlp(tmp_path).hidden_act == "gelu_erf"
    edit_config(tmp_path, model_type="gemma2", hidden_activation="relu")
    assert load_mlp(tmp_path).hidden_act == "relu"


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activations_name_means_what_it_does_in_transformers(name):
    theirs = pytest.importorskip("transformers.activations").ACT2FN[name]
    x = torch.linspace(-6, 6, 101)
    torch.testing.assert_close(glulam.functional.ACT2FN[ACTIVATIONS[name]](x), theirs(x))


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gpt2"])
@pytest.mark.parametrize("ranks", [2, 5, 60])
def test_a_ranks_part_is_what_shard_gives(model_type, ranks, tmp_path):
    small_model(model_type).save_pretrained(tmp_path)
    for rank in (0, 1, ranks - 1):
        mapping = glulam.Mapping(ranks, rank, tp_size=ranks)
        part = load_mlp(tmp_path, 1, mapping=mapping)
        assert_same_layer(part, glulam.shard(load_mlp(tmp_path, 1), mapping))
        assert (part.tp_group, part.proj.mapping) == (list(range(ranks)), mapping)


def test_an_index_needs_only_the_layers_own_files(tmp_path):
    model = small_model()
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert_matches(tmp_path, model)
    homes = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in homes.items() if "layers.1.mlp" in name}
    assert len(needed) > 1
    expected = load_mlp(tmp_path, 1)
    for file in set(homes.values()) - needed:
        (tmp_path / file).unlink()
    assert_same_layer(load_mlp(tmp_path, 1), expected)
    with pytest.raises(CheckpointError, match=r"model-\d+-of-\d+.safetensors is missing"):
        load_mlp(tmp_path, 0)


def test_the_dtype_is_kept_unless_another_is_given(tmp_path):
    tensors = write_llama(tmp_path, dtype=torch.bfloat16)
    assert load_mlp(tmp_path).dtype == torch.bfloat16
    wide = load_mlp(str(tmp_path), dtype="float32")
    assert wide.proj.weight.dtype == torch.float32
    assert torch.equal(wide.proj.weight, tensors[f"{DOWN}.weight"].float())


def test_loading_draws_no_random_weights(tmp_path):
    write_llama(tmp_path)
    state = torch.get_rng_state()
    load_mlp(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda c: json.dumps(c).encode("utf-8-sig"),
        lambda c: json.dumps(c).encode("utf-16"),
        lambda c: json.dumps(c, indent=2).replace("\n", "\r\n").encode(),
        lambda c: json.dumps(c | {"note": "é", "limit": float("inf")}).encode(),
        lambda c: json.dumps({"model_type": "llava", "hidden_size": 7, "text_config": c}).encode(),
        lambda c: json.dumps(
            c | dict.fromkeys(["hidden_act", "mlp_bias", "text_config", "quantization_config"])
        ).encode(),
        lambda c: json.dumps(c | {"intermediate_size": None, "hidden_size": 32.0}).encode(),
    ],
    ids=["bom", "utf-16", "crlf", "extra keys", "nested", "nulls", "sizes"],
)
def test_a_config_as_people_save_it(rewrite, tmp_path):
    write_llama(tmp_path)
    expected, path = load_mlp(tmp_path), tmp_path / "config.json"
    path.write_bytes(rewrite(json.loads(path.read_text())))
    assert_same_layer(load_mlp(tmp_path), expected)
    assert load_mlp(tmp_path).hidden_act == "silu"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'"),
        ({"model_type": None}, "model_type is None"),
        ({"model_type": "gpt2"}, "no MLP was found"),
        ({"hidden_act": "xielu"}, "hidden_act is 'xielu'"),
        ({"intermediate_size": FFN + 1}, r"gate_proj.weight has the shape \[48, 32\].*\[49, 32\]"),
        ({"hidden_size": 16}, r"gate_proj.weight has the shape"),
        ({"hidden_size": "32"}, "hidden_size must be a positive whole number"),
        ({"mlp_bias": True}, "gate_proj.bias is missing"),
        ({"mlp_bias": "false"}, "mlp_bias must be true or false"),
        ({"text_config": []}, "text_config must be an object"),
    ],
)
def test_a_config_that_is_refused(changes, message, tmp_path):
    write_llama(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message) as caught:
        load_mlp(tmp_path)
    assert str(caught.value).startswith(f"{tmp_path}: ")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN}.weight": None}, "down_proj.weight is missing"),
        ({"model.layers.0.mlp.up_proj.weight": None}, "up_proj.weight is missing"),
        ({f"{DOWN}.bias": torch.ones(HIDDEN)}, "down_proj.bias"),
        ({f"{DOWN}.lora_A.weight": torch.ones(2, FFN)}, "lora_A"),
        ({"model.layers.0.mlp.ffn_sub_norm.weight": torch.ones(FFN)}, "ffn_sub_norm"),
        ({"model.layers.0.mlp.experts.0.up_proj.weight": torch.ones(1)}, "mixture of experts"),
        ({f"{DOWN}.weight": torch.ones(HIDDEN, FFN, dtype=torch.int8)}, "is int8"),
        ({f"{DOWN}.weight": torch.ones(HIDDEN, FFN).to(torch.float8_e5m2)}, "F8_E5M2"),
        ({"draft.layers.0.mlp.up_proj.weight": torch.ones(1)}, "several stacks"),
    ],
)
def test_tensors_that_are_refused(changes, message, tmp_path):
    write_llama(tmp_path)
    edit_tensors(tmp_path, changes)
    with pytest.raises(CheckpointError, match=message):
        load_mlp(tmp_path)


@pytest.mark.parametrize("layer", [-1, 2, 0.5, "0", None])
def test_a_layer_out_of_range(layer, tmp_path):
    write_llama(tmp_path)
    with pytest.raises(CheckpointError, match="choose from 0 to 1"):
        load_mlp(tmp_path, layer)


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_file(kept, tmp_path):
    write_llama(tmp_path)
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        load_mlp(tmp_path)


def test_files_that_are_refused(tmp_path):
    def refused(message, location=tmp_path):
        with pytest.raises(CheckpointError, match=message):
            load_mlp(location)

    refused(r"config\.json is missing")
    refused("no such folder", tmp_path / "absent")
    torch.save(write_llama(tmp_path), tmp_path / "pytorch_model.bin")
    refused("pass the folder", tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    refused("pickled weights")
    index = {"weight_map": {f"{DOWN}.weight": "../other.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refused("not a file of this checkpoint")
    (tmp_path / "config.json").write_text('{"model_type": "llama",')
    refused(r"config\.json cannot be read as JSON")


def test_wrong_arguments(tmp_path):
    write_llama(tmp_path)
    for arguments in ({"model": None}, {"dtype": "int8"}, {"mapping": 2}):
        with pytest.raises(ArgumentError):
            load_mlp(**{"model": tmp_path, **arguments})
