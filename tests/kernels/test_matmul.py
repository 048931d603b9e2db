"""The matmul kernels: compiled for sm_90 anywhere, and run tile by tile on a GPU."""

import re
from dataclasses import replace
from itertools import product

import pytest
import torch
from support import oracle
from support.backends import EIGHT_BIT, quantized
from support.launches import Function
from support.oracle import relative_error
from support.sm90 import compile_launches

import glulam
from glulam import functional as fn
from glulam.bench.cases import FLOAT, SUITES, make_block
from glulam.kernels.matmul import tiles
from glulam.kernels.matmul.problem import Problem, Tile
from glulam.kernels.target import HOPPER, Target
from glulam.layers import MLP, ColumnLinear, GatedMLP
from glulam.quantization import SCHEMES

INSTRUCTIONS = {
    None: "wgmma.*bf16",
    "fp8": "wgmma.*e4m3",
    "fp8_rowwise": "wgmma.*e4m3",
    "fp8_block": "wgmma.*e4m3",
    "int8": "wgmma.*s8",
    "mxfp8": "wgmma.*e4m3|mma.*bf16",
    "int8_weight_only": "mma.*bf16",
}
WIDENED = ("mxfp8", "int8_weight_only")


def engine_of(scheme):
    mlp, x = GatedMLP(256, 512, "silu", dtype="bfloat16"), torch.randn(4, 256).bfloat16()
    return glulam.build(quantized(mlp, scheme, x), backend="triton")


def launch_few_and_many_tokens():
    for scheme in INSTRUCTIONS:
        engine = engine_of(scheme)
        for tokens in (1, 256):
            engine(torch.zeros(tokens, 256, dtype=torch.bfloat16))


def overwrites_operands_in_flight(ptx):
    """Whether a loop goes round again while the tensor cores may still read its registers."""
    from_registers = r"wgmma\.mma_async\S+ \{[^}]*\}, \{"
    tails = re.findall(from_registers + r"(.*?)\bbra\S*\s+\$L", ptx, re.DOTALL)
    return not all(re.search(r"wgmma\.wait_group\S* 0;", tail) for tail in tails)


def test_each_scheme_compiles_to_hoppers_matrix_instructions():
    assert set(INSTRUCTIONS) == {None, *EIGHT_BIT}
    kernels = [k for k in compile_launches(launch_few_and_many_tokens) if "matmul" in k["name"]]
    wanted = [pattern for pattern in INSTRUCTIONS.values() for _ in range(4)]
    for kernel, pattern in zip(kernels, wanted, strict=True):
        assert re.search(pattern, kernel["ptx"])
        assert kernel["shared"] <= (227 if "hopper" in kernel["name"] else 99) * 1024
        assert not overwrites_operands_in_flight(kernel["ptx"])


def with_residuals(mlp):
    """Both of its kernels have further operands: the gate's a row, and the last a matrix."""
    gains = torch.rand(mlp.ffn_hidden_size).to(mlp.dtype)
    return Function(lambda x, f: x + f.proj(gains * fn.silu(f.fc(x)) * f.gate(x)), mlp)


def launch_residuals():
    for scheme, tokens in ((None, 256), ("fp8_block", 256), ("int8", 1), ("int8_weight_only", 40)):
        mlp, x = GatedMLP(256, 512, "silu", dtype="bfloat16"), torch.randn(tokens, 256).bfloat16()
        glulam.build(with_residuals(quantized(mlp, scheme, x)), backend="triton", example=x)(x)


def test_a_residual_compiles_into_the_hopper_kernel():
    names = [kernel["name"] for kernel in compile_launches(launch_residuals)]
    assert names.count("hopper_matmul") == 8


def launch_norms():
    x = torch.randn(4, 200).bfloat16()
    for scheme in (None, *EIGHT_BIT):
        module = Function(
            lambda x, f: f(fn.rms_norm(x + x * x, 200)), ColumnLinear(200, 16, dtype="bfloat16")
        )
        glulam.build(quantized(module, scheme, x), backend="triton", example=x)(x)


def launch_masks():
    x, linear = torch.randn(300, 256).half(), ColumnLinear(256, 256, dtype="float16")

    def function(x, mask, f):
        y = fn.where(mask, f(x), 0.0)
        return fn.layer_norm(fn.where(mask, y, x), 256), fn.where(mask, fn.sin(x), -torch.inf)

    example = x, x[:, :1] > 0
    glulam.build(Function(function, linear), backend="triton", example=example)(*example)


