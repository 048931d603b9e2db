"""`load_model` on Hugging Face folders and on models in memory: what it keeps and refuses."""

import json
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import family_model, their_logits, token_ids
from support.models import assert_same_layer, edit_config, edit_tensors, rank_of

import glulam
from glulam.checkpoint.decoders import DECODERS
from glulam.checkpoint.families import FAMILIES
from glulam.checkpoint.tensors import Stored
from glulam.errors import ArgumentError, CheckpointError

LAYER, EMBEDDING = "model.layers.0", "model.embed_tokens.weight"


def saved(folder, variant="llama", **changes):
    family_model(variant, **changes).save_pretrained(folder)
    return folder


def is_tied(model):
    return model.lm_head.weight is model.transformer.vocab_embedding.weight


@pytest.mark.parametrize("variant", ["llama-biases", "qwen3", "phi3", "olmo2", "gpt2"])
def test_a_rank_holds_what_shard_gives_it(variant, tmp_path):
    theirs = family_model(variant)
    theirs.save_pretrained(tmp_path, max_shard_size="100KB")
    whole = glulam.load_model(tmp_path)
    for mapping in (rank_of(2, 1), rank_of(3, 2), rank_of(8, 7), glulam.Mapping(4, 3, tp_size=2)):
        expected = glulam.shard(whole, mapping)
        for source in (tmp_path, theirs):
            part = glulam.load_model(source, mapping=mapping)
            assert_same_layer(part, expected)
            assert part.config.to_dict() == expected.config.to_dict()
            assert is_tied(part) == theirs.config.tie_word_embeddings


def test_a_rank_reads_only_its_part(tmp_path, monkeypatch):
    saved(tmp_path / "hf", num_key_value_heads=4)
    glulam.save_checkpoint(glulam.load_model(tmp_path / "hf"), tmp_path / "ours", 2)
    reads, read = [], Stored._read
    monkeypatch.setattr(Stored, "_read", lambda *args: reads.append(read(*args)) or reads[-1])
    for folder in ("hf", "ours"):
        reads.clear()
        part = glulam.load_model(tmp_path / folder, mapping=rank_of(4, 2))
        assert sum(x.nbytes for x in reads) == sum(x.nbytes for x in part.parameters())


def test_the_dtype_is_the_checkpoints_unless_another_is_given(tmp_path):
    family_model().bfloat16().save_pretrained(tmp_path)
    for dtype, name in ((None, "bfloat16"), ("float32", "float32")):
        model = glulam.load_model(tmp_path, dtype)
        assert {x.dtype for x in model.parameters()} == {getattr(torch, name)}
        assert model.config.dtype == name
    edit_tensors(tmp_path, {"model.norm.weight": torch.full((64,), 1e5)})
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight reaches 100000"):
        glulam.load_model(tmp_path, "float16")


def test_a_tied_head_that_is_stored_too(tmp_path):
    embedding = load_file(saved(tmp_path, "llama-tied") / "model.safetensors")[EMBEDDING].clone()
    edit_tensors(tmp_path, {"lm_head.weight": embedding})
    assert is_tied(glulam.load_model(tmp_path))
    edit_tensors(tmp_path, {"lm_head.weight": 2 * embedding})
    assert torch.equal(glulam.load_model(tmp_path).lm_head.weight, 2 * embedding)
    edit_tensors(tmp_path, {EMBEDDING: None})
    assert is_tied(glulam.load_model(tmp_path))


def test_gpt2_and_gemma3_with_their_published_names(tmp_path):
    renames = {
        "gpt2": [("transformer.", "")],
        "gemma3-multimodal": [("model.language_model.", "language_model.model.")],
    }
    for variant, ((old, new),) in renames.items():
        theirs, path = (
            family_model(variant),
            saved(tmp_path / variant, variant) / "model.safetensors",
        )
        tensors = {
            k.replace(old, new): x for k, x in theirs.state_dict().items() if "lm_head" not in k
        }
        masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4).bool()} if variant == "gpt2" else {}
        save_file(tensors | masks, path)
        assert_same_layer(glulam.load_model(path.parent), glulam.load_model(theirs))


