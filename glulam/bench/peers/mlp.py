"""The MLP as its peers compute it: merged weights, and the vendor's matrix products."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from glulam.bench.cases import FLOAT, Block, Function, bits_of
from glulam.dtypes import FP8
from glulam.quantization.schemes import SCHEMES

Tensor = torch.Tensor


class Weight(NamedTuple):
    codes: Tensor
    scale: Any = None
    input_scale: Any = None


Product: TypeAlias = Callable[[Tensor, Weight], Tensor]


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """For each shape apart. All are kept, as later cases have the same shapes again."""
    optimized = torch.compile(function, dynamic=False, fullgraph=True)
    limits = {"recompile_limit": 4096, "accumulated_recompile_limit": 4096}
    return torch._dynamo.config.patch(limits)(optimized)


def _weights(block: Block) -> tuple[Weight, Weight]:
    """A new copy of the merged weight and of `proj`'s, in any 8-bit scheme of the case."""
    case, exact, weights = block.case, block.exact, []
    merged = torch.cat([exact.fc.weight, exact.gate.weight])
    for values, layer in ((merged, block.layer.fc), (exact.proj.weight.data, block.layer.proj)):
        if bits_of(case.scheme) != 8:
            weights.append(Weight(values.clone()))
            continue
        scheme = SCHEMES[case.scheme]
        scale = scheme.weight.scale_for(values)
        input_scale = layer.activation_scaling_factor.data if scheme.static else None
        weights.append(Weight(scheme.weight.encode(values, scale), scale, input_scale))
    return weights[0], weights[1]


def _to_fp8(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() / scale).clamp(-448, 448).to(FP8)


def _scale_of(x: Tensor, largest: float) -> Tensor:
    return x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / largest


def _in_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, and scales that lie column by column, as both cuBLAS and DeepGEMM want them."""
    blocks = x.unflatten(-1, (-1, 128))
    scale = _scale_of(blocks, 448)
    return _to_fp8(blocks, scale).flatten(-2), scale.squeeze(-1).T.contiguous().T


def _static(x: Tensor, w: Weight) -> Tensor:
    codes = _to_fp8(x, w.input_scale)
    return torch._scaled_mm(codes, w.codes.T, w.input_scale, w.scale, None, None, x.dtype, True)


def _rowwise(x: Tensor, w: Weight) -> Tensor:
    scale = _scale_of(x, 448)
    codes = _to_fp8(x, scale)
    return torch._scaled_mm(codes, w.codes.T, scale, w.scale.T, None, None, x.dtype, True)


def _blockwise(x: Tensor, w: Weight) -> Tensor:
    codes, scale = _in_blocks(x)
    return torch._scaled_mm(codes, w.codes.T, scale, w.scale.T, out_dtype=x.dtype)


def _int8(x: Tensor, w: Weight) -> Tensor:
    scale = _scale_of(x, 127)
    codes = (x.float() / scale).round().to(torch.int8)
    return (torch._int_mm(codes, w.codes.T) * scale * w.scale.T).to(x.dtype)


def _widened(name: str, x: Tensor, w: Weight) -> Tensor:
    scheme = SCHEMES[name]
    if format := scheme.activation:
        scale = format.scale_for(x)
        x = format.decode(format.encode(x, scale), scale).to(x.dtype)
    return x @ scheme.weight.decode(w.codes, w.scale).to(x.dtype).T


_PRODUCTS: dict[str, Product] = {
    FLOAT: lambda x, w: x @ w.codes.T,
    "fp8": _static,
    "fp8_rowwise": _rowwise,
    "fp8_block": _blockwise,
    "int8": _int8,
    "mxfp8": partial(_widened, "mxfp8"),
    "int8_weight_only": partial(_widened, "int8_weight_only"),
}


def gated(merged: Tensor) -> Tensor:
    gate, linear = merged.chunk(2, -1)
    return torch.nn.functional.silu(gate) * linear


def _mlp(scheme: str, x: Tensor, merged: Weight, proj: Weight) -> Tensor:
    tokens, product = len(x), _PRODUCTS[scheme]
    # _int_mm needs more than 16 rows, and block scales a multiple of 4.
    missing = {"int8": 32 - tokens if tokens <= 16 else 0, "fp8_block": -tokens % 4}.get(scheme)
    if missing:
        x = torch.nn.functional.pad(x, (0, 0, 0, missing))
    return product(gated(product(x, merged)), proj)[:tokens]


def in_torch(block: Block, compile: bool = False) -> Function:
    """A 4-bit scheme runs in bfloat16."""
    scheme = block.case.scheme if bits_of(block.case.scheme) == 8 else FLOAT
    function, weights = compiled(_mlp) if compile else _mlp, _weights(block)
    return lambda x: function(scheme, x, *weights)


def liger(block: Block) -> Function:
    activation = importlib.import_module("liger_kernel.ops.swiglu").LigerSiLUMulFunction.apply
    merged, proj = _weights(block)
    gate, linear = merged.codes.chunk(2)
    return lambda x: activation(x @ gate.T, x @ linear.T) @ proj.codes.T


def deep_gemm(block: Block) -> Function:
    gemm, (merged, proj) = importlib.import_module("deep_gemm").fp8_gemm_nt, _weights(block)
    first, second = compiled(_in_blocks), compiled(lambda y: _in_blocks(gated(y)))

    def product(x: tuple[Tensor, Tensor], w: Weight) -> Tensor:
        y = x[0].new_empty((len(x[0]), len(w.codes)), dtype=torch.bfloat16)
        gemm(x, (w.codes, w.scale), y)
        return y

    return lambda x: product(second(product(first(x), merged)), proj)
