"""Reading what PEFT saves: each family, each option, and what is refused."""

import json
import re
import shutil

import pytest
import torch
from support.adapters import edit_config, edit_tensors, save_adapter
from support.families import SPARSE, VARIANTS, family_model, token_ids

import glulam
from glulam.errors import ArgumentError, CheckpointError

IDS = token_ids()
START = "base_model.model."
Q = f"{START}model.layers.0.self_attn.q_proj"
FUSED = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_like(model, theirs, ids=IDS):
    torch.testing.assert_close(model(ids), theirs(input_ids=ids).logits, rtol=0, atol=1e-4)


def check(variant, folder, **options):
    """The model matches PEFT's, and the one that it was made of does not."""
    theirs = family_model(variant)
    trained, plain = save_adapter(theirs, folder, **options), glulam.load_model(theirs)
    before, model = plain(IDS), glulam.apply_lora(plain, folder)
    assert_like(model, trained)
    assert torch.equal(plain(IDS), before)
    assert (model(IDS) - before).abs().max() > 0.01
    return model


@pytest.mark.parametrize("variant", [x for x in VARIANTS if not x.startswith("llama-")])
def test_every_linear_of_each_family(variant, tmp_path, caplog):
    check(variant, tmp_path)
    assert not [x for x in caplog.records if x.name == "glulam"]


OPTIONS = {
    "some of qkv": {"target_modules": ["q_proj", "v_proj", "up_proj"]},
    "a regex": {"target_modules": r".*\.1\.self_attn\.[ko]_proj"},
    "some layers": {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [0]},
    "exclusions": {"target_modules": ["k_proj"], "exclude_modules": ["1.self_attn.k_proj"]},
    "rslora": {"use_rslora": True, "r": 16, "lora_alpha": 8},
    "patterns": {
        "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\..*up_proj": 7, "proj": 3},
        "alpha_pattern": {"0.mlp.down_proj": 1.5, "[qk]_proj": 11},
    },
    "dora": {"use_dora": True},
    "lora_bias": {"lora_bias": True},
    "their own biases": {"bias": "lora_only", "target_modules": ["k_proj", "down_proj"]},
    "all biases": {"bias": "all", "target_modules": ["k_proj"]},
    "whole modules": {"target_modules": ["q_proj"], "modules_to_save": ["norm", "v_proj", "mlp"]},
    **{x: {"init_lora_weights": x} for x in ("gaussian", "orthogonal", "mica", "nora")},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option(name, tmp_path, caplog):
    check("llama-biases", tmp_path, **OPTIONS[name])
    assert not caplog.records


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {"lora_bias": True}),
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["c_proj", "ln_f", "wpe"]}),
        ("gpt2", {"target_modules": ["wpe"], "bias": "all"}),
        ("mixtral", {"target_modules": ["w2"]}),
        ("mixtral", {"target_modules": ["w1", "w3"]}),
        ("granite-moe", {"target_parameters": [*FUSED, "router.weight"]}),
        ("gpt-oss", {"target_parameters": [*FUSED, "router.weight"], "bias": "all"}),
        ("glm4-moe", {"target_modules": ["q_proj"], "modules_to_save": ["mlp.gate"]}),
    ],
    ids=str,
)
def test_an_option_that_depends_on_the_family(variant, options, tmp_path):
    check(variant, tmp_path, **options)


ENDS = [
    ({"target_modules": ["embed_tokens"]}, False),
    ({"target_modules": ["lm_head"]}, False),
    ({"target_modules": ["embed_tokens", "lm_head"]}, False),
    ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ({"modules_to_save": ["embed_tokens"]}, False),
    ({"modules_to_save": ["lm_head"]}, False),
    ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ({"trainable_token_indices": [3, 50, 5]}, True),
    ({"trainable_token_indices": {"lm_head": [3, 5]}}, False),
    ({"trainable_token_indices": {"lm_head": [3, 5], "embed_tokens": [7]}}, False),
]