def test_every_end_token_is_kept(tmp_path):
    theirs = family_model()
    theirs.generation_config.eos_token_id = [2, 7]
    theirs.save_pretrained(tmp_path)
    for source in (theirs, tmp_path):
        assert glulam.load_model(source).config.eos_token_id == [2, 7]
    (tmp_path / "generation_config.json").write_text("{}")
    assert glulam.load_model(tmp_path).config.eos_token_id == [2]
    edit_config(tmp_path, eos_token_id=None)
    assert glulam.load_model(tmp_path).config.eos_token_id == []


def test_the_tokenizers_files_and_no_code(tmp_path):
    for name in ("vocab.json", "merges.txt", "chat_template.jinja", "tokenization_mine.py"):
        (tmp_path / name).write_text(name)
    found = glulam.load_model(saved(tmp_path)).tokenizer_files
    assert found == {x: x.encode() for x in ("vocab.json", "merges.txt", "chat_template.jinja")}
    (tmp_path / "tokenizer.json").write_text("{}")
    assert set(glulam.load_model(tmp_path).tokenizer_files) == {
        "tokenizer.json",
        "chat_template.jinja",
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "model_type is 'bert'"),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma"}}, "paligemma"),
        ({"model_type": "gemma3", "text_config": {"model_type": "llama"}}, "text_config"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 9}, "attn_logit_softcapping"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        (
            {"model_type": "qwen2", "use_sliding_window": 1, "max_window_layers": "a"},
            "max_window_l",
        ),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types must list 2"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "proportional"}}, "proportional"),
        ({"rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]}}, "mrope_section"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "llama_4_scaling_beta": 1}}, "llama_4_sc"),
        ({"rope_scaling": {"type": "dynamic", "factor": float("nan")}}, "factor"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"rope_parameters": {"rope_theta": "1e4"}}, "rope_theta"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "num_kv_heads=3"),
        ({"head_dim": 15}, "pairs of channels"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"hidden_size": 2**40}, "hidden_size is"),
        ({"num_attention_heads": 2**24, "num_key_value_heads": 1}, "at most 16,777,216"),
    ],
)
def test_a_config_is_refused_before_any_weight_is_looked_for(changes, message, tmp_path):
    config = {"model_type": "llama", "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(CheckpointError, match=message):
        glulam.load_model(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [{"num_hidden_layers": 100_000}, {"vocab_size": 2**24}, {"intermediate_size": 2**23}],
)
def test_wild_sizes_are_refused_quickly(changes, tmp_path):
    edit_config(saved(tmp_path), **changes)
    start = time.process_time()
    with pytest.raises(CheckpointError, match=r"layer 2 are missing|has the shape"):
        glulam.load_model(tmp_path)
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    "name",
    [
        f"{LAYER}.self_attn.sinks",
        f"{LAYER}.self_attn.q_norm.weight",
        f"{LAYER}.self_attn.k_proj.bias",
        f"{LAYER}.mlp.up_proj.lora_A.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "score.weight",
    ],
)
def test_a_tensor_that_nothing_claims(name, tmp_path):
    harmless = "self_attn.rotary_emb.inv_freq", "self_attn.k_scale", "self_attn.v_proj.v_scale"
    edit_tensors(saved(tmp_path), {f"{LAYER}.{x}": torch.ones(1) for x in harmless})
    glulam.load_model(tmp_path)
    edit_tensors(tmp_path, {name: torch.ones(4)})
    with pytest.raises(CheckpointError, match=f"implement: {name}$"):
        glulam.load_model(tmp_path)


@pytest.mark.parametrize("name", ["lm_head.weight", EMBEDDING, f"{LAYER}.self_attn.v_proj.weight"])
def test_a_tensor_that_is_missing(name, tmp_path):
    edit_tensors(saved(tmp_path), {name: None})
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        glulam.load_model(tmp_path)


def test_wrong_arguments(tmp_path):
    for arguments, message in (
        ((7,), "a hub id or a folder"),
        ((torch.nn.Linear(2, 2),), "not a model of transformers"),
        ((tmp_path, "int8"), "dtype must be"),
        ((tmp_path, None, glulam.Mapping(2, pp_size=2)), "pipeline"),
    ):
        with pytest.raises(ArgumentError, match=message):
            glulam.load_model(*arguments)
    with pytest.raises(ArgumentError, match="revision"):
        glulam.load_model(family_model(), revision="main")


