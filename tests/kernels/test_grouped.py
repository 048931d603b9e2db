"""The kernels of experts: exact on given codes, counted, and compiled for GPUs."""

import copy

import pytest
import torch
from support.backends import EIGHT_BIT, GPU, HERE, quantized
from support.experts import block
from support.launches import Function, kernels_of
from support.sm90 import compile_launches

import glulam
from glulam import functional as fn
from glulam.functional.experts import grouped_linear
from glulam.kernels.matmul.pairs import Pairs
from glulam.layers import Routing
from glulam.quantization import SCHEMES
from glulam.quantization.formats import Quantized
from glulam.testing import assert_close

DEVICE = "cuda" if GPU else "cpu"
TOKENS = (1, 20, 50, 300) if GPU else (1, 5)


@HERE
@pytest.mark.parametrize("tokens", [2, 129, 8300])
def test_each_tile_lists_the_pairs_of_one_expert_and_none_of_another_ranks(tokens):
    experts = torch.rand(tokens, 7).argsort()[:, :2].int() - 1
    lists = Pairs(experts.to(DEVICE), 5).in_tiles(16)
    owners, pairs = [], []
    for expert in range(5):
        own = (experts.flatten() == expert).nonzero().flatten().tolist()
        pairs += own + [2 * tokens] * (-len(own) % 16)
        owners += [expert] * -(-len(own) // 16)
    assert lists.places.item() == len(pairs)
    listed = zip(
        torch.tensor(owners).repeat_interleave(16).tolist(), lists.pairs.tolist(), strict=False
    )
    assert [pair for _, pair in sorted(listed)] == pairs
    assert lists.experts[: len(owners)].tolist() == owners


@HERE
@pytest.mark.parametrize("name", [name for name in EIGHT_BIT if GPU or name != "mxfp8"])
def test_each_expert_is_multiplied_by_its_own_scales(name):
    """The codes are inputs, so that nothing is rounded. The halves lie in different blocks."""
    scheme, depth = SCHEMES[name], 384 if GPU else 160
    weight = (
        torch.randn(3, 256, depth) * torch.rand(3, 256, 1) * torch.tensor([[[1]], [[3]], [[9]]])
    )
    scales = torch.stack([scheme.weight.scale_for(matrix / 16) for matrix in weight])
    codes = torch.stack(list(map(scheme.weight.encode, weight / 16, scales)))
    bias, experts = torch.randn(3, 256), torch.rand(TOKENS[-1], 4).argsort()[:, :2].int()
    x, format = torch.randn(len(experts), 1, depth), scheme.activation
    inputs = [experts, x]
    if format:
        inputs[1:] = format.encode(x, format.scale_for(x)), format.scale_for(x)

    def gated(experts, *parts):
        x, w = Quantized(*parts, format) if format else parts[0], (codes, scales, scheme.weight)
        return fn.swiglu(grouped_linear(x, experts, None, Quantized(*w), bias, torch.float32))

    n = torch.export.Dim("n", max=TOKENS[-1])
    shapes = tuple({0: n} if x.dim() > 1 else {} for x in inputs)
    example = {"example": tuple(inputs), "dynamic_shapes": shapes}
    engine = glulam.build(Function(gated), backend="triton", **example)
    narrow_sums = GPU and "fp8" in name  # tensor cores keep about 14 bits of those
    for tokens in TOKENS:
        cut = [x[:tokens] if x.dim() > 1 else x for x in inputs]
        y = engine(*(x.to(DEVICE) for x in cut))
        assert_close(y, gated(*cut), dtype="float16" if narrow_sums else "float32")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scheme", "hidden", "inner", "act"),
    [(scheme, 384, 640, "swiglu") for scheme in (None, *SCHEMES)]
    + [(scheme, 208, 272, "swiglu") for scheme in (None, "fp8")]
    + [(scheme, 256, 384, "relu") for scheme in (None, "fp8_block")],
)
def test_each_tile_gives_the_layers_result(scheme, hidden, inner, act):
    """With 2,600 tokens a program walks several tiles, of which some are less than half full.

    With static scales the kernel quantizes the activation's float32 result, so the reference must.
    """
    x = torch.randn(2600, hidden, dtype=torch.bfloat16, device="cuda")
    moe = quantized(block(24, 3, hidden, inner, act, dtype="bfloat16").cuda(), scheme, x)
    engine = glulam.build(moe, backend="triton")
    reference, same_x = (copy.deepcopy(moe).float(), x.float()) if scheme == "fp8" else (moe, x)
    for tokens in (1, 150, 300, 2600):
        y, expected = engine(x[:tokens]).float(), reference(same_x[:tokens]).float()
        errors = (y - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < (6e-2 if scheme else 1e-2)


@HERE
@pytest.mark.parametrize("scheme", [None, "fp8"])
@pytest.mark.parametrize("tokens", [1, 6])
def test_the_kernels_of_a_block(tokens, scheme):
    """The second linear's static quantization, like the activation, needs no kernel."""
    x = torch.randn(6, 48).half()
    engine = glulam.build(
        quantized(block(3, inner=36, dtype="float16"), scheme, x), backend="triton"
    )
    expected = ["_list_pairs"] * (tokens > 1) + ["streaming_matmul"] * 2
    assert kernels_of(engine, x[:tokens])[-len(expected) - 1 :] == [*expected, "_add_shares"]


def launch_every_scheme():
    grouped = Routing(score="sigmoid", corrected=True, groups=3, kept_groups=2, best_in_group=2)
    for scheme, routing in zip((None, *EIGHT_BIT), (Routing(), grouped) * 4, strict=False):
        moe = block(6, 2, 256, 256, routing=routing, dtype="bfloat16")
        x = torch.randn(200, 256).bfloat16()
        engine = glulam.build(quantized(moe, scheme, x), backend="triton")
        for tokens in (1, 200) if scheme in (None, "fp8_block") else (100,):
            engine(x[:tokens])


@pytest.mark.parametrize(
    ("sm", "name", "instruction", "kilobytes"),
    [(89, "streaming_matmul", "mma.sync", 99), (90, "hopper_matmul", "wgmma", 227)],
)
def test_every_scheme_compiles_and_fits(sm, name, instruction, kilobytes):
    kernels = compile_launches(launch_every_scheme, sm=sm)
    products = [k for k in kernels if k["name"] == name and instruction in k["ptx"]]
    assert len(products) == 2 * (len(EIGHT_BIT) + 3)
    assert max(kernel["shared"] for kernel in kernels) <= kilobytes * 1024
