"""TensorRT-LLM checkpoints: written, read, and re-sharded."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import assert_same_layer, edit_config, edit_tensors, rank_of, write_llama

import glulam
from glulam.checkpoint import load_mlp, save_checkpoint
from glulam.dtypes import FP8
from glulam.errors import ArgumentError, CheckpointError
from glulam.layers import MLP, GatedMLP
from glulam.quantization import SCHEMES

BLOCK = "transformer.layers.0.mlp"
LAYERS = {
    "gated": lambda: GatedMLP(40, 300, "silu", dtype="bfloat16"),
    "packed": lambda: MLP(40, 300, "swiglu", bias=False, layout="gate_first"),
    "interleaved": lambda: MLP(40, 300, "gegelu", act_params={"limit": 0.5}),
}


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
@pytest.mark.parametrize("kind", LAYERS)
def test_any_tp_size_is_read_from_any_other(kind, scheme, tmp_path):
    mlp = LAYERS[kind]()
    x = torch.randn(4, 40, dtype=mlp.dtype)
    mlp = glulam.quantize_model(mlp, scheme, [x]) if scheme else mlp
    save_checkpoint(mlp, tmp_path / "four", tp_size=4)
    save_checkpoint(tmp_path / "four", tmp_path / "three", tp_size=3)
    assert torch.equal(load_mlp(tmp_path / "three")(x), mlp(x))
    for mapping in (rank_of(2, 1), rank_of(3, 0), rank_of(7, 2), rank_of(7, 6)):
        assert_same_layer(load_mlp(tmp_path / "three", mapping=mapping), glulam.shard(mlp, mapping))


def test_the_files_have_tensorrt_llms_names(tmp_path):
    model = torch.nn.Sequential(MLP(8, 12, "relu"), MLP(8, 12, "relu"))
    save_checkpoint(glulam.quantize_model(model, "int8", exclude=["1.proj"]), tmp_path, 2)
    files = sorted(path.name for path in tmp_path.iterdir())
    assert files == ["config.json", "rank0.safetensors", "rank1.safetensors"]
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["mapping"] == {"world_size": 2, "tp_size": 2, "pp_size": 1}
    assert config["quantization"] == {
        "quant_algo": "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
        "exclude_modules": ["transformer.layers.1.mlp.proj"],
    }
    stored = load_file(tmp_path / "rank1.safetensors")
    assert stored[f"{BLOCK}.fc.weight"].shape == (6, 8)
    assert stored[f"{BLOCK}.fc.per_channel_scale"].shape == (6,)
    assert torch.equal(stored[f"{BLOCK}.proj.bias"], model[0].proj.bias)
    assert load_mlp(tmp_path, 1).proj.scheme is None


def test_a_hugging_face_checkpoint_is_converted(tmp_path):
    write_llama(tmp_path / "source")
    save_checkpoint(tmp_path / "source", tmp_path / "converted", 2)
    assert_same_layer(load_mlp(tmp_path / "converted", 1), load_mlp(tmp_path / "source", 1))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", [list, tuple, torch.nn.ModuleList])
def test_a_list_is_saved_as_it_is_given(kind, ranks, tmp_path):
    a, b = MLP(8, 8, "relu"), MLP(8, 8, "relu")
    b.proj.weight = a.fc.weight
    save_checkpoint(kind([a, b, a, a]), tmp_path, ranks)
    for layer, expected in enumerate([a, b, a, a]):
        assert_same_layer(load_mlp(tmp_path, layer), expected)


def test_a_second_name_is_not_a_second_layer(tmp_path):
    layers = torch.nn.ModuleList([MLP(8, 8, "relu"), MLP(8, 8, "relu")])
    save_checkpoint(torch.nn.ModuleDict({"layers": layers, "last": layers[1]}), tmp_path)
    with pytest.raises(CheckpointError, match="it has 2"):
        load_mlp(tmp_path, 2)


def subclassed(mlp, name, change):
    class Own(type(mlp.get_submodule(name))):
        def forward(self, x):
            return change(super().forward(x))

    mlp.get_submodule(name).__class__ = Own


def hooked(mlp, name, change):
    mlp.get_submodule(name).register_forward_hook(lambda module, inputs, y: change(y))


def prehooked(mlp, name, change):
    mlp.get_submodule(name).register_forward_pre_hook(lambda module, inputs: change(inputs[0]))


def called(mlp, name, change):
    class Own(type(mlp.get_submodule(name))):
        def __call__(self, x):
            return change(super().__call__(x))

    mlp.get_submodule(name).__class__ = Own


CHANGES = [
    lambda x: 2 * x,
    lambda x: x.clamp_(max=9),
    lambda x: x.clamp(max=9) if len(x) > 1 else x,
    lambda x: x.clamp(max=65504) if x.max() > 65504 else x,
    lambda x: x.relu() if x.min() < 0 else x,
    lambda x: (x.data.mul_(2), x)[1],
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["fc", "gate", "proj", ""])
@pytest.mark.parametrize("add", [subclassed, hooked, prehooked, called])
def test_what_changes_a_result_is_not_dropped(add, name, change, tmp_path):
    mlp = GatedMLP(8, 12, "silu")
    add(mlp, name, change)
    for model, ranks in ((mlp, 1), ([GatedMLP(8, 12, "silu"), mlp], 2)):
        with pytest.raises(ArgumentError, match=f"{name} has a forward of its own or a hook"):
            save_checkpoint(model, tmp_path / "new", ranks)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("add", "name"),
    [(add, name) for add in (subclassed, hooked, prehooked) for name in ("fc", "proj")]
    + [(hooked, ""), (prehooked, "")],
)
def test_what_only_observes_is_saved(add, name, ranks, tmp_path):
    mlp, x, seen = GatedMLP(8, 12, "silu"), torch.randn(3, 8), []
    add(mlp, name, lambda y: seen.append(y.abs().max().item()) or y)
    state = torch.get_rng_state()
    save_checkpoint(mlp, tmp_path, ranks)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(load_mlp(tmp_path)(x), mlp(x))


def test_a_hook_on_every_module_counts_too(tmp_path):
    mlp, register = GatedMLP(8, 12, "silu"), torch.nn.modules.module.register_module_forward_hook
    with register(lambda m, _, y: 2 * y if m is mlp.gate else y), pytest.raises(ArgumentError):
        save_checkpoint(mlp, tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_observer_may_know_its_layer_and_its_inputs_rank(ranks, tmp_path):
    mlp = GatedMLP(8, 12, "silu")
    last = {mlp.fc: []}
    mlp.fc.register_forward_hook(lambda layer, _, y: last[layer].append(y[:, 3, :]))
    with torch.inference_mode():
        save_checkpoint(mlp, tmp_path, ranks)
    assert_same_layer(load_mlp(tmp_path), mlp)


def test_an_engine_folder_is_told_from_a_checkpoint(tmp_path):
    glulam.build(GatedMLP(8, 10, "silu"), backend="torch").save(tmp_path)
    with pytest.raises(CheckpointError, match="open it with load_engine"):
        load_mlp(tmp_path)


def write_as_upstream(folder, ranks, algo=None, **settings):
    """A checkpoint with H = 4 and F = 6, as TensorRT-LLM's documentation lays one out."""
    config = {
        "architecture": "LlamaForCausalLM",
        "dtype": "float16",
        "hidden_size": 4,
        "intermediate_size": 6,
        "hidden_act": "silu",
        "num_hidden_layers": 1,
        "mapping": {"world_size": len(ranks), "tp_size": len(ranks)},
        "quantization": {"quant_algo": algo, "has_zero_point": False, "exclude_modules": None},
    }
    (folder / "config.json").write_text(json.dumps(config | settings))
    for rank, tensors in enumerate(ranks):
        named = {f"{BLOCK}.{name}": x for name, x in tensors.items()}
        save_file(named | {"lm_head.weight": torch.ones(1)}, folder / f"rank{rank}.safetensors")


