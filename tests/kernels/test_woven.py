"""The kernels of 4-bit weights: their layout, what they compile to, and each tile on a GPU."""

import re

import pytest
import torch
from support.backends import GPU, HERE
from support.experts import block
from support.four_bits import INT4, VARIANTS, in_variant
from support.launches import kernels_of
from support.oracle import relative_error
from support.sm90 import compile_launches

import glulam
from glulam.backends.triton.weights import weights_of
from glulam.kernels.matmul import tiles
from glulam.kernels.target import Target
from glulam.layers import ColumnLinear, GatedMLP, RowLinear
from glulam.quantization import SCHEMES
from glulam.testing import assert_close

KINDS = ("128", "32 with zero points", "nvfp4", "mxfp4")


def woven_values(layer):
    """What the Triton backend makes of a layer's weight, as the torch body reads that."""
    nodes = glulam.build(layer, backend="triton")._program.graph.nodes
    (linear,) = (node for node in nodes if node.op == "linear")
    codes, _, *others = weights_of(linear).values()
    values, x = linear.attrs["weight_format"].decode(codes, *others), linear.operands[0]
    order = x.operands[1].attrs["value"] if x.op == "take" else torch.arange(x.shape[-1])
    return torch.zeros_like(layer.dequantized()).index_add(1, order, values[:, : len(order)])


@pytest.mark.parametrize("columns", [1, 33, 601])
@pytest.mark.parametrize("variant", VARIANTS)
def test_weaving_keeps_every_value(variant, columns):
    layer = in_variant(RowLinear(columns, 7), variant)
    for part in (layer, glulam.shard(layer, glulam.Mapping(2, 1, tp_size=2))):
        torch.testing.assert_close(woven_values(part), part.dequantized(), rtol=2e-7, atol=0)


@HERE
@pytest.mark.parametrize("size", [1e-9, 1e6])
@pytest.mark.parametrize("variant", KINDS)
def test_float16_takes_scales_beyond_its_range(variant, size):
    """The second rank's last group is only padding."""
    exact = RowLinear(3 * VARIANTS[variant].weight.columns, 16, bias=False)
    exact.weight.value = torch.randn(exact.weight.shape) * size
    whole = glulam.quantize_model(exact, VARIANTS[variant]).half()
    layer = glulam.shard(whole, glulam.Mapping(2, 1, tp_size=2))
    layer.tp_group = None
    engine = glulam.build(layer, backend="triton")
    x = (torch.randn(3, layer.in_features) * (1e4 if size < 1 else 2e-4)).half()
    assert relative_error(engine(x.to(engine.device)), layer(x)) < 2e-3


def test_nvfp4_keeps_scales_that_are_zero_or_subnormal():
    layer = in_variant(ColumnLinear(64, 2), "nvfp4")
    layer.weights_scaling_factor.view(torch.uint8)[0] = torch.tensor([126, 0, 1, 7])
    torch.testing.assert_close(woven_values(layer), layer.dequantized(), rtol=2e-7, atol=0)


@HERE
@pytest.mark.parametrize("variant", ["128", "ordered with zero points", "nvfp4"])
def test_a_saved_engine_stays_packed_and_runs_in_kernels(variant, tmp_path):
    mlp, x = in_variant(GatedMLP(256, 384, "silu", dtype="float16"), variant), torch.randn(2, 256)
    glulam.build(mlp, backend="triton").save(tmp_path)
    engine = glulam.load_engine(tmp_path)
    assert (tmp_path / "rank0.engine").stat().st_size < 0.62 * 3 * 256 * 384
    assert_close(engine(x.half().to(engine.device)), mlp(x.half()))
    names = [name for name in kernels_of(engine, x.half()) if name != "add_splits"]
    product = ["_take_columns"] * ("ordered" in variant) + ["matmul"]
    assert [re.sub("hopper_|streaming_", "", name) for name in names] == product * 2


@HERE
@pytest.mark.parametrize("variant", KINDS)
def test_an_engine_holds_one_copy_of_a_layer_that_it_uses_twice(variant):
    layer, x = in_variant(ColumnLinear(64, 64), variant), torch.randn(2, 64)
    engine = glulam.build(torch.nn.Sequential(layer, layer), backend="triton")
    first, second = (node for node in engine._program.graph.nodes if node.op == "linear")
    assert first.inputs[1:] == second.inputs[1:]
    expected = layer(layer(x))
    layer.bias.data += 100
    assert_close(engine(x.to(engine.device)), expected)


