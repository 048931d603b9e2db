"""4-bit linears, MLPs and experts: their values, their shards, and each backend."""

import copy

import pytest
import torch
from support import oracle
from support.backends import GPU, engine_for, runs
from support.experts import block, reference
from support.four_bits import INT4, VARIANTS, in_variant
from support.models import assert_same_layer, rank_of
from support.oracle import relative_error
from support.ranks import on_shared_ranks
from support.sharding import my_mapping

import glulam
from glulam.backends.regrouping import Regrouping
from glulam.errors import ArgumentError, EngineError
from glulam.functional.products import linear as product
from glulam.functional.quantized import quantize_to
from glulam.layers import MLP, MOE, ColumnLinear, GatedMLP, MoeConfig, RowLinear
from glulam.quantization import SCHEMES
from glulam.quantization.formats import Quantized
from glulam.quantization.packed import Packed, pack
from glulam.testing import assert_close

FOUR_BIT = [name for name, scheme in SCHEMES.items() if scheme.is_packed]


def summed(layer, x, ranks):
    """The sum of the ranks' parts of a row linear or an MLP that has no last bias."""
    total = 0
    for rank in range(ranks):
        part = glulam.shard(layer, rank_of(ranks, rank))
        for each in part.modules():
            if isinstance(each, RowLinear | ColumnLinear):
                each.tp_group = None
        width = part.in_features
        own = torch.nn.functional.pad(x, (0, ranks * width), value=1.0)[:, rank * width :]
        total = total + part(own[:, :width] if isinstance(layer, RowLinear) else x)
    return total


def row_of_ones(scales, columns, **options):
    layer = RowLinear(columns, 1, False, quant_mode=INT4.varied(**options))
    layer.weight.value = pack(torch.full((1, columns), 9, dtype=torch.uint8))
    layer.weights_scaling_factor.value = torch.tensor([scales])
    return layer


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_column_goes_by_its_own_group(ranks):
    layer = row_of_ones([1.0, 10.0], 4, group_size=2, ordered=True)
    layer.group_index.value = torch.tensor([[1, 0, 0, 1]], dtype=torch.int32)
    assert summed(layer, torch.tensor([[1.0, 2, 3, 4]]), ranks).item() == 55


@pytest.mark.parametrize("ranks", range(1, 6))
def test_no_shard_cuts_a_group(ranks):
    assert summed(row_of_ones([1.0, 2.0, 4.0], 384), torch.ones(1, 384), ranks).item() == 896


