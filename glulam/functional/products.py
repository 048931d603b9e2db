"""Matrix products."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from glulam.dtypes import FLOATS, DTypeLike, as_float_dtype
from glulam.errors import ArgumentError
from glulam.functional import reductions
from glulam.functional.elementwise import cast, mul, promoted
from glulam.functional.indexing import take
from glulam.functional.lengths import arange
from glulam.functional.shapes import permute, reshape, transpose, unsqueeze, view
from glulam.functional.tensor import Value, apply
from glulam.graph.shapes import may_equal, spec_of
from glulam.quantization.formats import Format, Quantized


def matmul(
    input: Value, mat2: Value, transa: bool = False, transb: bool = False, use_fp32_acc: bool = True
) -> Any:
    """[..., m, k] x [..., k, n] -> [..., m, n], after the transposes that are asked for.

    As in torch, an operand of one axis is a row or a column, and the result lacks that axis.
    `use_fp32_acc` changes nothing: torch sums in float32, and TensorRT as its kernel does.
    """
    a = transpose(input, -1, -2) if transa else input
    b = transpose(mat2, -1, -2) if transb else mat2
    row, column = len(a.shape) == 1, len(b.shape) == 1
    y = apply("matmul", view(a, [1, -1]) if row else a, view(b, [-1, 1]) if column else b)
    if not (row or column):
        return y
    kept = [*y.shape[:-2], *y.shape[-2:-1] * (not row), *y.shape[-1:] * (not column)]
    return view(y, kept, zero_is_placeholder=False)


def outer(input: Value, vec2: Value) -> Any:
    """[m] x [n] -> [m, n]"""
    if {len(input.shape), len(vec2.shape)} != {1}:
        raise ArgumentError(f"outer needs two vectors, not {spec_of(input)} and {spec_of(vec2)}")
    return mul(unsqueeze(input, 1), vec2)


def einsum(einsum_eq: str, inputs: Sequence[Value]) -> Any:
    """torch's einsum, such as "bqd,bkd->bqk". The inputs are multiplied from left to right."""
    terms, result = _subscripts(einsum_eq, inputs)
    dtype = promoted(*inputs)
    (x, axes), *rest = (_diagonal(cast(x, dtype), t) for x, t in zip(inputs, terms, strict=True))
    for done, (other, its_axes) in enumerate(rest, 2):
        x, axes = _contract(x, axes, other, its_axes, result + "".join(terms[done:]))
    return cast(_arranged(x, axes, result), dtype)


def _subscripts(equation: str, inputs: Sequence[Value]) -> tuple[list[str], str]:
    """A letter for each axis of each input, and of the result. Those under "..." get digits."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    wrong = ArgumentError(f"{equation!r} is no einsum of {[list(x.shape) for x in inputs]}")
    sound = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, result))
    if not sound or len(terms) != len(inputs):
        raise wrong
    if not arrow:
        result = "..." + "".join(sorted(a for a in given if a.isalpha() and given.count(a) == 1))
    spare = [
        max(len(x.shape) - len(t) + 3, 0) * ("." in t) for x, t in zip(inputs, terms, strict=True)
    ]
    *terms, result = (
        term.replace("...", "0123456789"[:count][::-1])
        for term, count in zip((*terms, result), (*spare, max(spare)), strict=True)
    )
    fits = all(len(term) == len(x.shape) for x, term in zip(inputs, terms, strict=True))
    if not fits or len(set(result) & set("".join(terms))) < len(result):
        raise wrong
    seen: dict[str, Any] = {}
    for x, term in zip(inputs, terms, strict=True):
        for axis, n in zip(term, spec_of(x).shape, strict=True):
            square = may_equal(n, spec_of(x).shape[term.index(axis)])
            if not square or (n != 1 and not may_equal(n, seen.setdefault(axis, n))):
                raise wrong
    return terms, result


def _diagonal(x: Value, axes: str) -> tuple[Any, str]:
    """`x` and its axes' letters, with one axis for each letter."""
    for axis in dict.fromkeys(axes):
        while axes.count(axis) > 1:
            pair = axes.index(axis), axes.rindex(axis)
            others, n = [i for i in range(len(axes)) if i not in pair], x.shape[pair[0]]
            square = reshape(permute(x, [*others, *pair]), [*(x.shape[i] for i in others), n * n])
            x = take(square, arange(0, n, torch.int32) * (n + 1), -1)
            axes = "".join(axes[i] for i in others) + axis
    return x, axes


def _arranged(x: Value, axes: str, wanted: str) -> Any:
    """`x` with the `wanted` axes in their order, summed over the others."""
    if summed := [i for i, axis in enumerate(axes) if axis not in wanted]:
        x = cast(reductions.sum(x, summed), x.dtype)
    left = [axis for axis in axes if axis in wanted]
    return x if left == list(wanted) else permute(x, [left.index(axis) for axis in wanted])


def _contract(a: Value, a_axes: str, b: Value, b_axes: str, kept: str) -> tuple[Any, str]:
    """The product of two operands, summed over the axes that are not `kept`, and its axes."""
    a_lengths, b_lengths = (
        dict(zip(t, x.shape, strict=True)) for x, t in ((a, a_axes), (b, b_axes))
    )
    shared = [axis for axis in a_axes if axis in b_axes]
    batch = "".join(axis for axis in shared if axis in kept)
    inner = "".join(n for n in shared if n not in kept and 1 not in (a_lengths[n], b_lengths[n]))
    rows, columns = (
        "".join(n for n in t if n in kept and n not in batch) for t in (a_axes, b_axes)
    )

    def matrices(x: Value, axes: str, lengths: dict[str, Any], *sides: str) -> Any:
        x = _arranged(x, axes, batch + "".join(sides))
        return reshape(x, [math.prod(lengths[n] for n in group) for group in (*batch, *sides)])

    a = matrices(a, a_axes, a_lengths, rows, inner)
    b = matrices(b, b_axes, b_lengths, inner, columns)
    if not inner:
        y = mul(a, b)
    elif a.dtype in FLOATS:
        y = matmul(a, b)
    else:
        y = cast(reductions.sum(mul(unsqueeze(a, -1), unsqueeze(b, -3)), -2), a.dtype)
    shape = [*y.shape[:-2], *map(a_lengths.get, rows), *map(b_lengths.get, columns)]
    return reshape(y, shape), batch + rows + columns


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
        input, weight, bias, as_float_dtype(parts_of(input)[0].dtype if dtype is None else dtype)
    )


def product(
    input: Value | Quantized[Any],
    weight: Value | Quantized[Any],
    bias: Value | None,
    dtype: torch.dtype,
    wide: bool = False,
) -> Any:
    """`linear`, whose sums stay in float32 if it is `wide`."""
    x, x_scale, x_format = parts_of(input)
    codes, weight_scale, weight_format = parts_of(weight)
    operands = x, codes, bias, x_scale, weight_scale, *other_parts(weight)
    attrs = {"x_format": x_format, "weight_format": weight_format, "dtype": dtype}
    return apply("linear", *operands, **attrs, **{"wide": True} if wide else {})


def parts_of(x: Value | Quantized[Any]) -> tuple[Value, Value | None, Format | None]:
    return (x.codes, x.scale, x.format) if isinstance(x, Quantized) else (x, None, None)


def other_parts(x: Value | Quantized[Any]) -> tuple[Value, ...]:
    return x.others if isinstance(x, Quantized) else ()
