"""Checking a function of one tensor against torch: in eager mode, and as an engine."""

import pytest
import torch

import glulam
from glulam.graph.shapes import spec_of
from glulam.testing.compare import ROUNDING, measure
from support.backends import DTYPES, GPU
from support.launches import Function

MODES = [
    *(pytest.param(mode, dtype) for mode in ("eager", "torch") for dtype in ("float32", "float16")),
    pytest.param("triton", "float32", marks=[pytest.mark.gpu] * GPU),
    pytest.param("tensorrt", "float32", marks=[pytest.mark.gpu] * GPU),
    *(pytest.param("tensorrt", dtype, marks=pytest.mark.gpu) for dtype in DTYPES[1:]),
    pytest.param("triton", "bfloat16", marks=pytest.mark.gpu),
]
"""Parameters (mode, dtype). With no GPU, TensorRT only builds."""


def leaves(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def assert_same(actual, expected):
    """The same dtypes and shapes. Floats agree to their dtype's rounding, and all else exactly."""
    for y, wanted in zip(leaves(actual), leaves(expected), strict=True):
        assert spec_of(y) == spec_of(wanted)
        if y.dtype in ROUNDING:
            assert measure(y, wanted).within(ROUNDING[y.dtype])
        else:
            assert torch.equal(y.cpu().double(), wanted.double())


def check(ours, theirs, mode, dtype, shapes=((5, 4, 6), (3, 4, 6))):
    """`ours(x)` is `theirs(x)` for each of `shapes`. Axes on which those differ are dynamic."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(s, generator=generator).to(getattr(torch, dtype)) for s in shapes]
    run = ours
    if mode != "eager":
        dims = {
            axis: torch.export.Dim(f"axis{axis}", min=min(each), max=max(each))
            for axis, each in enumerate(zip(*shapes, strict=True))
            if len(set(each)) > 1
        }
        module = ours if isinstance(ours, torch.nn.Module) else Function(ours)
        run = glulam.build(module, backend=mode, example=(inputs[0],), dynamic_shapes=(dims,))
        if mode == "tensorrt" and not GPU:
            assert run.backend == mode
            return
    with torch.no_grad():
        for x in (*inputs, inputs[0]):  # on a GPU, the second call of a shape is replayed
            assert_same(run(x.to(getattr(run, "device", None) or "cpu")), theirs(x))
