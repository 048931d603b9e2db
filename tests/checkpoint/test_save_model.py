"""Whole models as TensorRT-LLM checkpoints: ours, a user's own class, and TensorRT-LLM's own."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import VARIANTS, VOCABULARY, family_model, their_logits, token_ids
from support.models import assert_same_layer, edit_config, edit_tensors, rank_of

import glulam
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers import MLP, ColumnLinear, Embedding
from glulam.models import (
    DecoderModelForCausalLM,
    LLaMAConfig,
    LLaMAForCausalLM,
    PretrainedConfig,
    QuantConfig,
)
from glulam.quantization import SCHEMES

IDS = token_ids()


def ours(variant="llama", **changes):
    return glulam.load_model(family_model(variant, **changes))


def assert_same_model(actual, expected):
    assert_same_layer(actual, expected)
    assert actual.config.to_dict() == expected.config.to_dict()
    assert actual.tokenizer_files == expected.tokenizer_files


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_comes_back(variant, tmp_path):
    model = ours(variant)
    glulam.save_checkpoint(model, tmp_path, 2)
    loaded = glulam.load_model(tmp_path)
    assert_same_model(loaded, model)
    assert torch.equal(loaded(IDS), model(IDS))
    mlp, x = glulam.load_mlp(tmp_path, 1), torch.randn(3, 64)
    assert torch.equal(mlp(x), model.transformer.layers[1].mlp(x))


@pytest.mark.parametrize("variant", ["qwen3", "phi3"])
@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_each_scheme_at_any_tp_size(variant, scheme, tmp_path):
    model = ours(
        variant, hidden_size=192, num_attention_heads=6, head_dim=32, intermediate_size=300
    )
    model.tokenizer_files["tokenizer.json"] = b"{}"
    if scheme:
        head = ["lm_head"] * (scheme == "int8")
        model = glulam.quantize_model(model, scheme, [IDS], exclude=["0.mlp.fc"], include=head)
    glulam.save_checkpoint(model, tmp_path / "3", 3)
    glulam.save_checkpoint(tmp_path / "3", tmp_path / "1")
    glulam.save_checkpoint(tmp_path / "1", tmp_path / "2", 2)
    for folder in tmp_path.iterdir():
        assert_same_model(glulam.load_model(folder), model)
        assert_same_layer(glulam.load_mlp(folder), model.transformer.layers[0].mlp)
        for mapping in (rank_of(2, 1), rank_of(4, 2)):
            assert_same_model(
                glulam.load_model(folder, None, mapping), glulam.shard(model, mapping)
            )


def test_the_files_have_tensorrt_llms_names(tmp_path):
    glulam.save_checkpoint(ours(num_hidden_layers=1).half(), tmp_path, 2)
    inner = "input_layernorm post_layernorm attention.qkv attention.dense mlp.fc mlp.gate mlp.proj"
    paths = ["vocab_embedding", "ln_f", *(f"layers.0.{name}" for name in inner.split())]
    tensors = load_file(tmp_path / "rank1.safetensors")
    assert tensors.keys() == {"lm_head.weight", *(f"transformer.{x}.weight" for x in paths)}
    assert tensors["lm_head.weight"].shape == (51, 64)
    config = LLaMAConfig.from_checkpoint(tmp_path)
    assert (config.architecture, config.dtype) == ("LlamaForCausalLM", "float16")
    assert (config.mapping.tp_size, config.use_parallel_embedding) == (2, True)
    assert glulam.load_model(tmp_path, "float32").lm_head.dtype == torch.float32


def test_ranks_save_in_turn_and_each_needs_only_its_own_file(tmp_path):
    model = ours("olmo2")
    model.tokenizer_files["tokenizer.json"] = b"{}"
    parts = [glulam.shard(model, rank_of(2, rank)) for rank in range(2)]
    parts[1].save_checkpoint(tmp_path)
    assert_same_model(glulam.load_model(tmp_path, mapping=rank_of(2, 1)), parts[1])
    assert_same_model(LLaMAForCausalLM.from_checkpoint(tmp_path, 1), parts[1])
    with pytest.raises(ArgumentError, match="this model is one of 2 shards"):
        glulam.save_checkpoint(parts[0], tmp_path, 4)
    with pytest.raises(ArgumentError, match="would be mixed"):
        glulam.shard(ours(), rank_of(2, 0)).save_checkpoint(tmp_path)
    parts[0].save_checkpoint(tmp_path)
    assert_same_model(glulam.load_model(tmp_path), model)


def test_a_model_that_was_made_from_its_config(tmp_path):
    """Its embedding is whole on each rank, so its tied head is a weight of its own there."""
    settings = ours("llama-tied").config.to_dict() | {"quantization": QuantConfig()}
    glulam.save_checkpoint(model := ours("llama-tied"), tmp_path / "whole")
    for rank in range(2):
        config = LLaMAConfig(**settings | {"mapping": rank_of(2, rank)})
        part = LLaMAForCausalLM.from_checkpoint(tmp_path / "whole", config=config)
        assert part.transformer.vocab_embedding.weight.shape == (VOCABULARY, 64)
        part.save_checkpoint(tmp_path / "parts")
    assert_same_layer(glulam.load_model(tmp_path / "parts"), model)


@pytest.mark.parametrize("producer", [{"name": "modelopt"}, {"name": "glulam", "model": "Old"}])
def test_a_config_from_a_file_does_not_pass_its_producer_on(producer, tmp_path):
    model = LLaMAForCausalLM(LLaMAConfig(**ours().config.to_dict(), producer=producer))
    model.save_checkpoint(tmp_path)
    assert_same_layer(glulam.load_model(tmp_path), model)
    model.save_checkpoint(tmp_path)  # which refuses a folder of another producer


@pytest.mark.parametrize("algo", [None, "W8A16"])
@pytest.mark.parametrize("mapping", [None, rank_of(2, 1)])
def test_from_hugging_face_gives_the_subclass_that_it_is_called_on(algo, mapping):
    class Subclass(LLaMAForCausalLM):
        pass

    arguments = family_model("llama-tied"), "auto", mapping, QuantConfig(algo)
    model = Subclass.from_hugging_face(*arguments)
    assert type(model) is Subclass
    model.__class__ = LLaMAForCausalLM
    assert_same_model(model, LLaMAForCausalLM.from_hugging_face(*arguments))


def test_a_save_replaces_its_own_tokenizer_and_no_file_of_the_users(tmp_path):
    model = ours()
    model.tokenizer_files = {"tokenizer.json": b"old", "chat_template.jinja": b"old"}
    glulam.save_checkpoint(model, tmp_path, 2)
    (tmp_path / "added_tokens.json").write_text("mine")
    model.tokenizer_files = {"vocab.json": b"new"}
    glulam.save_checkpoint(model, tmp_path)
    kept = {"config.json", "rank0.safetensors", "added_tokens.json"}
    assert {x.name for x in tmp_path.iterdir()} == kept | {"vocab.json"}
    glulam.save_checkpoint(model.transformer.layers[0].mlp, tmp_path)
    assert {x.name for x in tmp_path.iterdir()} == kept
    with pytest.raises(CheckpointError, match="only MLPs; read one with load_mlp"):
        glulam.load_model(tmp_path)


def test_another_programs_checkpoint_is_still_converted_to_mlps(tmp_path):
    family_model().save_pretrained(tmp_path / "hf")
    write_upstream(tmp_path / "upstream", family_model())
    for source in ("hf", "upstream"):
        glulam.save_checkpoint(tmp_path / source, tmp_path / "out")
        assert all(".mlp." in name for name in load_file(tmp_path / "out" / "rank0.safetensors"))


def first(model):
    return model.transformer.layers[0]


def in_two_schemes(model):
    for layer, scheme in zip(model.transformer.layers, ("int8", "mxfp8"), strict=True):
        layer.mlp = glulam.quantize_model(layer.mlp, scheme)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: first(m).register_forward_hook(lambda _, x, y: y + 1), "layers.0 has a hook"),
        (
            lambda m: first(m).mlp.fc.register_forward_hook(lambda _, x, y: y.mul_(2)),
            "fc has a hook",
        ),
        (lambda m: setattr(first(m).attention, "forward", abs), "has a forward of its own"),
        (lambda m: setattr(first(m), "mlp", torch.nn.Sequential(first(m).mlp)), "is a Sequential"),
        (lambda m: setattr(first(m).attention, "q_scaling", 2.0), "q_scaling is 2.0"),
        (lambda m: setattr(m.config, "rotary_base", 7.0), "rotary_table is"),
        (lambda m: setattr(m.config, "note", object()), "cannot hold"),
        (lambda m: setattr(m.config, "intermediate_size", 32), "where the config makes 32"),
        (lambda m: setattr(m.lm_head, "weight", m.transformer.vocab_embedding.weight), "shares"),
        (lambda m: m.transformer.ln_f.half(), "ln_f.weight is float16"),
        (lambda m: m.tokenizer_files.update({"../x.py": b"1"}), "tokenizer_files has"),
        (lambda m: m.to("meta"), "meta device"),
        (in_two_schemes, "one scheme"),
    ],
)
def test_what_could_not_be_loaded_again_is_not_saved(change, message, tmp_path):
    model = ours()
    model.transformer.ln_f.register_forward_hook(lambda layer, x, y: None)
    glulam.save_checkpoint(model, tmp_path, 2)
    change(model)
    with pytest.raises(ArgumentError, match=message):
        glulam.save_checkpoint(model, tmp_path)
    assert_same_model(glulam.load_model(tmp_path), ours())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_options": [{"tp_size": 2}, {}]}, "layer_options has 'tp_size'"),
        ({"layer_options": [{"q_scaling": "2"}, {}]}, "q_scaling"),
        ({"layer_options": [7, {}]}, "layer_options must map"),
        ({"mlp_options": {"is_expert": True}}, "mlp_options has 'is_expert'"),
        ({"norm_epsilon": float("inf")}, "norm_epsilon"),
        ({"num_hidden_layers": 100_000}, "layer 2 are missing"),
        ({"num_hidden_layers": 1}, r"implement: transformer\.layers\.1"),
        ({"to_dict": 1}, "to_dict"),
    ],
)
def test_a_damaged_config(changes, message, tmp_path):
    glulam.save_checkpoint(ours(), tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message):
        glulam.load_model(tmp_path)


def test_our_own_lost_head_is_not_taken_for_a_tied_one(tmp_path):
    glulam.save_checkpoint(ours(), tmp_path)
    edit_tensors(tmp_path, {"lm_head.weight": None}, "rank0.safetensors")
    with pytest.raises(CheckpointError, match=r"lm_head\.weight is missing"):
        glulam.load_model(tmp_path)


class Body(glulam.Module):
    def __init__(self, config):
        super().__init__()
        self.vocab_embedding = Embedding(config.vocab_size, 32)
        self.mlp, self.norm = MLP(32, config.inner, "relu"), torch.nn.LayerNorm(32)
        self.register_buffer("shift", torch.randn(32))
        self.register_buffer("ramp", torch.linspace(1, 2, 32), persistent=False)

    def forward(self, input_ids, **others):
        return self.norm(self.mlp(self.vocab_embedding(input_ids) * self.ramp)) + self.shift


class Mine(DecoderModelForCausalLM):
    """Its head is padded and divided as it is made, as in TensorRT-LLM's own models."""

    def __init__(self, config):
        size, group = config.mapping.tp_size, config.mapping.tp_group
        rows = -(-config.vocab_size // size) * size
        super().__init__(config, Body(config), ColumnLinear(32, rows, False, None, group, size))


@pytest.mark.parametrize("scheme", [None, "fp8"])
def test_a_users_own_class(scheme, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "inner": 50}
    config = PretrainedConfig(
        architecture="LlamaForCausalLM", dtype="float32", vocab_size=101, **sizes
    )
    model = glulam.quantize_model(Mine(config), scheme, [IDS]) if scheme else Mine(config)
    torch.nn.init.normal_(model.transformer.norm.bias)
    glulam.save_checkpoint(model, tmp_path, 2)
    assert_same_layer(Mine.from_checkpoint(tmp_path, 1), glulam.shard(model, rank_of(2, 1)))
    config = PretrainedConfig.from_checkpoint(tmp_path)
    config.mapping = glulam.Mapping()
    whole = Mine.from_checkpoint(tmp_path, config=config)
    assert torch.equal(whole(IDS), model(IDS))
    glulam.save_checkpoint(whole, tmp_path)
    assert_same_layer(Mine.from_checkpoint(tmp_path), model)
    config.mapping = rank_of(4, 3)
    assert_same_layer(
        Mine.from_checkpoint(tmp_path, config=config), glulam.shard(model, rank_of(4, 3))
    )
    for load in (glulam.load_model, glulam.load_mlp):
        with pytest.raises(CheckpointError, match=r"Mine.* from_checkpoint"):
            load(tmp_path)


def write_upstream(folder, theirs, tp=1, pp=1, embedding=None, head=True, **settings):
    """As TensorRT-LLM's converter does. `embedding` is the axis along which that is divided."""
    state, config = theirs.state_dict(), theirs.config
    copies, each = max(1, tp // config.num_key_value_heads), config.num_hidden_layers // pp

    def part(x, rank, axis=0, ranks=tp):
        padding = [0, 0] * (x.ndim - 1 - axis) + [0, -x.shape[axis] % ranks]
        return torch.nn.functional.pad(x, padding).chunk(ranks, axis)[rank]

    def layer(source, rank):
        own = {k.removeprefix(source): x for k, x in state.items() if k.startswith(source)}
        for leaf in (x for x in ("weight", "bias") if f"self_attn.q_proj.{x}" in own):
            q, *kv = (own[f"self_attn.{x}_proj.{leaf}"] for x in "qkv")
            kv = [part(x, rank // copies, ranks=tp // copies) for x in kv]
            yield f"attention.qkv.{leaf}", torch.cat([part(q, rank), *kv])
        for x in (x for x in "qk" if f"self_attn.{x}_norm.weight" in own):
            yield f"attention.{x}_layernorm.weight", own[f"self_attn.{x}_norm.weight"]
        yield "attention.dense.weight", part(own["self_attn.o_proj.weight"], rank, 1)
        for name, other, axis in (("fc", "gate", 0), ("gate", "up", 0), ("proj", "down", 1)):
            yield f"mlp.{name}.weight", part(own[f"mlp.{other}_proj.weight"], rank, axis)
        yield "input_layernorm.weight", own["input_layernorm.weight"]
        yield "post_layernorm.weight", own["post_attention_layernorm.weight"]

    folder.mkdir(exist_ok=True)
    for file in range(tp * pp):
        (stage, rank), table = divmod(file, tp), state["model.embed_tokens.weight"]
        tensors = {
            f"transformer.layers.{index}.{name}": x
            for index in range(each)
            for name, x in layer(f"model.layers.{stage * each + index}.", rank)
        }
        if stage == 0:
            mine = table if embedding is None else part(table, rank, embedding)
            tensors["transformer.vocab_embedding.weight"] = mine
        if stage == pp - 1:
            tensors["transformer.ln_f.weight"] = state["model.norm.weight"]
            tensors |= {"lm_head.weight": part(state["lm_head.weight"], rank)} if head else {}
        tensors = {
            name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()
        }
        save_file(tensors, folder / f"rank{file}.safetensors")
    shared = "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size"
    shared += " num_key_value_heads max_position_embeddings hidden_act"
    written = {key: getattr(config, key) for key in shared.split()} | {
        "architecture": type(theirs).__name__,
        "dtype": "float32",
        "head_size": config.head_dim,
        "norm_epsilon": config.rms_norm_eps,
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": 10000.0,
        "rotary_scaling": None,
        "use_parallel_embedding": embedding is not None,
        "embedding_sharding_dim": embedding or 0,
        "mapping": {"world_size": tp * pp, "tp_size": tp, "pp_size": pp, "gpus_per_node": 8},
        "quantization": {"quant_algo": None, "kv_cache_quant_algo": None, "group_size": 128},
        "moe": {"num_experts": 0, "top_k": 0},
    }
    (folder / "config.json").write_text(json.dumps(written | settings))


@pytest.mark.parametrize(
    ("variant", "changes", "layout"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"tp": 2, "pp": 2}),
        ("llama", {}, {"tp": 4, "embedding": 0}),
        ("llama", {}, {"tp": 2, "embedding": 1}),
        ("llama-tied", {}, {"tp": 2, "pp": 2, "head": False}),
        ("llama-tied", {}, {"tp": 2, "embedding": 0, "head": False}),
        ("llama-tied", {}, {"tp": 2, "embedding": 1, "head": False}),
        ("mistral", {"sliding_window": None}, {"pp": 2}),
        ("qwen2", {"use_sliding_window": False}, {"tp": 2, "qwen_type": "qwen2"}),
        ("qwen3", {}, {"tp": 2, "head": False, "attn_bias": False}),
        (
            "granite",
            {"embedding_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0},
            {"architecture": "LlamaForCausalLM", "attention_multiplier": 0.4},
        ),
    ],
)
def test_tensorrt_llms_own_checkpoints(variant, changes, layout, tmp_path):
    theirs = family_model(variant, **changes)
    write_upstream(tmp_path, theirs, **layout)
    model = glulam.load_model(tmp_path)
    torch.testing.assert_close(model(IDS), their_logits(theirs, IDS), atol=1e-4, rtol=0)
    assert_same_layer(model, glulam.load_model(theirs))
    for mapping in (rank_of(2, 1), rank_of(3, 2)):
        assert_same_layer(glulam.load_model(tmp_path, None, mapping), glulam.shard(model, mapping))
    last = LLaMAForCausalLM.from_checkpoint(tmp_path, layout.get("tp", 1) - 1)
    assert torch.equal(last.lm_head.weight, glulam.shard(model, last.config.mapping).lm_head.weight)


def test_tensorrt_llms_fp8_with_an_8_bit_cache(tmp_path):
    model = glulam.quantize_model(ours(), "fp8", [IDS])
    glulam.save_checkpoint(model, tmp_path)
    quantization = {
        "quant_algo": "FP8",
        "kv_cache_quant_algo": "FP8",
        "exclude_modules": ["*router"],
    }
    edit_config(tmp_path, producer={"name": "modelopt"}, quantization=quantization)
    scale = {"transformer.layers.0.attention.kv_cache_scaling_factor": torch.ones(1)}
    edit_tensors(tmp_path, scale, "rank0.safetensors")
    assert_same_layer(glulam.load_model(tmp_path), model)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"architecture": "FalconForCausalLM"}, "architecture is 'FalconForCausalLM'"),
        ({"architecture": "QWenForCausalLM", "qwen_type": "qwen"}, "qwen_type"),
        ({"moe": {"num_experts": 8}}, "experts"),
        ({"use_last_layernorm": False}, "use_last_layernorm"),
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, "W4A16_AWQ"),
    ],
)
def test_tensorrt_llms_other_models_are_refused(settings, message, tmp_path):
    write_upstream(tmp_path, family_model(), **settings)
    with pytest.raises(CheckpointError, match=message):
        glulam.load_model(tmp_path)
