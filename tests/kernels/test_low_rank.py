"""Two linears with few channels between them, on the kernels for few tokens and beyond."""

import pytest
import torch
from support.backends import GPU, HERE
from support.launches import Function, kernels_of
from support.sm90 import compile_launches

import glulam
from glulam.layers import ColumnLinear
from glulam.testing import assert_close

CASES = [("float32", 7, 3, 5), ("float16", 1100, 48, 300), ("float16", 2100, 256, 40)]
CASES += [("bfloat16", 14336, 16, 4096)] * GPU


def factors(dtype, depth, rank, width):
    sizes = (depth, rank), (rank, width)
    return torch.nn.Sequential(*(ColumnLinear(*size, bias=False, dtype=dtype) for size in sizes))


@HERE
@pytest.mark.parametrize("case", CASES)
def test_each_token_count_gives_the_layers_result(case):
    layers = factors(*case)
    engine, x = glulam.build(layers, backend="triton"), torch.randn(17, case[1]).to(layers[0].dtype)
    assert kernels_of(engine, x[:1]) == ["_to_rank", "_from_rank"]
    for tokens in (1, 9, 17):
        assert_close(engine(x[:tokens].to(engine.device)), layers(x[:tokens]))


@HERE
def test_an_inner_result_that_others_read_is_stored():
    def both(x, a, b):
        return b(inner := a(x)), inner

    module, x = Function(both, *factors("float32", 8, 4, 8)), torch.randn(2, 8)
    engine = glulam.build(module, backend="triton", example=x)
    for actual, expected in zip(engine(x.to(engine.device)), module(x), strict=True):
        assert_close(actual, expected)


def launch_the_largest():
    for dtype in ("float32", "bfloat16"):
        layers = factors(dtype, 2100, 256, 40)
        glulam.build(layers, backend="triton")(torch.zeros(16, 2100, dtype=layers[0].dtype))


def test_the_kernels_fit_every_gpu():
    kernels = compile_launches(launch_the_largest, sm=80)
    assert len(kernels) == 4 and max(kernel["shared"] for kernel in kernels) <= 99 * 1024
