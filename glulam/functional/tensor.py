"""The symbolic tensor, and `apply`, which records an op on one and computes it on data."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from glulam import functional
from glulam.dtypes import DTypeLike, as_dtype, as_tensor
from glulam.errors import ArgumentError
from glulam.functional.size import Size, length_of, size_of
from glulam.graph.network import Network, current, default_net
from glulam.graph.node import Node
from glulam.graph.ops import OPS
from glulam.graph.ports import Port, read_dim_range
from glulam.graph.shapes import DYNAMIC, Spec, spec_of


def _arithmetic(op: Callable[[Any, Any], Any], swap: bool = False) -> Callable[..., Tensor]:
    ordered = (lambda a, b: op(b, a)) if swap else op

    def method(self: Tensor, other: Value | float) -> Tensor:
        if isinstance(other, numbers.Real):
            return functional.elementwise.pointwise(lambda x: ordered(x, float(other)), self)
        if not isinstance(other, Tensor | torch.Tensor):
            other = other.as_tensor() if isinstance(other, Size) else as_tensor(other)
        return functional.elementwise.pointwise(ordered, self, other)

    return method


class Tensor:
    """A value in a network. Made directly, it is an input of the current network.

    -1 in `shape` marks a dynamic axis. `dim_range` maps a name for each axis to a list with one
    entry for each profile: an int, or (min, opt, max). `Tensor(trt_tensor=t)` instead wraps an
    input or a layer's result that you added to `default_trtnet()`; an input may have a `dim_range`.
    """

    __array_ufunc__ = None  # so that `array * tensor` comes to `__rmul__`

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
        return self.network._trt_tensor(self._node)

    def mark_output(self, name: str | None = None, dtype: DTypeLike = None) -> None:
        """Make this an output of the network, cast to `dtype` if one is given."""
        output = self if dtype is None else self.cast(dtype)
        self.network._add_output(name or self.name or "", output._node)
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
        if isinstance(shape, Sequence):
            return functional.view(self, shape, *more)
        return functional.view(self, [shape, *more], zero_is_placeholder=False)

    def permute(self, dims: Any, *more: int) -> Tensor:
        return functional.permute(self, [dims, *more] if isinstance(dims, int) else dims)

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        return functional.transpose(self, dim0, dim1)

    def split(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list[Tensor]:
        return functional.split(self, split_size_or_sections, dim)

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, swap=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swap=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, swap=True)
    __truediv__ = _arithmetic(operator.truediv)
    __rtruediv__ = _arithmetic(operator.truediv, swap=True)

    def __neg__(self) -> Tensor:
        return self * -1.0

    def __bool__(self) -> bool:
        raise ArgumentError("a network's Tensor has no value yet, so code cannot branch on it")

    def __repr__(self) -> str:
        return f"Tensor({self.name or self._node.op}: {Spec(self.dtype, self.shape)})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__.strip("_")
        reflected = {"add": "radd", "sub": "rsub", "mul": "rmul", "div": "rtruediv"}
        if name in reflected and len(args) == 2 and not kwargs and isinstance(args[1], Tensor):
            return getattr(args[1], f"__{reflected[name]}__")(args[0])
        raise ArgumentError(f"torch's {name} cannot be part of a network; use glulam.functional")


Value: TypeAlias = Tensor | torch.Tensor
"""What the functions take: a network's tensor, or data."""


def constant(value: Any) -> Any:
    """A copy of numpy or torch data: a `Tensor` inside `net_guard`, and a torch tensor outside."""
    data = as_tensor(value)
    return data.clone() if current.network is None else lift(data, current.network)


def lift(value: torch.Tensor, network: Network) -> Tensor:
    """Data as a tensor of `network`. A parameter's value is taken, and checked, at the build."""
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
            return OPS[op].compute(*operands, **attrs)
        except (IndexError, RuntimeError):  # a mistake gets the same words as in a network
            OPS[op].rule(*(None if x is None else spec_of(x) for x in operands), **attrs)
            raise
    network = networks[0]
    if any(other is not network for other in networks):
        raise ArgumentError(f"{op} was given tensors of two networks; use one network's own")
    tensors = [lift(x, network) if isinstance(x, torch.Tensor) else x for x in operands]
    nodes = [None if x is None else x._node for x in tensors]
    node = Node.of(op, nodes, {k: length_of(v) for k, v in attrs.items()}, network._path)
    if OPS[op].writes:
        network._add_write(node)
    if isinstance(node.spec, Spec):
        return Tensor._of(node, network)
    results = (Node.of("result", [node], {"index": i}, node.path) for i in range(len(node.spec)))
    return [Tensor._of(result, network) for result in results]


def axis_of(x: Value, dim: int) -> int:
    """`dim`, which may count from the end, as an axis of `x`."""
    if not -len(x.shape) <= dim < len(x.shape):
        raise ArgumentError(f"a tensor of shape {list(x.shape)} has no axis {dim}")
    return dim % len(x.shape)