@pytest.mark.parametrize("variant", ["llama", "gemma"])
@pytest.mark.parametrize(("options", "stays_tied"), ENDS, ids=str)
def test_the_embedding_and_the_head(variant, options, stays_tied, tmp_path):
    options = {"target_modules": ["q_proj"]} | options
    for name, saving in (("lean", {}), ("full", {"save_embedding_layers": True})):
        model = check(variant, tmp_path / name, saving=saving, **options)
        is_tied = model.lm_head.weight is model.transformer.vocab_embedding.weight
        assert is_tied == model.config.tie_word_embeddings == (stays_tied and variant == "gemma")
    glulam.save_checkpoint(model, tmp_path / "saved")
    assert torch.equal(glulam.load_model(tmp_path / "saved")(IDS), model(IDS))


def test_a_tied_head_that_has_its_own_copy_follows_the_trained_tokens(tmp_path):
    theirs = family_model("llama-tied")
    trained = save_adapter(theirs, tmp_path, trainable_token_indices=[3, 5])
    plain = glulam.load_model(theirs)
    plain.lm_head.weight = glulam.Parameter(plain.lm_head.weight)
    assert_like(glulam.apply_lora(plain, tmp_path), trained)


@pytest.mark.parametrize("variant", ["llama", "llama-tied"])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=str)
def test_a_resized_vocabulary(variant, options, tmp_path):
    theirs, saving = family_model(variant), {"save_embedding_layers": True}
    plain = glulam.load_model(theirs)
    theirs.resize_token_embeddings(108, mean_resizing=False)
    trained = save_adapter(theirs, tmp_path, saving=saving, **options)
    model = glulam.apply_lora(plain, tmp_path)
    assert (model.config.vocab_size, plain.config.vocab_size) == (108, 101)
    assert_like(model, trained, torch.arange(108)[None])
    assert glulam.LLM(model, backend="torch", max_seq_len=16).generate([107, 3]).outputs
    edit_tensors(tmp_path, lambda x: {k: v for k, v in x.items() if "embed_tokens" not in k})
    if variant == "llama":
        with pytest.raises(CheckpointError, match="vocabulary of 108 and the model one of 101"):
            glulam.apply_lora(plain, tmp_path)


def test_the_adapters_tokenizer_takes_the_models_place(tmp_path):
    save_adapter(theirs := family_model(), tmp_path)
    plain = glulam.load_model(theirs)
    plain.tokenizer_files = {"tokenizer.json": b"old", "chat_template.jinja": b"old"}
    (tmp_path / "tokenizer_config.json").write_bytes(b"{}")
    assert glulam.apply_lora(plain, tmp_path).tokenizer_files == plain.tokenizer_files
    (tmp_path / "tokenizer.json").write_bytes(b"new")
    files = glulam.apply_lora(plain, tmp_path).tokenizer_files
    assert files == {"tokenizer.json": b"new", "tokenizer_config.json": b"{}"}