def weights(channels, dtype=torch.float16):
    shapes = {"fc": (channels, 4), "gate": (channels, 4), "proj": (4, channels)}
    return {f"{name}.weight": torch.randint(-8, 8, s).to(dtype) for name, s in shapes.items()}


def fp8_scales(scale):
    names = ("weights_scaling_factor", "activation_scaling_factor")
    return {f"{x}.{n}": torch.tensor([scale]) for x in ("fc", "gate", "proj") for n in names}


@pytest.mark.parametrize("stored_as", ["fp8", "int8", "floats"])
def test_fp8_as_each_writer_stores_it(stored_as, tmp_path):
    ranks = [weights(3, FP8), weights(3, FP8)]
    convert = {"fp8": lambda x: x, "int8": lambda x: x.view(torch.int8)}
    store = convert.get(stored_as, lambda x: x.half() * 0.5)
    files = [{name: store(x) for name, x in rank.items()} | fp8_scales(0.5) for rank in ranks]
    write_as_upstream(tmp_path, files, "FP8")
    mlp = load_mlp(tmp_path)
    assert (mlp.dtype, mlp.proj.weight.dtype) == (torch.float16, FP8)
    for name, axis in (("fc", 0), ("gate", 0), ("proj", 1)):
        expected = torch.cat([rank[f"{name}.weight"].float() for rank in ranks], axis)
        assert torch.equal(getattr(mlp, name).weight.float(), expected)