@pytest.mark.parametrize("size", [1, 24])
def test_groups_of_any_size(size):
    layer = glulam.quantize_model(ColumnLinear(65, 4), INT4.varied(group_size=size))
    assert torch.equal(woven_values(layer), layer.dequantized())


def launch_each_kind():
    for variant, dtype in zip(KINDS, ("bfloat16", "float16") * 2, strict=True):
        mlp = in_variant(GatedMLP(512, 256, "silu", dtype=dtype), variant)
        glulam.build(mlp, backend="triton")(torch.zeros(1, 512, dtype=mlp.dtype))
        glulam.build(mlp.proj, backend="triton")(torch.zeros(300, 256, dtype=mlp.dtype))
    moe = in_variant(block(4, 2, 128, 128, dtype="bfloat16"), "mxfp4")
    glulam.build(moe, backend="triton")(torch.zeros(1, 128).bfloat16())


@pytest.mark.parametrize(
    ("sm", "name", "instruction", "kilobytes"),
    [(80, "streaming_matmul", "mma.sync", 99), (90, "hopper_matmul", "mma", 227)],
)
def test_each_kind_compiles_and_fits(sm, name, instruction, kilobytes):
    kernels = compile_launches(launch_each_kind, sm=sm)
    assert sum(k["name"] == name and instruction in k["ptx"] for k in kernels) == 3 * len(KINDS) + 2
    assert max(kernel["shared"] for kernel in kernels) <= kilobytes * 1024


def launch_the_largest_tile():
    """It stores FP8 codes for a layer that takes those, and otherwise bfloat16."""
    wide, narrow = (ColumnLinear(*size, dtype="bfloat16") for size in ((512, 4096), (4096, 16)))
    first, x = in_variant(wide, "128"), torch.zeros(1024, 512).bfloat16()
    second = glulam.quantize_model(narrow, "fp8", [torch.ones(1, 4096).bfloat16()])
    for module in (torch.nn.Sequential(first, second), first):
        glulam.build(module, backend="triton")(x)


def test_the_largest_tile_fits_whatever_it_stores():
    sizes = [kernel["shared"] for kernel in compile_launches(launch_the_largest_tile)]
    assert 216 * 1024 < max(sizes) <= 227 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("variant", KINDS)
@pytest.mark.parametrize(("hidden", "ffn"), [(400, 656), (2048, 1536)])
def test_each_hopper_tile_gives_the_layers_result_every_time(
    hidden, ffn, variant, dtype, monkeypatch
):
    mlp = in_variant(GatedMLP(hidden, ffn, "silu", dtype=dtype).cuda(), variant)
    engine, x = glulam.build(mlp, backend="triton"), torch.randn(333, hidden).to("cuda", mlp.dtype)

    def check(rows):
        y = engine._run([rows])[0]
        assert_close(y, mlp(rows))
        assert all(torch.equal(y, engine._run([rows])[0]) for _ in range(5))

    for tokens in (1, 13):
        check(x[:tokens])
    for index in (5, 10, 16) if hidden == 400 else (8, 13):
        monkeypatch.setattr(tiles, "choose_tile", lambda p, *_, n=index: [*tiles._candidates(p)][n])
        check(x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "dtype"), [*zip(KINDS, ("float32", "bfloat16", "bfloat16", "float16"), strict=True)]
)
def test_the_general_path_that_other_gpus_take(variant, dtype, monkeypatch):
    choose = tiles.choose_tile
    monkeypatch.setattr(tiles, "choose_tile", lambda p, n, _: choose(p, n, Target((12, 0), 48)))
    mlp = in_variant(GatedMLP(1024, 1280, "silu", dtype=dtype).cuda(), variant)
    engine, x = glulam.build(mlp, backend="triton"), torch.randn(200, 1024).to("cuda", mlp.dtype)
    for tokens in (7, 200):
        assert_close(engine(x[:tokens]), mlp(x[:tokens]))


@HERE
@pytest.mark.parametrize("scheme", [name for name, x in SCHEMES.items() if x.is_packed])
def test_each_expert_has_its_own_groups(scheme):
    moe = block(6, 2, 192, 320 if GPU else 48, dtype="float16")
    moe.fc.weight.data *= torch.arange(1, 7).half()[:, None, None]
    moe = glulam.quantize_model(moe, scheme)
    engine, x = glulam.build(moe, backend="triton"), torch.randn(400, 192).half()
    assert "torch" not in [step.kernel for step in engine._program.description.steps][1:]
    for tokens in (1, 50, 400) if GPU else (3,):
        assert_close(engine(x[:tokens].to(engine.device)), moe(x[:tokens]))