def test_each_kernel_compiles_with_a_bool_operand():
    names = {kernel["name"] for kernel in compile_launches(launch_masks)}
    assert names == {"hopper_matmul", "_normalize", "_activate"}


def test_a_norm_compiles_with_each_schemes_quantization():
    names = [kernel["name"] for kernel in compile_launches(launch_norms)]
    assert names.count("_normalize") == 1 + len(EIGHT_BIT)


def other_gpus_tile(problem, tokens, _, choose=tiles.choose_tile):
    return choose(problem, tokens, Target((HOPPER[0] + 3, 0), 48))


def launch_widened_weights_on_three_axes():
    for choose in (tiles.choose_tile, other_gpus_tile):
        tiles.choose_tile = choose
        for scheme in WIDENED:
            layer = glulam.quantize_model(ColumnLinear(1024, 64), scheme)
            engine = glulam.build(layer, backend="triton", example=torch.zeros(2, 8, 1024))
            for sequences in (2, 8):
                engine(torch.zeros(sequences, 8, 1024))


def test_widening_takes_any_rank_and_fits_every_gpu_in_float32():
    kernels = compile_launches(launch_widened_weights_on_three_axes)
    sizes = [kernel["shared"] for kernel in kernels if "streaming" in kernel["name"]]
    assert len(sizes) == 6 and max(sizes) <= 99 * 1024


@pytest.mark.parametrize(
    ("scheme", "operations"),
    [
        (None, ["linear + elementwise", "linear"]),
        ("fp8", ["quantize", "linear + elementwise + quantize", "linear"]),
        ("fp8_block", ["quantize", "linear + elementwise + quantize", "linear"]),
        ("int8", ["quantize", "linear + elementwise", "quantize", "linear"]),
    ],
)
def test_fc_and_gate_share_one_kernel_with_what_follows(scheme, operations):
    steps = engine_of(scheme)._program.description.steps
    assert [step.operation for step in steps] == operations
    assert all(step.kernel.startswith("Triton") for step in steps)


def test_size_classes_hold_their_tokens_and_share_few_tiles():
    classes = {tokens: tiles.size_class(tokens) for tokens in range(1, 10_000)}
    assert all(size >= min(tokens, 4096) for tokens, size in classes.items())
    for problem in (Problem(14336, 4096, interleave=8), Problem(4096, 14336)):
        chosen = {tiles.choose_tile(problem, n, Target(HOPPER, 132)) for n in classes.values()}
        assert len(chosen) < 20


