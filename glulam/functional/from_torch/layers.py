"""What torch.nn's layers call: products, norms, embeddings and dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from glulam import functional as fn
from glulam.dtypes import working_dtype
from glulam.errors import ArgumentError
from glulam.functional.from_torch.table import define, refuse
from glulam.functional.indexing import take
from glulam.functional.norms import affine, normalize
from glulam.functional.products import einsum, outer
from glulam.functional.tensor import Tensor


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    y = fn.matmul(mat1, mat2)
    y = y if alpha == 1 else alpha * y
    return y.add(input, alpha=beta) if beta else y


def _einsum(equation: str, *operands: Any) -> Any:
    if not isinstance(equation, str):
        raise ArgumentError("in a network, einsum takes its equation as text")
    return einsum(equation, operands[0] if isinstance(operands[0], Sequence) else operands)


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    eps = torch.finfo(working_dtype(input.dtype)).eps if eps is None else eps
    y = normalize(input, normalized_shape, eps, centered=False)
    return affine(y, weight, None).cast(input.dtype)


def need_eval(training: Any, what: str) -> None:
    if training:
        raise ArgumentError(f"{what} cannot be part of a network; call the module's eval() first")


def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    need_eval(training, "a norm that trains, or has no running statistics,")
    shape, wide = [input.size(1), *[1] * (input.rank() - 2)], working_dtype(input.dtype)
    mean, variance = (x.view(shape).cast(wide) for x in (running_mean, running_var))
    weight, bias = (x if x is None else x.view(shape) for x in (weight, bias))
    y = (input.cast(wide) - mean) * (variance + eps) ** -0.5
    return affine(y, weight, bias).cast(input.dtype)


def _instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if running_mean is None:
        return fn.group_norm(input, input.size(1), weight, bias, eps)
    return _batch_norm(input, running_mean, running_var, weight, bias, use_input_stats, eps=eps)


def _embedding(input: Tensor, weight: Tensor, max_norm: Any = None, **for_training: Any) -> Any:
    refuse(max_norm=max_norm)
    return take(weight, input, 0)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True) -> Any:
    need_eval(training and p, "dropout in training")
    return input


define(
    {
        "linear": lambda input, weight, bias=None: fn.linear(input, weight, bias),
        "matmul __matmul__": lambda input, other: fn.matmul(input, other),
        "mm bmm": lambda input, mat2: fn.matmul(input, mat2),
        "addmm": _addmm,
        "baddbmm": lambda input, batch1, batch2, *, beta=1, alpha=1: _addmm(
            input, batch1, batch2, beta=beta, alpha=alpha
        ),
        "outer": outer,
        "layer_norm": fn.layer_norm,
        "rms_norm": _rms_norm,
        "F.group_norm": fn.group_norm,
        "F.batch_norm": _batch_norm,
        "F.instance_norm": _instance_norm,
        "F.embedding": _embedding,
    }
)
define({"einsum": _einsum, "F.dropout F.dropout1d F.dropout2d": _dropout}, views=True)
