"""Matrix products."""

from __future__ import annotations

from typing import Any

import torch

from glulam.dtypes import DTypeLike, as_float_dtype
from glulam.errors import ArgumentError
from glulam.functional.shapes import transpose, view
from glulam.functional.tensor import Value, apply
from glulam.quantization.formats import Format, Quantized


def matmul(input: Value, mat2: Value, transa: bool = False, transb: bool = False) -> Any:
    """[..., m, k] x [..., k, n] -> [..., m, n], after the transposes that are asked for.

    As in torch, an operand of one axis is a row or a column, and the result lacks that axis.
    """
    a = transpose(input, -1, -2) if transa else input
    b = transpose(mat2, -1, -2) if transb else mat2
    row, column = len(a.shape) == 1, len(b.shape) == 1
    y = apply("matmul", view(a, [1, -1]) if row else a, view(b, [-1, 1]) if column else b)
    if not (row or column):
        return y
    kept = [*y.shape[:-2], *y.shape[-2:-1] * (not row), *y.shape[-1:] * (not column)]
    return view(y, kept, zero_is_placeholder=False)


def linear(
    input: Value | Quantized[Any],
    weight: Value | Quantized[Any],
    bias: Value | None = None,
    dtype: DTypeLike = None,
) -> Any:
    """input [..., in] times weight [out, in] transposed, plus bias [out].

    The weight may be `Quantized`, and then the input too, which needs the result's `dtype`.
    """
    if dtype is None and isinstance(input, Quantized):
        raise ArgumentError("a linear of a quantized input needs the dtype of its result")
    return product(
        input, weight, bias, as_float_dtype(_parts(input)[0].dtype if dtype is None else dtype)
    )


def product(
    input: Value | Quantized[Any],
    weight: Value | Quantized[Any],
    bias: Value | None,
    dtype: torch.dtype,
    wide: bool = False,
) -> Any:
    """`linear`, whose sums stay in float32 if it is `wide`."""
    x, x_scale, x_format = _parts(input)
    weight, weight_scale, weight_format = _parts(weight)
    attrs = {"x_format": x_format, "weight_format": weight_format, "dtype": dtype}
    return apply(
        "linear", x, weight, bias, x_scale, weight_scale, **attrs, **{"wide": True} if wide else {}
    )


def _parts(x: Value | Quantized[Any]) -> tuple[Value, Value | None, Format | None]:
    return (x.codes, x.scale, x.format) if isinstance(x, Quantized) else (x, None, None)
