"""4-bit checkpoints, as their own quantizers wrote them and as those dequantize them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import quantizers
from support.families import family_model, their_logits, token_ids
from support.models import (
    assert_same_layer,
    compress_and_save,
    edit_config,
    edit_tensors,
    from_hub,
    rank_of,
    small_model,
    write_llama,
)
from support.oracle import relative_error

import glulam
from glulam.errors import ArgumentError, CheckpointError
from glulam.models import LLaMAForCausalLM
from glulam.models.modeling_utils import QuantConfig

LAYER = "model.layers.0"
DOWN, KEYS = f"{LAYER}.mlp.down_proj", f"{LAYER}.self_attn.k_proj"
IDS = torch.tensor([[5, 17, 3, 30]])


def weights_of(model, layer=0):
    """A dense layer's dequantized weights, by transformers' names."""
    own, config = model.transformer.layers[layer], model.config
    rows = [
        x * config.head_size
        for x in (config.num_attention_heads, *[config.num_key_value_heads] * 2)
    ]
    attention = [*own.attention.qkv.dequantized().split(rows), own.attention.dense.dequantized()]
    mlp = {"gate": own.mlp.fc, "up": own.mlp.gate, "down": own.mlp.proj}
    found = {f"self_attn.{name}": x for name, x in zip("qkvo", attention, strict=True)}
    found |= {f"mlp.{name}": linear.dequantized() for name, linear in mlp.items()}
    return {f"model.layers.{layer}.{name}_proj": x for name, x in found.items()}


def assert_shards_and_saves(folder, saved):
    model = glulam.load_model(folder)
    assert_same_layer(
        glulam.load_mlp(folder, dtype=model.config.dtype), model.transformer.layers[0].mlp
    )
    glulam.save_checkpoint(model, saved, 2)
    assert_same_layer(again := glulam.load_model(saved), model)
    assert torch.equal(again(IDS), model(IDS))
    assert_same_layer(glulam.load_mlp(saved), model.transformer.layers[0].mlp)
    for mapping in (rank_of(2, 1), rank_of(3, 0), rank_of(3, 2)):
        for source in (folder, saved):
            assert_same_layer(
                glulam.load_model(source, mapping=mapping), glulam.shard(model, mapping)
            )


def copy_of(name, folder, **settings):
    shutil.copytree(quantizers.FOLDER / name, folder, dirs_exist_ok=True)
    if settings:
        old = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_config(folder, quantization_config=old | settings)
    return folder


@pytest.mark.parametrize("name", quantizers.WRITERS)
def test_a_file_dequantizes_as_the_package_that_wrote_it_does(name, tmp_path):
    folder = quantizers.FOLDER / name
    written, weights = (
        json.loads((folder / "written.json").read_text()),
        weights_of(glulam.load_model(folder)),
    )
    dtype = getattr(torch, written["dtype"])
    assert {path: quantizers.digest(x.to(dtype)) for path, x in weights.items()} == written[
        "digests"
    ]
    assert_shards_and_saves(folder, tmp_path)


def test_modelopts_awq_gives_about_the_logits_of_its_float_model():
    """That takes its input scales, which no weight shows."""
    name = "modelopt-int4-awq"
    pytest.importorskip("transformers")
    exact = quantizers.llama(torch.float32)(IDS).logits
    assert relative_error(glulam.load_model(quantizers.FOLDER / name, "float32")(IDS), exact) < 0.25


def int4(**weights):
    return {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}


COMPRESSED = {
    "int4 1x128": {"W4A16": ["Linear"]},
    "int4 1x128 with zero points": {"W4A16_ASYM": ["Linear"]},
    "int4 1x32": int4(group_size=32, actorder="weight"),
    "int4 per row with zero points": int4(strategy="channel", symmetric=False),
    "nvfp4 1x16 over its global scale": {"NVFP4A16": ["Linear"]},
    "mxfp4 1x32": {"MXFP4A16": ["Linear"]},
}


@pytest.mark.parametrize("format", COMPRESSED)
def test_compressed_tensors(format, tmp_path, caplog):
    ffn = 301 if "per row" in format else 384
    theirs = family_model("qwen2", hidden_size=128, intermediate_size=ffn, head_dim=32).bfloat16()
    compress_and_save(theirs, tmp_path, COMPRESSED[format])
    ours = glulam.load_model(tmp_path)
    assert str(ours.transformer.layers[1].attention.qkv.scheme.weight) == format
    for path, weight in weights_of(ours, 1).items():
        assert torch.equal(weight.bfloat16(), theirs.get_submodule(path).weight), path
    assert "weight-only" not in caplog.text
    assert_shards_and_saves(tmp_path, tmp_path / "saved")


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4", "modelopt-nvfp4"])
def test_inputs_in_fp4_stay_floats_and_it_is_said(preset, tmp_path, caplog):
    if preset in quantizers.WRITERS:
        copy_of(preset, tmp_path)
    else:
        theirs = small_model(hidden_size=64, intermediate_size=64).bfloat16()
        compress_and_save(theirs, tmp_path, {preset: ["Linear"]})
    assert glulam.load_model(tmp_path).config.quantization.scheme.activation is None
    assert caplog.text.count("quantizes inputs to FP4, and runs weight-only") == 1


def test_linears_may_differ_in_their_groups(tmp_path):
    groups = {"W4A16": ["re:.*self_attn.*proj"]}
    groups["rows"] = {
        "targets": ["re:.*mlp.*proj"],
        "weights": {"num_bits": 4, "strategy": "channel"},
    }
    compress_and_save(family_model(hidden_size=128, head_dim=32), tmp_path, groups)
    assert_shards_and_saves(tmp_path, tmp_path / "saved")


def test_gpt_oss_experts(tmp_path):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    theirs, changes = family_model("gpt-oss", hidden_size=64, intermediate_size=96), {}
    theirs.save_pretrained(tmp_path)
    for name, weight in theirs.named_parameters():
        if name.endswith("_proj"):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks, scales = (
                torch.randint(256, (*shape, 16)).byte(),
                torch.randint(119, 123, shape).byte(),
            )
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.data = mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_tensors(tmp_path, changes)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    edit_config(
        tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept}
    )
    ours, experts = glulam.load_model(tmp_path), theirs.model.layers[1].mlp.experts
    moe = ours.transformer.layers[1].mlp
    assert torch.equal(moe.fc.dequantized().mT, experts.gate_up_proj)
    assert torch.equal(moe.proj.dequantized().mT, experts.down_proj)
    assert relative_error(ours(token_ids()), their_logits(theirs, token_ids())) < 1e-4
    assert_shards_and_saves(tmp_path, tmp_path / "saved")


@pytest.mark.parametrize("name", [x for x in quantizers.WRITERS if x != "auto-gptq"])
def test_experts_that_are_stored_as_linears(name, tmp_path):
    """Each expert is the fixture's MLP, so the block must give that MLP's result."""
    stored = load_file(copy_of(name, tmp_path) / "model.safetensors")
    mlp, changes = (
        glulam.load_mlp(tmp_path, dtype="float32"),
        {f"{LAYER}.mlp.gate.weight": torch.randn(3, 64)},
    )
    for key in (key for key in stored if ".mlp." in key):
        changes[key] = None
        changes |= {
            key.replace(".mlp.", f".mlp.experts.{n}."): stored[key].clone() for n in range(3)
        }
    edit_tensors(tmp_path, changes)
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    edit_config(tmp_path, model_type="qwen3_moe", norm_topk_prob=True, **sizes)
    moe, x = glulam.load_mlp(tmp_path, dtype="float32"), torch.randn(5, 64)
    assert relative_error(moe(x), mlp(x)) < 1e-5
    mapping = glulam.Mapping(4, 3, tp_size=4, moe_ep_size=2)
    assert_same_layer(glulam.load_mlp(tmp_path, 0, "float32", mapping), glulam.shard(moe, mapping))


def down_with(name, folder, words, **settings):
    """The dequantized `down_proj` of a fixture whose tensors are filled with these values."""
    stored = load_file(copy_of(name, folder, **settings) / "model.safetensors")
    own = {f"{DOWN}.{leaf}": value for leaf, value in words.items()}
    edit_tensors(folder, {x: torch.full(stored[x].shape, own[x]).to(stored[x].dtype) for x in own})
    return glulam.load_mlp(folder).proj.dequantized()


def test_the_order_of_awqs_nibbles(tmp_path):
    weight = down_with("autoawq", tmp_path, {"qweight": 0x75316420, "qzeros": 0, "scales": 1})
    assert weight[:8, 0].tolist() == [*range(8)]


@pytest.mark.parametrize(("layout", "value"), [("gptq", 0.5), ("gptq_v2", 1.0)])
def test_gptqs_first_format_stores_a_zero_point_less_one(layout, value, tmp_path):
    words = {"qweight": 0x99999999, "qzeros": 0x77777777, "scales": 0.5}
    weight = down_with("gptqmodel-v1", tmp_path, words, checkpoint_format=layout)
    assert weight.unique().tolist() == [value]


def test_a_zero_point_of_zero_borrows_from_the_next_in_gptqs_first_format(tmp_path):
    words = {"qweight": 0, "qzeros": 0x88888880 - 0x11111111, "scales": -1}
    assert down_with("gptqmodel-v1", tmp_path, words)[:3, 0].tolist() == [0, 8, 8]


def test_a_global_scale_multiplies_for_modelopt_and_divides_for_compressed_tensors(tmp_path):
    words = {"weight": 0x77, "weight_scale": 448, "weight_scale_2": 1 / 2688}
    assert down_with("modelopt-nvfp4", tmp_path / "a", words).unique().item() == pytest.approx(1)
    compress_and_save(
        small_model(intermediate_size=64, hidden_size=64), tmp_path, {"NVFP4A16": ["Linear"]}
    )
    stored = load_file(tmp_path / "model.safetensors")
    words = {"weight_packed": 0x77, "weight_scale": 448, "weight_global_scale": 2688}
    edit_tensors(
        tmp_path, {f"{DOWN}.{k}": stored[f"{DOWN}.{k}"].fill_(x) for k, x in words.items()}
    )
    assert glulam.load_mlp(tmp_path).proj.dequantized().unique().item() == pytest.approx(1)


@pytest.mark.parametrize("name", ["modelopt-int4-awq", "modelopt-nvfp4"])
def test_modelopts_own_config_file_and_input_scales(name, tmp_path):
    edit_config(copy_of(name, tmp_path), quantization_config=None)
    scale, x = torch.rand(96) + 0.5, torch.randn(2, 96)
    edit_tensors(tmp_path, {f"{DOWN}.pre_quant_scale": scale})
    proj = glulam.load_mlp(tmp_path, dtype="float32").proj
    assert relative_error(proj(x), (x * scale) @ proj.dequantized().T) < 1e-6


def test_gptq_with_settings_for_some_linears_and_others_in_floats(tmp_path):
    rows = load_file(quantizers.FOLDER / "gptqmodel-rows" / "model.safetensors")
    dynamic = {r"-:.*up_proj": {}, r"+:.*\.down_proj": {"group_size": -1, "sym": False}}
    copy_of("gptqmodel-v1", tmp_path, dynamic=dynamic)
    changes = {name: None for name in rows if "up_proj" in name}
    changes |= {name: x for name, x in rows.items() if DOWN in name}
    edit_tensors(tmp_path, changes | {f"{LAYER}.mlp.up_proj.weight": torch.randn(96, 64).half()})
    mlp = glulam.load_mlp(tmp_path)
    assert (mlp.fc.scheme.weight.columns, mlp.gate.scheme) == (32, None)
    assert str(mlp.proj.scheme.weight) == "int4 per row with zero points"


def test_gptq_stores_gpt_2s_turned_weights_as_any_others(tmp_path):
    folder, names = quantizers.FOLDER / "gptqmodel-v2", {"up_proj": "c_fc", "down_proj": "c_proj"}
    tensors = {f"h.0.mlp.{name}.bias": torch.ones(n) for name, n in (("c_fc", 96), ("c_proj", 64))}
    for key, x in load_file(folder / "model.safetensors").items():
        if (name := key.split(".")[-2]) in names:
            tensors[f"h.0.mlp.{names[name]}.{key.split('.')[-1]}"] = x
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": 64}))
    shutil.copy(folder / "quantize_config.json", tmp_path)
    mlp, llama = glulam.load_mlp(tmp_path), glulam.load_mlp(folder)
    assert torch.equal(mlp.fc.dequantized(), llama.gate.dequantized())
    assert torch.equal(mlp.proj.dequantized(), llama.proj.dequantized())


def test_an_order_that_was_never_set_is_the_plain_one(tmp_path):
    copy_of("compressed-tensors-ordered", tmp_path)
    edit_tensors(tmp_path, {f"{DOWN}.weight_g_idx": torch.full((96,), -1).int()})
    assert glulam.load_mlp(tmp_path).proj.group_index.tolist() == [[n // 32 for n in range(96)]]


GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq", "bits": 4}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *((GPTQ | {"bits": bits}, f"bits is {bits}") for bits in (2, 3, 8)),
        *((GPTQ | {"checkpoint_format": x}, f"'{x}'") for x in ("marlin", "bitblas", "gptq_p")),
        (GPTQ | {"format": "marlin"}, "format is 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ | {"group_size": 0}, "group_size must be a positive whole number"),
        *((AWQ | {"version": x}, f"'{x.lower()}'") for x in ("GEMV", "gemv_fast", "marlin")),
        (AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (MODELOPT | {"has_zero_point": True}, "has_zero_point is True"),
        (MODELOPT | {"quant_algo": "NVFP4", "group_size": 32}, "group_size is 32"),
        ({"config_groups": int4(strategy="channel"), "format": "marlin-24"}, "'marlin-24'"),
        ({"config_groups": int4(strategy="tensor")}, "4-bit int per tensor"),
    ],
)
def test_other_layouts_are_refused_by_name(settings, message, tmp_path):
    write_llama(tmp_path, quantization_config=settings)
    with pytest.raises(CheckpointError, match=message):
        glulam.load_mlp(tmp_path)


def ints(*shape, value=0):
    return torch.full(shape, value, dtype=torch.int32)


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        ("gptqmodel-v2", f"{DOWN}.g_idx", ints(96, value=3), "g_idx must be from 0 to 2"),
        ("gptqmodel-v2", f"{DOWN}.g_idx", ints(95), "an integer for each of 96 inputs"),
        ("gptqmodel-v2", f"{DOWN}.g_idx", None, "g_idx is missing"),
        ("gptqmodel-v2", f"{KEYS}.g_idx", ints(64), r"k_proj\.g_idx.* must be equal"),
        ("gptqmodel-v1", f"{DOWN}.scales", None, "scales is missing"),
        ("gptqmodel-v1", f"{DOWN}.scales", torch.ones(2, 64), r"scales has the shape \[2, 64\]"),
        ("gptqmodel-v1", f"{DOWN}.scales", torch.ones(3, 64) / 0, "scales must be finite"),
        ("gptqmodel-v1", f"{DOWN}.qzeros", ints(2, 8), "qzeros has the shape"),
        ("gptqmodel-v1", f"{DOWN}.bias", torch.ones(64), r"down_proj\.bias"),
        ("gptqmodel-v1", f"{DOWN}.weight", torch.ones(64, 96), r"down_proj\.weight"),
        ("autoawq", f"{DOWN}.qweight", ints(96, 8).long(), "qweight is int64"),
        ("autoawq", f"{LAYER}.mlp.act.scales", torch.ones(96), r"act\.scales"),
        ("compressed-tensors-ordered", f"{DOWN}.weight_shape", ints(2, value=64), "does not hold"),
        ("modelopt-nvfp4", f"{DOWN}.weight_scale_2", torch.zeros(()), "finite and positive"),
        ("modelopt-nvfp4", f"{DOWN}.weight_scale_2", torch.ones(2), "must be one number"),
        ("modelopt-nvfp4", f"{DOWN}.weight", torch.ones(64, 48), "is float32.*asks for uint8"),
        ("modelopt-nvfp4", f"{KEYS}.pre_quant_scale", torch.ones(64), "need one scheme"),
    ],
)
def test_tensors_that_are_refused(name, tensor, value, message, tmp_path):
    edit_tensors(copy_of(name, tmp_path), {tensor: value})
    with pytest.raises(CheckpointError, match=message):
        glulam.load_model(tmp_path)


def test_a_quant_config_asks_for_groups_and_zero_points():
    config = QuantConfig("W4A16_AWQ", group_size=32, has_zero_point=True)
    model = LLaMAForCausalLM.from_hugging_face(family_model(), quant_config=config)
    assert str(model.transformer.layers[0].mlp.fc.scheme.weight) == "int4 1x32 with zero points"
    assert model.config.quantization.scheme == config.scheme
    config.module_options = {"transformer.layers.0.mlp.fc": {"group_size": 64}}
    with pytest.raises(ArgumentError, match="describe a saved checkpoint"):
        LLaMAForCausalLM.from_hugging_face(family_model(), quant_config=config)


@pytest.mark.hub
def test_smollm2_in_w4a16_gives_the_logits_of_transformers_reading(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    from_hub(glulam.load_mlp, name)
    from transformers import AutoModelForCausalLM

    compress_and_save(AutoModelForCausalLM.from_pretrained(name), tmp_path, int4(group_size=64))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).eval()
    ours, ids = glulam.load_model(tmp_path, "float32"), torch.randint(1000, (1, 32))
    assert ours.transformer.layers[29].mlp.proj.weight.shape == (576, 768)
    assert relative_error(ours(ids), their_logits(theirs, ids)) < 1e-4