def test_every_size_class_gets_a_tile_that_triton_can_compile():
    eight_bits = Problem(1024, 4096, x_bytes=1, w_bytes=1)
    problems = (
        Problem(1024, 4096),
        replace(eight_bits, block=128, scale_rows=128),
        replace(eight_bits, block=32, exponent_scales=True, scale_rows=1, widen=True),
        replace(eight_bits, x_bytes=2, scale_rows=1, widen=True),
    )
    sizes = set(map(tiles.size_class, range(1, 1000)))
    for problem, size, choose in product(problems, sizes, (tiles.choose_tile, other_gpus_tile)):
        tile = choose(problem, size, Target(HOPPER, 132))
        assert all(n.bit_count() == 1 for n in (tile.tokens, tile.columns, tile.depth)), tile


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [case for suite in SUITES.values() for case in suite], ids=lambda case: str(case)
)
def test_the_benchmarks_cases_are_right_and_repeatable(case):
    block = make_block(replace(case, tokens=(min(3000, max(case.tokens)),)), torch.device("cuda"))
    engine = glulam.build(block.layer, backend="triton")
    for tokens in case.tokens:
        x = block.x[:tokens]
        y = engine(x)
        assert relative_error(y[-64:], block.layer(x[-64:])) < (
            0.01 if case.scheme == FLOAT else 0.03
        )
        assert relative_error(y, block.reference(x)) < (0.01 if case.scheme == FLOAT else 0.08)
        assert all(torch.equal(y, engine(x)) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8", "int8", "fp8_block", *WIDENED])
@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
def test_every_hopper_tile_at_ragged_edges(scheme, activation, monkeypatch):
    hidden, ffn = (384, 640) if scheme == "fp8_block" else (400, 656)
    mlp, x = MLP(hidden, ffn, activation, dtype="float16"), torch.randn(333, hidden).half()
    layer = quantized(mlp, scheme, x)
    engine, expected = glulam.build(layer, backend="triton"), oracle.mlp(mlp, x, layer)
    for index in (0, 6, 8, 13, 12 if scheme in WIDENED else 16):

        def choose(problem, *_, index=index):
            options = [*tiles._candidates(problem), *[Tile("ungated")] * (problem.interleave > 8)]
            return options[index % len(options)]

        monkeypatch.setattr(tiles, "choose_tile", choose)
        assert relative_error(engine._run([x.cuda()])[0], expected) < (0.03 if scheme else 1.5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8", "int8", "fp8_block", *WIDENED])
def test_every_hopper_tile_reads_further_operands(scheme, monkeypatch):
    hidden, ffn = (384, 640) if scheme == "fp8_block" else (400, 656)
    mlp, x = GatedMLP(hidden, ffn, "silu", dtype="float16"), torch.randn(333, hidden).half()
    module = quantized(with_residuals(mlp), scheme, x)
    engine, expected = glulam.build(module, backend="triton", example=x), module(x) - x
    strided = x.cuda().T.contiguous().T
    assert relative_error(engine._run([strided[:3]])[0].cpu() - x[:3], expected[:3]) < 0.03
    for index in (0, 6, 13, 12 if scheme in WIDENED else 16):

        def choose(problem, *_, index=index):
            options = list(tiles._candidates(problem))
            return options[index % len(options)]

        monkeypatch.setattr(tiles, "choose_tile", choose)
        y = engine._run([x.cuda()])[0].cpu()
        assert relative_error(y - x, expected) < (0.03 if scheme else 3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", WIDENED)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_weight_that_is_widened_once_gives_what_the_tiles_give(scheme, dtype):
    mlp, x = GatedMLP(400, 656, "silu", dtype=dtype), torch.randn(2, 2100, 400).to(dtype)
    module = quantized(with_residuals(mlp), scheme, x[0])
    engine, x = glulam.build(module, backend="triton", example=x), x.cuda()
    in_halves = torch.cat([engine(half[None]) for half in x])
    for _ in range(3):
        assert relative_error(engine(x) - x, in_halves - x) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, *EIGHT_BIT])
def test_the_general_path_that_other_gpus_take(scheme, monkeypatch):
    monkeypatch.setattr(tiles, "choose_tile", other_gpus_tile)
    mlp, x = GatedMLP(1024, 1280, "silu", dtype="float16"), torch.randn(200, 1024).half()
    layer = quantized(mlp, scheme, x)
    engine, expected = glulam.build(layer, backend="triton"), oracle.mlp(mlp, x, layer)
    for tokens in (7, 200):
        error = relative_error(engine(x[:tokens].cuda()), expected[:tokens])
        assert error < (0.03 if scheme else 1.5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8", "int8", "fp8_block", *WIDENED])
def test_token_counts_on_each_side_of_every_size_class(scheme):
    mlp, x = GatedMLP(512, 768, "silu", False, "bfloat16"), torch.randn(777, 512).bfloat16()
    mlp.gate.weight.value = 5 * mlp.gate.weight
    layer = quantized(mlp, scheme, x)
    engine, expected = glulam.build(layer, backend="triton"), oracle.mlp(mlp, x, layer)
    for tokens in (1, 4, 5, 9, 17, 33, 65, 129, 257, 513, 777):
        error = relative_error(engine._run([x[:tokens].cuda()])[0], expected[:tokens])
        assert error < (0.04 if scheme else 0.01), tokens


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8_block", "mxfp8"])
@pytest.mark.parametrize("depth", [128, 400, 640, 1280, 8192])
def test_each_block_meets_its_own_scales(scheme, depth):
    def uneven(rows, block):
        sizes = 2.0 ** torch.randint(-3, 4, (-(-rows // block[0]), -(-depth // block[1])))
        sizes = sizes.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return (torch.randn(rows, depth) * sizes[:rows, :depth]).half()

    weight_format, layer = SCHEMES[scheme].weight, ColumnLinear(depth, 384, dtype="float16")
    layer.weight.value = uneven(384, (weight_format.rows, weight_format.columns)) / 64
    x = uneven(600, (1, weight_format.columns))
    layer = glulam.quantize_model(layer, scheme)
    engine = glulam.build(layer, backend="triton")
    for tokens in (1, 3, 8, 13, 32, 600):
        assert relative_error(engine._run([x[:tokens].cuda()])[0], layer(x[:tokens])) < 1.5e-3, (
            tokens
        )
    x = x[:32]
    batched = glulam.build(layer, backend="triton", example=x.view(4, 8, depth))
    assert torch.equal(batched(x.view(4, 8, depth).cuda()).flatten(0, 1), engine(x.cuda()))
    x[1, -1] = torch.nan
    for tokens in (3, 32):
        assert engine._run([x[:tokens].cuda()])[0].isnan().sum(1).tolist()[:3] == [0, 384, 0]
