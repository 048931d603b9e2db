"""The symbolic tensor, and `apply`, which records an op on one and computes it on data."""

from __future__ import annotations

import dis
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from glulam import functional
from glulam.dtypes import DTypeLike, as_dtype, as_tensor, together
from glulam.errors import ArgumentError
from glulam.functional.aliases import VIEWS, Aliases
from glulam.functional.operators import BINARY, COMPARISONS, Operators
from glulam.functional.size import Size, length_of, size_of
from glulam.graph.network import Network, current, default_net
from glulam.graph.node import Node
from glulam.graph.ops import OPS
from glulam.graph.ports import Port, read_dim_range
from glulam.graph.shapes import DYNAMIC, Spec, may_equal, spec_of


class Tensor(Operators):
    """A value in a network. Made directly, it is an input of the current network.

    -1 in `shape` marks a dynamic axis. `dim_range` maps a name for each axis to a list with one
    entry for each profile: an int, or (min, opt, max). `Tensor(trt_tensor=t)` instead wraps an
    input or a layer's result that you added to `default_trtnet()`; an input may have a `dim_range`.
    """

    _aliases: Aliases | None = None
    _region: tuple[Any, ...] = ()
    _spoiled = False

    def __init__(
        self,
        name: str | None = None,
        dtype: DTypeLike = None,
        shape: Sequence[int] | None = None,
        dim_range: Mapping[str, Sequence[Any]] | None = None,
        *,
        trt_tensor: Any = None,
    ) -> None:
        self.network = network = default_net()
        self.name = name
        if trt_tensor is not None:
            name, dtype, shape = trt_tensor.name, trt_tensor.dtype, trt_tensor.shape
        if name is None or shape is None or min(map(int, shape), default=0) < DYNAMIC:
            raise ArgumentError(f"an input needs a name and a shape, not {name!r} and {shape!r}")
        shape = tuple(map(int, shape))
        ranges = read_dim_range(shape, dim_range)
        names = zip(
            dim_range or [f"{name}.{axis}" for axis in range(len(shape))], shape, strict=True
        )
        axes = tuple(network._new_axis(str(axis)) for axis, length in names if length == DYNAMIC)
        port = Port(name, as_dtype(dtype), shape, ranges, axes)
        if trt_tensor is None:
            self._node = network._add_input(port)
            return
        self._node = Node("foreign", (), {"trt_tensor": trt_tensor}, port.spec)
        network._trt_tensor(self._node)  # its axes can be asked for from now on
        if dim_range is not None:
            network._ports.append(port)

    @staticmethod
    def _of(node: Node, network: Network) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor.network, tensor.name, tensor._node = network, None, node
        return tensor

    @property
    def dtype(self) -> torch.dtype:
        return self._node.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """A dynamic length equals -1, but gives the real one to views and arithmetic."""
        return tuple(size_of(length, self.network) for length in self._node.shape)

    @property
    def trt_tensor(self) -> Any:
        """The `ITensor` for this value in `network.trt_network`."""
        return self.network._trt_tensor(self._read())

    def mark_output(self, name: str | None = None, dtype: DTypeLike = None) -> None:
        """Make this an output of the network, cast to `dtype` if one is given."""
        output = self if dtype is None else self.cast(dtype)
        self.network._add_output(name or self.name or "", output._read())
        self.name = self.name or name

    def ndim(self) -> int:
        return len(self.shape)

    rank = ndim

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the length of one axis."""
        return self.shape if dim is None else self.shape[axis_of(self, dim)]

    def is_dynamic(self, dim: int | None = None) -> bool:
        return DYNAMIC in self.shape if dim is None else self.size(dim) == DYNAMIC

    def cast(self, dtype: DTypeLike) -> Tensor:
        return functional.cast(self, dtype)

    def view(self, shape: Any, *more: Any) -> Tensor:
        """`functional.view`, with the lengths in a list or, as in torch, one by one."""
        if isinstance(shape, Sequence) or len(getattr(shape, "shape", ())):
            return functional.view(self, shape, *more)
        return functional.view(self, [shape, *more], zero_is_placeholder=False)

    def permute(self, dims: Any, *more: int) -> Tensor:
        return functional.permute(self, [dims, *more] if isinstance(dims, int) else dims)

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        return functional.transpose(self, dim0, dim1)

    def split(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list[Tensor]:
        return functional.split(self, split_size_or_sections, dim)

    def _overwrite(self, result: Tensor) -> Tensor:
        """An operation in place. In `build` every name for this tensor sees `result`, as in torch.

        TensorRT-LLM would leave the other names alone, so with a `Builder` they cannot be used.
        """
        if self._aliases:
            self._aliases.spoil_all_but(self)
        if not self.network._follows_torch:
            self._spoiled = True
            return result
        fits = len(result.shape) == len(self.shape) and torch.can_cast(result.dtype, self.dtype)
        if not fits or not all(map(may_equal, spec_of(result).shape, spec_of(self).shape)):
            raise ArgumentError(f"{spec_of(result)} cannot be written over {spec_of(self)}")
        self._node = result.cast(self.dtype)._node
        return self

    def _read(self) -> Node:
        if self._spoiled:
            raise ArgumentError(
                f"{self} was written to in place, under another name or through a view, "
                "which a network cannot follow; write `a = a + b` in place of `a += b`"
            )
        return self._node

    def __repr__(self) -> str:
        return f"Tensor({self.name or self._node.op}: {Spec(self.dtype, self.shape)})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, caller = function.__name__.strip("_"), sys._getframe(1)
        name = {"div": "truediv", "remainder": "mod", "floor_divide": "floordiv"}.get(name, name)
        operation = (BINARY | COMPARISONS).get(name)
        if operation is None or len(args) != 2 or kwargs:
            raise ArgumentError(
                f"torch's {name} cannot be part of a network; use glulam.functional"
            )
        result = operation(*args)
        if function.__name__ == f"{function.__name__.strip('_')}_":
            # After `data += tensor` the name holds the result. `data.add_(tensor)` would lose it.
            if dis.opname[caller.f_code.co_code[caller.f_lasti]] != "BINARY_OP":
                raise ArgumentError("a network's Tensor cannot be written into torch data in place")
            result.network._overwritten.add(args[0].untyped_storage())
            return result.cast(args[0].dtype)
        return result


Value: TypeAlias = Tensor | torch.Tensor
"""What the functions take: a network's tensor, or data."""