@pytest.mark.parametrize(
    ("variant", "block", "names"),
    [
        ("mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        ("olmoe", "mlp", ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_experts_that_were_linears_under_transformers_4(variant, block, names, tmp_path):
    peft, theirs = pytest.importorskip("peft"), family_model(variant)
    peft.LoraConfig(r=4, lora_alpha=6, target_modules=list(names)).save_pretrained(tmp_path)
    shapes, tensors = zip(names, [(96, 64), (96, 64), (64, 96)], strict=True), {}
    for name, (rows, columns) in shapes:
        for layer, expert in torch.cartesian_prod(torch.arange(2), torch.arange(6)).tolist():
            path = f"{START}model.layers.{layer}.{block}.experts.{expert}.{name}"
            tensors[f"{path}.lora_A.weight"] = 0.1 * torch.randn(4, columns)
            tensors[f"{path}.lora_B.weight"] = 0.1 * torch.randn(rows, 4)
    files = pytest.importorskip("safetensors.torch")
    files.save_file(tensors, tmp_path / "adapter_model.safetensors")
    model = glulam.load_model(theirs, adapter=tmp_path)
    assert (model(IDS) - theirs(IDS).logits).abs().max() > 0.01
    assert_like(model, peft.PeftModel.from_pretrained(theirs, tmp_path))


@pytest.mark.parametrize("size", [32, 96], ids=["square", "oblong"])
@pytest.mark.parametrize(
    ("variant", "version", "turned"),
    [
        ("olmoe", None, True),
        ("olmoe", "0.18.1", True),
        ("olmoe", "0.19.0", True),
        ("olmoe", "0.19.1", False),
        ("gpt-oss", "0.18.1", False),
        ("gpt-oss", "0.19.0", True),
    ],
)
def test_experts_in_the_layout_of_an_older_peft(variant, version, turned, size, tmp_path):
    theirs = family_model(variant, intermediate_size=size)
    trained = save_adapter(theirs, tmp_path, target_modules=[], target_parameters=FUSED[:1])

    def turn(tensors):
        for key in [key for key in tensors if "lora_A" in key]:
            a, b = tensors[key], tensors[other := key.replace("lora_A", "lora_B")]
            tensors[key] = b.unflatten(1, (4, 6)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = a.unflatten(0, (6, 4)).permute(2, 1, 0).flatten(1)
        return tensors

    edit_config(tmp_path, peft_version=version)
    edit_tensors(tmp_path, turn if turned else dict)
    assert_like(glulam.load_model(theirs, adapter=tmp_path), trained)


@pytest.mark.parametrize("variant", ["qwen2", "phi3", "gpt2", *SPARSE[:2]])
def test_a_saved_checkpoint_takes_an_adapter_and_keeps_a_merged_one(variant, tmp_path):
    trained = save_adapter(theirs := family_model(variant), adapter := tmp_path / "adapter")
    glulam.save_checkpoint(glulam.load_model(theirs), tmp_path / "plain", tp_size=2)
    glulam.save_checkpoint(glulam.load_model(tmp_path / "plain", adapter=adapter), tmp_path / "new")
    assert_like(glulam.load_model(tmp_path / "new"), trained)


def test_a_bias_that_the_config_lacks_is_not_dropped_by_a_save(tmp_path):
    model = check("llama", tmp_path / "adapter", lora_bias=True)
    with pytest.raises(ArgumentError, match="bias"):
        glulam.save_checkpoint(model, tmp_path / "saved")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    theirs, folder = family_model(), tmp_path_factory.mktemp("adapter")
    save_adapter(theirs, folder, target_modules=["q_proj", "down_proj"])
    return glulam.load_model(theirs), folder


@pytest.fixture
def refused(original, tmp_path):
    shutil.copytree(original[1], tmp_path, dirs_exist_ok=True)

    def refused(words, error=CheckpointError):
        with pytest.raises(error, match=re.escape(words)):
            glulam.apply_lora(original[0], tmp_path)

    return refused


SETTINGS = [
    *({"init_lora_weights": x} for x in ("pissa_niter_4", "olora", "corda", "astra", "loftq")),
    *({f"{x}_config": {}} for x in ("arrow", "kasa", "monteclora", "velora", "newer")),
    {"init_lora_weights": "lora_ga"},
    {"alora_invocation_tokens": [5]},
    {"layer_replication": [[0, 2], [1, 2]]},
    {"use_qalora": True},
    {"use_bdlora": {"nblocks": 2}},
    {"peft_type": "ADALORA"},
    {"peft_type": None},
    {"r": 0},
    {"lora_alpha": "16"},
    {"lora_alpha": None},
    {"lora_alpha": float("nan")},
    {"use_rslora": "false"},
    {"rank_pattern": {"(": 4}},
    {"alpha_pattern": ["q_proj"]},
    {"target_modules": 3},
]


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_a_setting_is_refused_by_name(setting, refused, tmp_path):
    edit_config(tmp_path, **setting)
    refused(f"{tmp_path}: {next(iter(setting))} ")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"r": 8}, "lora_A has the shape [4, 96], but"),
        ({"alpha_pattern": {"q_proj": None}}, "'q_proj' in alpha_pattern must be a finite number"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"lora_bias": True}, "lora_B.bias is missing"),
        ({"target_modules": ["q_proj"]}, "down_proj, which its config does not target"),
        ({"layers_to_transform": 0}, "layers.1.mlp.down_proj, which its config does not target"),
    ],
    ids=str,
)
def test_a_config_that_disagrees_with_the_tensors(setting, words, refused, tmp_path):
    edit_config(tmp_path, **setting)
    refused(words)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.2.self_attn.q_proj.lora_A.weight",
        "model.layers.0.self_attn.qkv_proj.lora_A.weight",
        "model.layers.0.self_attn.q_proj.lora_E",
        "model.layers.0.self_attn.q_proj.lora_magnitude_vector",
        "model.layers.0.self_attn.q_proj.lora_B.bias",
        "model.layers.0.self_attn.q_proj.base_layer.bias",
        "model.layers.0.mlp.experts.lora_A.weight",
        "model.norm.lora_A.weight",
        "model.vision_tower.q_proj.lora_A.weight",
        "score.weight",
    ],
)
def test_a_tensor_that_matches_nothing(name, refused, tmp_path):
    edit_tensors(tmp_path, lambda x: x | {START + name: torch.ones(64)})
    refused("match nothing in the model")
    refused(re.split(r"\.(lora_|base_layer|weight)", name)[0])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: {}, "has no tensors"),
        (lambda x: {k: v for k, v in x.items() if "lora_B" not in k}, "lora_B is missing"),
        (lambda x: x | {f"{Q}.lora_B.weight": torch.ones(32, 4)}, "[32, 4], but"),
        (lambda x: x | {f"{Q}.lora_B.weight": torch.ones(64, 4) / 0}, "a NaN or an infinity"),
        (lambda x: x | {f"{Q}.lora_B.weight": torch.ones(64, 4).char()}, "must be floats"),
        (lambda x: x | {k.removeprefix(f"{START}model."): v for k, v in x.items()}, "one layer"),
    ],
)
def test_damaged_tensors(change, words, refused, tmp_path):
    edit_tensors(tmp_path, change)
    refused(words)


