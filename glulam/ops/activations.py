"""Every activation of `ACT2FN` and its backward, as functions of torch tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any, TypeAlias

import torch

from glulam.functional.registry import ACT2FN, is_gated_activation
from glulam.ops import operators
from glulam.ops.autograd import Call, apply
from glulam.ops.inputs import Input, as_source, result_dtype
from glulam.ops.recipe import encode_options

Function: TypeAlias = Callable[..., torch.Tensor]

_NAMED = (
    *("gelu", "silu", "relu", "qgelu", "srelu"),
    *("glu", "swiglu", "geglu", "reglu", "sreglu", "qgeglu", "clamped_swiglu"),
)


def _forward(
    name: str, x: Input, *, out_dtype: torch.dtype | None = None, **params: Any
) -> torch.Tensor:
    """The activation of `x`, with autograd: computed in float32, and rounded once.

    A gated one takes [..., 2F] and gives [..., F]. The first half is the gate, unless `layout`
    ("gate_first" or "gate_second") or `glu_interleave_size` says otherwise.
    """
    return apply(x, None, Call(name, encode_options(params), result_dtype(x, out_dtype)))


def _backward(
    name: str, x: Input, dy: torch.Tensor, *, out_dtype: torch.dtype | None = None, **params: Any
) -> torch.Tensor:
    """The gradient of the forward's input `x`, in its layout and dtype, from the output's `dy`."""
    data, scales, block = as_source(x)
    dtype = result_dtype(x if isinstance(x, torch.Tensor) else dy, out_dtype)
    return operators.activate(data, dy, scales, block, name, encode_options(params), dtype)


class _Table(Mapping[str, Function]):
    """One direction of each activation that `ACT2FN` holds at this moment."""

    def __init__(self, direction: Function, suffix: str) -> None:
        self._direction = direction
        self._named = {name: functools.partial(direction, name) for name in _NAMED}
        for name, function in self._named.items():
            vars(function).update(__name__=name + suffix, __doc__=direction.__doc__)

    def __getitem__(self, name: str) -> Function:
        if name not in ACT2FN:
            raise KeyError(name)
        return self._named[name] if name in _NAMED else functools.partial(self._direction, name)

    def __iter__(self) -> Iterator[str]:
        return iter(ACT2FN)

    def __len__(self) -> int:
        return len(ACT2FN)

    def __repr__(self) -> str:
        return f"<functions for {', '.join(self)}>"


class _GatedNames(Set[str]):
    """The names of the gated activations that `ACT2FN` holds at this moment."""

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in ACT2FN and is_gated_activation(name)

    def __iter__(self) -> Iterator[str]:
        return filter(is_gated_activation, ACT2FN)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    @classmethod
    def _from_iterable(cls, names: Iterable[Any]) -> set[Any]:
        return set(names)

    def __repr__(self) -> str:
        return repr(set(self))


ACTIVATION_FWD: Mapping[str, Function] = _Table(_forward, "_fwd")
ACTIVATION_BWD: Mapping[str, Function] = _Table(_backward, "_bwd")
GLU_VARIANTS: Set[str] = _GatedNames()

gelu = gelu_fwd = ACTIVATION_FWD["gelu"]
silu = silu_fwd = ACTIVATION_FWD["silu"]
relu = relu_fwd = ACTIVATION_FWD["relu"]
qgelu = qgelu_fwd = ACTIVATION_FWD["qgelu"]
srelu = srelu_fwd = ACTIVATION_FWD["srelu"]
glu = glu_fwd = ACTIVATION_FWD["glu"]
swiglu = swiglu_fwd = ACTIVATION_FWD["swiglu"]
geglu = geglu_fwd = ACTIVATION_FWD["geglu"]
reglu = reglu_fwd = ACTIVATION_FWD["reglu"]
sreglu = sreglu_fwd = ACTIVATION_FWD["sreglu"]
qgeglu = qgeglu_fwd = ACTIVATION_FWD["qgeglu"]
clamped_swiglu = clamped_swiglu_fwd = ACTIVATION_FWD["clamped_swiglu"]

gelu_bwd = ACTIVATION_BWD["gelu"]
silu_bwd = ACTIVATION_BWD["silu"]
relu_bwd = ACTIVATION_BWD["relu"]
qgelu_bwd = ACTIVATION_BWD["qgelu"]
srelu_bwd = ACTIVATION_BWD["srelu"]
glu_bwd = ACTIVATION_BWD["glu"]
swiglu_bwd = ACTIVATION_BWD["swiglu"]
geglu_bwd = ACTIVATION_BWD["geglu"]
reglu_bwd = ACTIVATION_BWD["reglu"]
sreglu_bwd = ACTIVATION_BWD["sreglu"]
qgeglu_bwd = ACTIVATION_BWD["qgeglu"]
clamped_swiglu_bwd = ACTIVATION_BWD["clamped_swiglu"]


def swiglu_oai_split(
    gate_up: Input,
    alpha: float,
    beta: float,
    limit: float | None,
    out_dtype: torch.dtype | None = None,
    *,
    layout: str | None = None,
    glu_interleave_size: int | None = None,
) -> torch.Tensor:
    """g sigmoid(alpha g) (u + beta), with g at most `limit` and u within it: `clamped_swiglu`."""
    return clamped_swiglu(
        gate_up,
        alpha=alpha,
        glu_linear_offset=beta,
        limit=limit,
        out_dtype=out_dtype,
        layout=layout,
        glu_interleave_size=glu_interleave_size,
    )
