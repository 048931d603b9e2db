"""The symbolic tensor, and `apply`, which records an op on one and computes it on data."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch

from glulam.dtypes import DTypeLike, as_dtype, as_tensor
from glulam.errors import ArgumentError
from glulam.formula.tracing import trace
from glulam.graph.compute import COMPUTE
from glulam.graph.network import Network, current, default_net
from glulam.graph.node import Node
from glulam.graph.ports import Port, read_dim_range
from glulam.graph.rules import DYNAMIC, spec_of


def _arithmetic(op: Callable[[Any, Any], Any], swap: bool = False) -> Callable[..., Tensor]:
    ordered = (lambda a, b: op(b, a)) if swap else op

    def method(self: Tensor, other: Value | float) -> Tensor:
        if isinstance(other, numbers.Real):
            return pointwise(lambda x: ordered(x, float(other)), self)
        other = other if isinstance(other, Tensor | torch.Tensor) else as_tensor(other)
        return pointwise(ordered, self, other)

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
        self.network = default_net()
        self.name = name
        if trt_tensor is not None:
            self.network._tensorrt()
            dtype, shape = as_dtype(trt_tensor.dtype), tuple(trt_tensor.shape)
            self._node = Node("foreign", (), {"trt_tensor": trt_tensor}, dtype, shape)
            if dim_range is not None:
                ranges = read_dim_range(shape, dim_range)
                self.network._ports.append(Port(trt_tensor.name, dtype, shape, ranges))
            return
        if name is None or shape is None or min(shape, default=0) < DYNAMIC:
            raise ArgumentError(f"an input needs a name and a shape, not {name!r} and {shape!r}")
        shape = tuple(map(int, shape))
        port = Port(name, as_dtype(dtype), shape, read_dim_range(shape, dim_range))
        self._node = self.network._add_input(port)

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
        return self._node.shape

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
        return cast(self, dtype)

    def view(self, shape: Sequence[int]) -> Tensor:
        """The same values in another shape. 0 keeps an axis's length; -1 takes what is left."""
        return apply("view", self, shape=tuple(shape))

    def permute(self, dims: Sequence[int]) -> Tensor:
        axes = tuple(axis_of(self, dim) for dim in dims)
        return apply("permute", self, axes=axes)

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        return transpose(self, dim0, dim1)

    def split(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list[Tensor]:
        return split(self, split_size_or_sections, dim)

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
        return f"Tensor({self.name or self._node.op}: {spec_of(self)})"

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
    return data.clone() if current.network is None else _lift(data, current.network)


def _lift(value: torch.Tensor, network: Network) -> Tensor:
    if not isinstance(value, torch.nn.Parameter):  # its owner may write to it before the build
        value = value.detach().clone()
    node = Node.constant(value, network._path)
    if hasattr(value, "_read"):  # a Parameter: its value is taken, and checked, at build time
        node = Node(
            "constant", (), {"value": value, "read": value._read}, *spec_of(node), node.path
        )
    return Tensor._of(node, network)


def apply(op: str, *operands: Value | None, **attrs: Any) -> Any:
    """Record `op` if an operand is symbolic, and compute it if none is."""
    symbolic = [x for x in operands if isinstance(x, Tensor)]
    if not symbolic:
        return COMPUTE[op](*operands, **attrs)
    network = symbolic[0].network
    if any(x.network is not network for x in symbolic):
        raise ArgumentError(f"{op} was given tensors of two networks; use one network's own")
    tensors = [_lift(x, network) if isinstance(x, torch.Tensor) else x for x in operands]
    nodes = [None if x is None else x._node for x in tensors]
    return Tensor._of(Node.of(op, nodes, attrs, network._path), network)


def pointwise(function: Callable[..., Any], *operands: Value) -> Any:
    """An elementwise formula of broadcast operands, computed in float32 and rounded once."""
    for x in operands:
        if not x.dtype.is_floating_point or x.dtype.itemsize == 1:
            raise ArgumentError(f"arithmetic needs floats, not {spec_of(x)}; cast it first")
    dtype = reduce(torch.promote_types, [x.dtype for x in operands])
    if any(isinstance(x, Tensor) for x in operands):
        function = trace(function, len(operands))
    return apply("pointwise", *operands, formula=function, dtype=dtype)


def axis_of(x: Value, dim: int) -> int:
    """`dim`, which may count from the end, as an axis of `x`."""
    if not -len(x.shape) <= dim < len(x.shape):
        raise ArgumentError(f"a tensor of shape {list(x.shape)} has no axis {dim}")
    return dim % len(x.shape)


def cast(input: Value, dtype: DTypeLike) -> Any:
    """`input` in another dtype. FP8 needs a scale, so it comes from `quantize`."""
    dtype = as_dtype(dtype)
    if dtype == input.dtype:
        return input
    if torch.float8_e4m3fn in (dtype, input.dtype):
        raise ArgumentError("a cast cannot make or read FP8; use quantize or dequantize")
    return apply("cast", input, dtype=dtype)


def transpose(input: Value, dim0: int, dim1: int) -> Any:
    """`input` with two axes exchanged."""
    axes = list(range(len(input.shape)))
    a, b = axis_of(input, dim0), axis_of(input, dim1)
    axes[a], axes[b] = b, a
    return apply("permute", input, axes=tuple(axes))


def split(tensor: Value, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list[Any]:
    """Pieces of a fixed axis: of one size (the last may be shorter), or of the given sizes."""
    axis = axis_of(tensor, dim)
    length, sizes = tensor.shape[axis], split_size_or_sections
    if isinstance(sizes, int):
        starts = range(0, length, sizes) if sizes > 0 else ()
        sizes = [min(sizes, length - start) for start in starts]
    if sum(sizes) != length or min(sizes, default=0) < 0:
        raise ArgumentError(
            f"axis {dim} of {list(tensor.shape)} cannot be split by {split_size_or_sections}"
        )
    return [
        apply("slice", tensor, axis=axis, start=sum(sizes[:index]), length=size)
        for index, size in enumerate(sizes)
    ]
