"""Plans that TensorRT-RTX builds and would run wrongly."""

import pytest
import torch
from support.launches import Function
from support.networks import needs_tensorrt
from torch.nn.functional import silu

import glulam
from glulam.errors import EngineError
from glulam.layers import ColumnLinear


def scaled_gate(x, a, b):
    return silu((a(x).float() * 1.3).to(x.dtype)) * (b(x).float() * 1.7).to(x.dtype)


def widened(x, a, b):
    return silu(a(x)).float()


@needs_tensorrt
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("function", "scheme"), [(scaled_gate, "nvfp4_weight_only"), (widened, None)]
)
def test_a_product_that_ends_with_two_casts_is_refused(function, scheme, dtype):
    linears = (ColumnLinear(256, 128, bias=False, dtype=dtype) for _ in range(2))
    module, x = Function(function, *linears), torch.randn(40, 256).to(getattr(torch, dtype))
    module = glulam.quantize_model(module, scheme) if scheme else module
    with pytest.raises(EngineError, match="have given wrong results"):
        glulam.build(module, backend="tensorrt", example=x)
    assert (
        glulam.build(module.float(), backend="tensorrt", example=x.float()).dtype == torch.float32
    )
