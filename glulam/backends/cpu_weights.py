"""A decoder's weights in the form in which a CPU multiplies them fastest by one token."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from glulam.graph.node import Node
from glulam.quantization.packed import Packed


def _by_columns(weight: torch.Tensor) -> torch.Tensor:
    """The same values. MKL reads this layout a sixth faster."""
    return weight.T.contiguous().T


def for_single_tokens(linear: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which computes `linear`, made faster for one token on a CPU.

    A float32 weight is laid out by columns, in place. An 8-bit one is decoded once and kept, since
    decoding takes far longer than the product. A 4-bit one would take eight times its memory.
    """
    format, weight = linear.attrs["weight_format"], linear.operands[1].attrs.get("value")
    if weight is None or not weight.is_cpu or isinstance(format, Packed):
        return function
    if format is None:
        with torch.inference_mode(weight.is_inference()):
            weight.data = _by_columns(weight) if weight.dtype == torch.float32 else weight
        return function
    kept = functools.cache(lambda codes, scale: _by_columns(format.decode(codes, scale)))

    def decode(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return (kept if codes.is_cpu else format.decode)(codes, scale)

    caching = SimpleNamespace(decode=decode, column_multiple=format.column_multiple)
    return functools.partial(function, weight_format=caching)
