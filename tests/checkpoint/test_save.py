"""TensorRT-LLM checkpoints: written, read, and re-sharded."""

import json
import time

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import assert_same_layer, edit_config, edit_tensors, write_llama

import glulam
from glulam.checkpoint import load_mlp, save_checkpoint
from glulam.dtypes import FP8
from glulam.errors import ArgumentError, CheckpointError, ParallelError
from glulam.layers import MLP, GatedMLP
from glulam.quantization import SCHEMES
from glulam.testing import run_on_ranks

BLOCK = "transformer.layers.0.mlp"
LAYERS = {
    "gated": lambda: GatedMLP(40, 300, "silu", dtype="bfloat16"),
    "packed": lambda: MLP(40, 300, "swiglu", bias=False, layout="gate_first"),
    "interleaved": lambda: MLP(40, 300, "gegelu", act_params={"limit": 0.5}),
}


def rank_of(size, rank):
    return glulam.Mapping(size, rank, tp_size=size)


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


def test_each_rank_writes_and_reads_only_its_own_file(tmp_path):
    mlp = GatedMLP(8, 10, "silu")
    save_checkpoint([glulam.shard(mlp, rank_of(2, 1))], tmp_path)
    assert_same_layer(load_mlp(tmp_path, mapping=rank_of(2, 1)), glulam.shard(mlp, rank_of(2, 1)))
    with pytest.raises(CheckpointError, match=r"rank0\.safetensors is missing"):
        load_mlp(tmp_path)
    save_checkpoint([glulam.shard(mlp, rank_of(2, 0))], tmp_path)
    assert_same_layer(load_mlp(tmp_path), mlp)


def test_one_rank_is_never_mixed_into_an_older_checkpoint(tmp_path):
    old, new = GatedMLP(8, 10, "silu"), GatedMLP(8, 10, "silu")
    save_checkpoint([old], tmp_path, tp_size=2)
    for mapping in (rank_of(2, 0), rank_of(4, 3)):
        with pytest.raises(ArgumentError, match="would be mixed"):
            save_checkpoint([glulam.shard(new, mapping)], tmp_path)
    assert_same_layer(load_mlp(tmp_path), old)


def save_on_each_rank(mlp, folder):
    """Replace the checkpoint, and then try again with one rank that cannot write."""
    mine = glulam.shard(mlp, rank_of(2, glulam.mpi_rank()))
    save_checkpoint([mine], folder)
    mine.proj.weight.value = 2 * mine.proj.weight
    if glulam.mpi_rank() == 1:
        time.sleep(1)
        raise OSError("the disk is full")
    save_checkpoint([mine], folder)


@pytest.mark.mpi
def test_the_ranks_of_a_job_replace_a_checkpoint_together_or_not_at_all(tmp_path):
    save_checkpoint([GatedMLP(8, 10, "silu")], tmp_path, tp_size=2)
    new = GatedMLP(8, 10, "silu")
    with pytest.raises(ParallelError, match="the disk is full"):
        run_on_ranks(save_on_each_rank, 2, new, tmp_path)
    assert_same_layer(load_mlp(tmp_path), new)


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


def test_another_models_folder_is_not_overwritten(tmp_path):
    write_llama(tmp_path)
    with pytest.raises(CheckpointError, match="holds another model"):
        save_checkpoint(load_mlp(tmp_path), tmp_path)
    with pytest.raises(ArgumentError, match="while it is read"):
        save_checkpoint(tmp_path, tmp_path)


def test_an_activation_parameter_of_none_does_not_become_its_default(tmp_path):
    mlp = MLP(8, 8, "clamped_swiglu", act_params={"limit": None})
    save_checkpoint(mlp, tmp_path)
    x = 100 * torch.randn(4, 8)
    assert torch.equal(load_mlp(tmp_path)(x), mlp(x))