@pytest.mark.parametrize("columns", [1, 33, 300])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_weight_is_what_its_parts_say(variant, columns):
    layer, x = in_variant(ColumnLinear(columns, 11), variant), torch.randn(3, columns)
    assert (layer.weight.dtype, layer.weight.shape) == (torch.uint8, (11, -(-columns // 2)))
    assert relative_error(layer.dequantized(), oracle.unpacked(layer, columns)) < 1e-7
    assert relative_error(layer(x), oracle.linear(layer, x, layer)) < 1e-6
    assert torch.equal(copy.deepcopy(layer).half().dequantized(), layer.dequantized())


@pytest.mark.parametrize("variant", VARIANTS)
def test_padding_adds_nothing_where_the_activation_is_not_zero(variant):
    mlp, x = in_variant(MLP(24, 301, "sigmoid", False), variant), torch.randn(4, 24)
    for ranks in (2, 3, 8):
        assert relative_error(summed(mlp, x, ranks), mlp(x)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "scheme", [*FOUR_BIT, INT4.varied(group_size=32, zero_points=True)], ids=str
)
def test_each_value_takes_its_nearest_code(scheme, dtype):
    exact = ColumnLinear(200, 30, dtype=dtype)
    exact.weight.value = torch.randn(30, 200) * torch.logspace(-2, 0, 30)[:, None]
    layer, errors = glulam.quantize_model(exact, scheme), []
    other = copy.deepcopy(layer)
    for code in range(16):
        other.weight.value = torch.full_like(layer.weight, 0x11 * code)
        errors.append((other.dequantized() - exact.weight).abs())
    error = (layer.dequantized() - exact.weight).abs()
    assert (error <= torch.stack(errors).amin(0) + 1e-6).all()
    assert relative_error(layer.dequantized(), exact.weight) < 0.125
    scales = layer.weights_scaling_factor.float()
    assert torch.equal(scales.to(dtype).float(), scales)


def test_the_search_beats_a_scale_from_the_maximum():
    exact = ColumnLinear(512, 64)
    exact.weight.value = torch.randn(64, 512)
    groups = exact.weight.detach().view(64, 4, 128)
    scale = groups.abs().amax(-1, True) / 7
    plain, ours = (groups / scale).round() * scale, glulam.quantize_model(exact, INT4).dequantized()
    assert relative_error(ours, exact.weight) < 0.9 * relative_error(plain, groups)


@pytest.mark.parametrize("size", [1e-25, 1e-7, 1e4, 1e30])
@pytest.mark.parametrize("scheme", FOUR_BIT)
def test_weights_of_any_size(scheme, size):
    exact = ColumnLinear(128, 16)
    exact.weight.value = torch.randn(16, 128) * size
    assert relative_error(glulam.quantize_model(exact, scheme).dequantized(), exact.weight) < 0.125


@pytest.mark.parametrize(("size", "groups"), [(None, 3), (32, 10), (64, 5), (128, 3), (-1, 1)])
def test_group_size(size, groups, capsys, caplog):
    mlp = glulam.quantize_model(GatedMLP(300, 64, "silu"), INT4.name, group_size=size, report=True)
    assert mlp.fc.weights_scaling_factor.shape == (64, groups)
    assert mlp.quant_mode == (1 if size == -1 else 33)
    assert "int4_weight_only error on random inputs" in capsys.readouterr().err
    assert not caplog.messages


def test_experts_take_tensorrt_llms_arguments():
    options = {"group_size": 64, "zero": True, "pre_quant_scale": True}
    moe = MOE(MoeConfig(4, top_k=2), 128, 64, "swiglu", quant_mode="W4A16_AWQ", **options)
    assert moe.fc.zero_points.shape == (4, 128, 2)
    assert moe.proj.prequant_scaling_factor.shape == (4, 1, 64)
    with pytest.raises(ArgumentError, match="group_size is for 4-bit experts"):
        MOE(MoeConfig(4, top_k=2), 128, 64, "swiglu", **options)


def with_value(name, value):
    layer = in_variant(ColumnLinear(256, 4), "ordered with zero points")
    getattr(layer, name).value = torch.full_like(getattr(layer, name), value)
    return layer(torch.ones(256))


def quantized_in(scheme, **options):
    return glulam.quantize_model(ColumnLinear(8, 8), scheme, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: quantized_in(INT4, group_size=48), "32, 64, 128, or -1 for a whole row, not 48"),
        (lambda: quantized_in("int8", group_size=64), "int8 has no group_size"),
        (lambda: quantized_in("mxfp4_weight_only", group_size=64), "has no group_size"),
        (lambda: INT4.varied(zero_points="yes"), "zero_points must be True or False"),
        (lambda: Packed(columns=64, scale_dtype=torch.uint8), "none of INT4, NVFP4 and MXFP4"),
        (lambda: setattr(quantized_in(INT4).weight, "value", torch.ones(8, 8)), "quantize_model"),
        (lambda: quantize_to(torch.ones(2, 8), INT4.weight), "only for weights"),
        (lambda: with_value("zero_points", 16), "zero_points must be from 0 to 15, but holds 16"),
        (lambda: with_value("zero_points", 255), "zero_points was never set"),
        (lambda: with_value("group_index", 2), "group_index must be from 0 to 1"),
        (lambda: with_value("group_index", -1), "group_index was never set"),
        (lambda: with_value("weights_scaling_factor", torch.inf), "must be finite, but holds inf"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ArgumentError, match=message):
        mistake()


def test_a_product_checks_its_parts():
    layer = quantized_in(INT4)
    weight = Quantized(layer.weight, layer.weights_scaling_factor, INT4.weight)
    with pytest.raises(ArgumentError, match=r"codes of int4 1x128 must be uint8 \[8, 3\]"):
        product(torch.ones(6), weight)


@pytest.mark.parametrize("block_size", [32, 128])
@pytest.mark.parametrize("variant", [name for name in VARIANTS if "fp4" not in name])
def test_regrouping_keeps_each_columns_values(variant, block_size):
    layer = glulam.shard(in_variant(RowLinear(601, 5), variant), rank_of(2, 1))
    format, depth = layer.scheme.weight, layer.in_features
    layout = Regrouping.of(format, depth, getattr(layer, "group_index", None), block_size, 2)
    parts = [layer.weights_scaling_factor, *[getattr(layer, "zero_points", 0)] * format.zero_points]
    plain = Packed(columns=block_size, zero_points=format.zero_points)
    values = plain.decode(layout.codes(layer.weight), *map(layout.by_block, parts))
    real = layout.columns >= 0
    assert len(layout.groups) % 2 == 0 and layout.columns[real].sort().values.tolist() == [
        *range(depth)
    ]
    assert torch.equal(values[:, real], layer.dequantized()[:, layout.columns[real]])


def odd_layers(variant, dtype):
    """Of sizes that fit no tile and no group."""
    torch.manual_seed(0)
    layers = GatedMLP(200, 301, "silu", dtype=dtype), block(3, 2, 72, 166, dtype=dtype)
    return [in_variant(layer, variant) for layer in layers]


def compare(backend, layers, mapping=None):
    """With the torch backend's result for the whole layer. The second call is a replayed one."""
    for layer in layers:
        part = glulam.shard(layer, mapping) if mapping else layer
        run, exact = engine_for(part, backend, 128), glulam.build(layer, backend="torch")
        for tokens in (1, 1, 70) if GPU or backend == "torch" else (3,):
            x = torch.randn(tokens, layer.in_features).to(layer.dtype)
            assert_close(run(x), exact(x))


MIXED_DTYPES = [("bfloat16" if GPU and n % 2 else "float16", x) for n, x in enumerate(VARIANTS)]


@pytest.mark.parametrize(("backend", "dtype", "variant"), runs(*MIXED_DTYPES))
def test_each_backend_gives_the_torch_backends_result(backend, dtype, variant):
    """TensorRT fuses more of a layer that needs no padding."""
    even = [in_variant(GatedMLP(256, 128, "silu", dtype=dtype), variant)] * (backend == "tensorrt")
    compare(backend, [*odd_layers(variant, dtype), *even])


@pytest.mark.parametrize("variant", VARIANTS)
def test_ranks_that_repack_differently_are_saved_as_one_engine(variant, tmp_path):
    for index, layer in enumerate(odd_layers(variant, "float16")):
        folder = tmp_path / str(index)
        for rank in range(2):
            glulam.build(glulam.shard(layer, rank_of(2, rank)), backend="triton").save(folder)
        assert {file.name for file in folder.glob("*.engine")} == {"rank0.engine", "rank1.engine"}


def compare_on_ranks(backend, rows):
    for dtype, variant in rows:
        compare(backend, odd_layers(variant, dtype), my_mapping())


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("backend", "rows"),
    [("torch", MIXED_DTYPES)]
    + [
        pytest.param(backend, MIXED_DTYPES[first::3], marks=pytest.mark.gpu)
        for backend in ("triton", "tensorrt")
        for first in range(3)
    ],
)
def test_two_ranks_give_the_torch_backends_result(backend, rows):
    on_shared_ranks(compare_on_ranks, 2, backend, rows)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_engine_holds_the_packed_parts_and_gives_the_references_result(variant, tmp_path):
    for index, layer in enumerate(odd_layers(variant, "float32")):
        x, folder = torch.randn(5, layer.in_features), tmp_path / str(index)
        glulam.build(layer, backend="torch").save(folder)
        expected = (reference if index else oracle.mlp)(layer, x, layer)
        assert relative_error(glulam.load_engine(folder)(x), expected) < 1e-5
        held = sum(x.nbytes for x in layer.parameters())
        assert (folder / "rank0.engine").stat().st_size < held + 8192


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tensorrt_plan_holds_the_packed_codes(variant, tmp_path):
    def size(layer):
        glulam.build(in_variant(layer, variant), backend="tensorrt").save(tmp_path)
        return (tmp_path / "rank0.engine").stat().st_size

    linears = [size(ColumnLinear(1024, n, dtype="float16")) for n in (512, 2560)]
    experts = [size(block(2, 1, 512, n, dtype="bfloat16")) for n in (256, 1280)]
    assert 0.5 < (linears[1] - linears[0]) / (1024 * 2048) < 0.75
    assert 0.5 < (experts[1] - experts[0]) / (2 * 3 * 512 * 1024) < 0.75


@pytest.mark.parametrize("scheme", FOUR_BIT)
def test_tensorrt_refuses_codes_that_widen_past_float16(scheme):
    exact = ColumnLinear(64, 8)
    exact.weight.data[0, 0] = 3e5
    with pytest.raises(EngineError, match="values that float16 cannot hold"):
        glulam.build(glulam.quantize_model(exact, scheme).half(), backend="tensorrt")


def test_triton_joins_a_gates_linears_only_if_they_have_one_order():
    mlp, x = in_variant(GatedMLP(64, 48, "silu"), "ordered"), torch.randn(2, 64)
    for products in (2, 3):
        engine = glulam.build(mlp, backend="triton")
        assert sum(node.op == "linear" for node in engine._program.graph.nodes) == products
        assert_close(engine(x.to(engine.device)), mlp(x))
        mlp.gate.group_index.value = 1 - mlp.gate.group_index


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_keeps_every_part_at_any_tp_size(variant, tmp_path):
    layers = [
        in_variant(MLP(72, 166, "swiglu"), variant),
        in_variant(block(3, 2, 72, 166, shared=40), variant),
    ]
    glulam.save_checkpoint(layers, tmp_path, 2)
    for index, layer in enumerate(layers):
        assert_same_layer(loaded := glulam.load_mlp(tmp_path, index), layer)
        assert loaded.fc.scheme == loaded.proj.scheme == VARIANTS[variant]
        for mapping in (
            rank_of(2, 1),
            rank_of(3, 1),
            glulam.Mapping(2, 1, tp_size=2, moe_ep_size=2),
        ):
            part = glulam.load_mlp(tmp_path, index, mapping=mapping)
            assert_same_layer(part, glulam.shard(layer, mapping))