@pytest.mark.parametrize("variant", ["llama-tied", "gpt2"])
def test_a_model_in_memory_is_copied_on_its_device(variant, device):
    theirs, ids = family_model(variant).to(device), token_ids().to(device)
    theirs(ids, output_hidden_states=True)  # after which transformers keeps hooks of its own
    theirs.lm_head.register_forward_hook(lambda layer, x, y: None)
    expected, state = their_logits(theirs, ids), torch.get_rng_state()
    ours = glulam.load_model(theirs)
    assert torch.equal(torch.get_rng_state(), state)
    assert is_tied(ours)
    assert {x.device.type for x in ours.parameters()} == {device.type}
    torch.testing.assert_close(ours(ids), expected, atol=1e-4, rtol=0)
    for parameter in ours.parameters():
        parameter.data.zero_()
    assert torch.equal(their_logits(theirs, ids), expected)


def with_an_adapter(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))


def subclassed(model):
    class Doubled(type(model)):
        def forward(self, ids):
            return 2 * super().forward(ids).logits

    model.__class__ = Doubled


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (glulam.accelerate, "mlp is a Accelerated"),
        (with_an_adapter, "merge_and_unload"),
        (lambda m: with_an_adapter(m).base_model.model, "q_proj is a"),
        (subclassed, "forward that is not transformers'"),
        (lambda m: setattr(m.model.layers[1].mlp, "act_fn", torch.nn.ReLU()), "act_fn is a ReLU"),
        (lambda m: setattr(m.model.norm, "forward", abs), "norm has a forward of its own"),
        (lambda m: m.model.layers[1].register_forward_hook(lambda _, x, y: y + 1), "has a hook"),
        (lambda m: m.lm_head.register_forward_pre_hook(lambda _, x: -x[0]), "lm_head has a hook"),
        (lambda m: m.to("meta"), "weights are on meta"),
    ],
)
def test_a_changed_model_is_refused(change, message):
    model = family_model()
    changed = change(model)
    with pytest.raises((ArgumentError, CheckpointError), match=message):
        glulam.load_model(changed if isinstance(changed, torch.nn.Module) else model)


def test_a_merged_adapter_is_taken():
    theirs = with_an_adapter(family_model()).merge_and_unload()
    assert_same_layer(glulam.load_model(theirs), glulam.load_model(family_model()))


def test_a_family_of_blocks_can_be_given_its_whole_model(tmp_path, request):
    request.addfinalizer(lambda: DECODERS.pop("olmo3", None))
    expected = glulam.load_model(saved(tmp_path, "olmo2"))
    edit_config(tmp_path, model_type="olmo3")
    for _ in range(2):
        glulam.register_family("olmo3", like="olmo2")
    assert_same_layer(glulam.load_model(tmp_path), expected)


def test_transformers_names_for_a_configs_options_are_refused():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    with pytest.raises(ArgumentError, match="rope_theta is transformers' name; give rotary_base"):
        glulam.models.LLaMAConfig(dtype="float32", rope_theta=5e5, **sizes)


def test_a_registered_family(tmp_path, request):
    request.addfinalizer(lambda: [table.pop("mine", None) for table in (FAMILIES, DECODERS)])
    expected = glulam.load_model(saved(tmp_path, "gemma2"))
    edit_config(tmp_path, model_type="mine")
    with pytest.raises(CheckpointError, match="register_family"):
        glulam.load_model(tmp_path)
    for _ in range(2):
        glulam.register_family("mine", like="gemma2")
    model = glulam.load_model(tmp_path)
    assert model.config.to_dict() == expected.config.to_dict() | {"model_type": "mine"}
    assert_same_layer(glulam.load_mlp(tmp_path, 1), model.transformer.layers[1].mlp)
    for name, like, message in (
        ("mine", "llama", "already"),
        ("llama", "mistral", "already"),
        ("other", "unheard", "unknown family"),
    ):
        with pytest.raises(ArgumentError, match=message):
            glulam.register_family(name, like=like)