def constant(value: Any) -> Any:
    """A copy of numpy or torch data: a `Tensor` inside `net_guard`, and a torch tensor outside."""
    data = as_tensor(value)
    return data.clone() if current.network is None else lift(data, current.network)


def lift(value: torch.Tensor, network: Network) -> Tensor:
    """Data as a tensor of `network`. A parameter's value is taken, and checked, at the build."""
    if value.untyped_storage() in network._overwritten:
        raise ArgumentError(
            "this torch tensor was the target of an operation in place with a network's Tensor, "
            "which cannot change it; write `a = a + b` in place of `a += b`"
        )
    if not isinstance(value, torch.nn.Parameter):  # its owner may write to it before the build
        value = value.detach().clone()
    attrs = {"value": value, "read": value.read} if hasattr(value, "read") else {"value": value}
    return Tensor._of(Node("constant", (), attrs, spec_of(value), network._path), network)


def apply(op: str, *operands: Value | None, **attrs: Any) -> Any:
    """Record `op` if an operand or a size is symbolic, and compute it if none is."""
    values = [x for value in attrs.values() for x in (value if type(value) is tuple else [value])]
    networks = [x.network for x in (*operands, *values) if isinstance(x, Tensor | Size)]
    if not networks:
        try:
            return OPS[op].compute(*together(operands), **attrs)
        except (IndexError, RuntimeError):  # a mistake gets the same words as in a network
            OPS[op].rule(*(None if x is None else spec_of(x) for x in operands), **attrs)
            raise
    network = networks[0]
    if any(other is not network for other in networks):
        raise ArgumentError(f"{op} was given tensors of two networks; use one network's own")
    tensors = [lift(x, network) if isinstance(x, torch.Tensor) else x for x in operands]
    nodes = [None if x is None else x._read() for x in tensors]
    node = Node.of(op, nodes, {k: length_of(v) for k, v in attrs.items()}, network._path)
    if node.effect:
        network._add_effect(node)
    if isinstance(node.spec, Spec):
        result = Tensor._of(node, network)
        if op in VIEWS and (source := tensors[0]) is not None:
            source._aliases = source._aliases or Aliases(source)
            source._aliases.add(result, source)
        return result
    results = (Node.of("result", [node], {"index": i}, node.path) for i in range(len(node.spec)))
    return [Tensor._of(each, network) for each in results]


def axis_of(x: Value, dim: int) -> int:
    """`dim`, which may count from the end, as an axis of `x`."""
    if not -len(x.shape) <= dim < len(x.shape):
        raise ArgumentError(f"a tensor of shape {list(x.shape)} has no axis {dim}")
    return dim % len(x.shape)


def axes_of(x: Value, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """One axis or several, or all for None."""
    if dims is None:
        return tuple(range(len(x.shape)))
    axes = tuple(axis_of(x, dim) for dim in (dims if isinstance(dims, Sequence) else [dims]))
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{dims} names an axis twice")
    return axes
