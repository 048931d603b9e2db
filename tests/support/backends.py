"""Running a module on each backend, as far as this machine can."""

import pytest
import torch

import glulam
from glulam.quantization import SCHEMES

GPU = torch.cuda.is_available()
HERE = pytest.mark.gpu if GPU else lambda test: test
"""Marks a test that runs anywhere, and on the GPU if there is one."""

EIGHT_BIT = [name for name, scheme in SCHEMES.items() if not scheme.is_packed]
"""For tests of 8-bit kernels and plans."""

DTYPES = ("float32", "float16", "bfloat16")


def can_run(backend, dtype, scheme=None):
    """With no GPU, Triton's interpreter rounds bfloat16 and FP8 wrongly."""
    if GPU or backend == "torch":
        return True
    return backend == "triton" and dtype != "bfloat16" and "fp8" not in (scheme or "")


def runs(*rows):
    """Parameters (backend, dtype, scheme, ...) for each row, wherever they can run."""
    found = []
    for backend in ("torch", "triton", "tensorrt"):
        for row in rows:
            on_gpu = backend != "torch" and (GPU or not can_run(backend, *row[:2]))
            found.append(pytest.param(backend, *row, marks=[pytest.mark.gpu] * on_gpu))
    return found


def engine_for(module, backend, max_tokens=512, **options):
    """The module's engine, as a function of CPU tensors."""
    engine = glulam.build(module, max_tokens, backend, **options)
    assert engine.backend == backend
    return lambda x: engine(x.to(engine.device or "cpu")).cpu()


def quantized(module, scheme, x):
    return glulam.quantize_model(module, scheme, [x]) if scheme else module