def test_ranks_with_scales_of_their_own_are_never_merged(tmp_path):
    write_as_upstream(tmp_path, [weights(3, FP8) | fp8_scales(s) for s in (0.5, 2.0)], "FP8")
    assert load_mlp(tmp_path, mapping=rank_of(2, 1)).fc.weights_scaling_factor.item() == 2
    with pytest.raises(CheckpointError, match=r"disagree on weights_scaling_factor.*tp_size=2"):
        load_mlp(tmp_path)


def test_pipeline_stages_number_their_layers_from_zero(tmp_path):
    stages = [weights(6), weights(6)]
    write_as_upstream(tmp_path, stages, num_hidden_layers=2, mapping={"pp_size": 2})
    assert torch.equal(load_mlp(tmp_path, 1).fc.weight, stages[1]["fc.weight"])


def test_weights_permuted_for_another_kernel_are_refused(tmp_path):
    tensors = {name: x.T.contiguous() for name, x in weights(6, torch.int8).items()}
    write_as_upstream(tmp_path, [tensors | {"fc.per_channel_scale": torch.ones(6)}], "W8A16")
    with pytest.raises(CheckpointError, match="permuted"):
        load_mlp(tmp_path)
    square = glulam.quantize_model(MLP(8, 8, "relu"), "int8_weight_only")
    save_checkpoint(square, tmp_path / "ours")
    assert_same_layer(load_mlp(tmp_path / "ours"), square)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"quantization": {"quant_algo": "W4A16_AWQ"}}, {}, "'W4A16_AWQ'"),
        ({"quantization": {"quant_algo": "W8A16", "has_zero_point": True}}, {}, "has_zero_point"),
        ({"quantization": {"quant_algo": "FP8"}}, {}, "weights_scaling_factor is missing"),
        ({"moe": {"num_experts": 8}}, {}, "mixture of experts"),
        ({"hidden_act": "xielu"}, {}, "xielu"),
        ({"hidden_act": None}, {}, "has no hidden_act"),
        ({"intermediate_size": 8}, {}, r"fc.weight has the shape \[3, 4\]"),
        ({"mapping": {"world_size": 4, "tp_size": 2}}, {}, "world_size"),
        ({}, {"gate.weight": None}, "gate.weight is missing"),
        ({}, {"proj.smoother": torch.ones(1, 3)}, "proj.smoother"),
    ],
)
def test_checkpoints_that_are_refused(settings, tensors, message, tmp_path):
    write_as_upstream(tmp_path, [weights(3), weights(3)])
    edit_config(tmp_path, **settings)
    edit_tensors(tmp_path, {f"{BLOCK}.{n}": x for n, x in tensors.items()}, "rank0.safetensors")
    with pytest.raises(CheckpointError, match=message):
        load_mlp(tmp_path)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scale_that_was_never_set_is_not_saved(scheme, tmp_path):
    with pytest.raises(ArgumentError, match="weights_scaling_factor was never set"):
        save_checkpoint(MLP(8, 8, "relu", quant_mode=scheme), tmp_path)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_one_checkpoint(tmp_path):
    mlp = MLP(8, 8, "relu")
    for model, message in (
        ([mlp, MLP(8, 16, "relu")], "one intermediate_size"),
        ([glulam.quantize_model(mlp, s) for s in ("int8", "mxfp8")], "one scheme"),
        (mlp.fc, "not in an MLP"),
        (MLP(8, 8, "relu", tp_size=2), "which rank"),
    ):
        with pytest.raises(ArgumentError, match=message):
            save_checkpoint(model, tmp_path)


def test_an_activation_parameter_of_none_does_not_become_its_default(tmp_path):
    mlp = MLP(8, 8, "clamped_swiglu", act_params={"limit": None})
    save_checkpoint(mlp, tmp_path)
    x = 100 * torch.randn(4, 8)
    assert torch.equal(load_mlp(tmp_path)(x), mlp(x))
