"""The kernels of experts: exact on given codes, counted, and compiled for GPUs."""

import re

import pytest
import torch
from support.backends import GPU, HERE, quantized
from support.experts import block
from support.launches import Function, kernels_of
from support.sm90 import compile_launches

import glulam
from glulam import functional as fn
from glulam.functional.experts import grouped_linear
from glulam.kernels.matmul.grouped import sort_pairs
from glulam.layers import Routing
from glulam.quantization import SCHEMES
from glulam.quantization.formats import Quantized
from glulam.testing import assert_close

DEVICE = "cuda" if GPU else "cpu"


@HERE
@pytest.mark.parametrize("tokens", [2, 129, 2100])
def test_pairs_are_listed_by_expert_with_those_of_other_ranks_last(tokens):
    experts = torch.rand(tokens, 7).argsort()[:, :2].int() - 1
    order, counts = sort_pairs(experts.to(DEVICE), 5)
    own = experts.flatten().where(experts.flatten() >= 0, 5)
    assert order.tolist() == own.argsort(stable=True).tolist()
    assert counts.tolist() == own.bincount(minlength=6).tolist()


@HERE
@pytest.mark.parametrize("name", [name for name in SCHEMES if GPU or name != "mxfp8"])
def test_each_expert_is_multiplied_by_its_own_scales(name):
    """The codes are inputs, so that nothing is rounded. The halves lie in different blocks."""
    scheme, x = SCHEMES[name], torch.randn(5, 1, 160)
    weight = torch.randn(3, 256, 160) * torch.rand(3, 256, 1) * torch.tensor([[[1]], [[3]], [[9]]])
    scales = torch.stack([scheme.weight.scale_for(matrix / 16) for matrix in weight])
    codes = torch.stack(list(map(scheme.weight.encode, weight / 16, scales)))
    bias, experts = torch.randn(3, 256), torch.rand(5, 4).argsort()[:, :2].int()
    inputs, format = [x], scheme.activation
    if format:
        inputs = [format.encode(x, format.scale_for(x)), format.scale_for(x)]

    def gated(experts, *parts):
        x, w = Quantized(*parts, format) if format else parts[0], (codes, scales, scheme.weight)
        return fn.swiglu(grouped_linear(x, experts, None, Quantized(*w), bias, torch.float32))

    engine = glulam.build(Function(gated), backend="triton", example=(experts, *inputs))
    assert kernels_of(engine, experts, *inputs) == ["_sort_pairs", "grouped_matmul"]
    y, expected = engine(*(x.to(DEVICE) for x in (experts, *inputs))), gated(experts, *inputs)
    narrow_sums = GPU and "fp8" in name  # tensor cores keep about 14 bits of those
    assert_close(y, expected, dtype="float16" if narrow_sums else "float32")


@HERE
@pytest.mark.parametrize(("tokens", "sorts"), [(1, 0), (6, 2)])
def test_the_kernels_of_a_block(tokens, sorts):
    x = torch.randn(tokens, 48).half()
    engine = glulam.build(block(3, dtype="float16"), backend="triton")
    names = kernels_of(engine, x)
    expected = ["_route", *["_sort_pairs", "grouped_matmul"][not sorts :] * 2, "_add_shares"]
    assert names[names.index("_route") :] == expected


def launch_every_scheme():
    grouped = Routing(score="sigmoid", corrected=True, groups=3, kept_groups=2, best_in_group=2)
    for scheme, routing in zip((None, *SCHEMES), (Routing(), grouped) * 4, strict=False):
        moe = block(6, 2, 256, 256, routing=routing, dtype="bfloat16")
        x = torch.randn(200, 256).bfloat16()
        engine = glulam.build(quantized(moe, scheme, x), backend="triton")
        for tokens in (1, 200) if scheme in (None, "fp8_block") else (4,):
            engine(x[:tokens])


@pytest.mark.parametrize(("sm", "instruction"), [(89, r"mma\.sync"), (90, r"wgmma|mma\.sync")])
def test_every_scheme_compiles_and_fits(sm, instruction):
    kernels = compile_launches(launch_every_scheme, sm=sm)
    products = [kernel for kernel in kernels if kernel["name"] == "grouped_matmul"]
    assert len(products) == 2 * (len(SCHEMES) + 3)
    assert all(re.search(instruction, kernel["ptx"]) for kernel in products)
    assert max(kernel["shared"] for kernel in kernels) <= 99 * 1024