def test_missing_and_damaged_files(refused, tmp_path):
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    refused("truncated")
    weights.rename(tmp_path / "adapter_model.bin")
    refused("pickled weights")
    (tmp_path / "adapter_config.json").write_text("{")
    refused("cannot be read as JSON")
    (tmp_path / "adapter_config.json").unlink()
    refused("adapter_config.json is missing")


def test_a_config_as_an_editor_on_windows_saves_it(original, tmp_path):
    model, folder = original
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text()) | {"r": 4.0}
    path.write_text(json.dumps(config, indent=1), "utf-16", newline="\r\n")
    assert torch.equal(*(glulam.apply_lora(model, x)(IDS) for x in (folder, tmp_path)))


def test_an_adapter_for_fewer_layers_is_a_warning(original, caplog):
    glulam.load_model(family_model(num_hidden_layers=3), adapter=original[1])
    assert "has no tensors for model.layers.2.mlp.down_proj" in caplog.text


@pytest.mark.parametrize(
    ("variant", "options", "words"),
    [
        ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}, "use_dora"),
        ("olmoe", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}, "experts.down"),
        ("gpt-oss", {"target_parameters": ["experts.down_proj_bias"]}, "target_parameters"),
    ],
    ids=str,
)
def test_what_peft_can_save_and_we_lack(variant, options, words, tmp_path):
    save_adapter(theirs := family_model(variant), tmp_path, **options)
    with pytest.raises(CheckpointError, match=words):
        glulam.load_model(theirs, adapter=tmp_path)


def test_wrong_arguments(original):
    model, folder = original
    for adapter in (None, "", [folder], model):
        with pytest.raises(ArgumentError, match="an adapter is a hub id"):
            glulam.apply_lora(model, adapter)
    for other in (family_model(), glulam.accelerate(family_model()), "a name"):
        with pytest.raises(ArgumentError, match="load_model makes one"):
            glulam.apply_lora(other, folder)
    with torch.device("meta"), pytest.raises(ArgumentError, match="meta device"):
        glulam.apply_lora(type(model)(model.config), folder)
    with pytest.raises(CheckpointError, match="this is an adapter"):
        glulam.load_model(folder)
