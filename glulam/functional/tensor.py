"""The symbolic tensor, and `apply`, which records an op on one and computes it on data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from glulam import functional
from glulam.dtypes import DTypeLike, as_dtype, as_tensor, together
from glulam.errors import ArgumentError
from glulam.formula.tracing import trace
from glulam.functional.aliases import VIEWS, Aliases
from glulam.functional.operators import Operators
from glulam.functional.size import Size, length_of, size_of
from glulam.graph.network import Network, current, default_net
from glulam.graph.node import Node
from glulam.graph.ops import OPS
from glulam.graph.ports import Port, read_dim_range
from glulam.graph.shapes import DYNAMIC, Spec, may_equal, spec_of


class _Rank(int):
    """`ndim`, which is a number in torch and a method in TensorRT-LLM."""

    def __get__(self, tensor: Tensor | None, owner: Any) -> Any:
        return owner.rank if tensor is None else _Rank(tensor.rank())

    def __call__(self) -> int:
        return int(self)


class _Device:
    """Equals `trt.TensorLocation.DEVICE` and its name, and needs no TensorRT."""

    name = "DEVICE"

    def __eq__(self, other: object) -> bool:
        return getattr(other, "name", other) == self.name

    def __repr__(self) -> str:
        return self.name


class Tensor(Operators):
    """A value in a network. Made directly, it is an input of the current network.

    -1 in `shape` marks a dynamic axis. `dim_range` maps a name for each axis to a list with one
    entry for each profile: an int, or (min, opt, max). `Tensor(trt_tensor=t)` instead wraps an
    input or a layer's result that you added to `default_trtnet()`; an input may have a `dim_range`.

    Beside the methods here it has those of torch's that `from_torch` records.
    """

    _aliases: Aliases | None = None
    _region: tuple[Any, ...] = ()
    _spoiled = False
    _is_data = False  # it stands for a torch tensor that was given to one of torch's functions
    _name: str | None = None
    _is_port = False

    ndim = _Rank()
    is_nested = requires_grad = False

    def __init__(
        self,
        name: str | None = None,
        dtype: DTypeLike = None,
        shape: Sequence[int] | None = None,
        dim_range: Mapping[str, Sequence[Any]] | None = None,
        is_network_input: bool = True,
        location: Any = "DEVICE",
        network: Network | None = None,
        trt_tensor: Any = None,
    ) -> None:
        self.network = network = network or default_net()
        self.location, self._name, self._is_port = location, name, trt_tensor is None
        if trt_tensor is not None:
            self._is_port = name is None and trt_tensor.is_network_input
            name, dtype, shape = trt_tensor.name, trt_tensor.dtype, trt_tensor.shape
            self._name = self._name or name
        elif not is_network_input:
            raise ArgumentError("a Tensor that is no input of the network needs a trt_tensor")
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
        tensor.network, tensor._node = network, node
        return tensor

    @property
    def name(self) -> str:
        """Setting it renames an input or an output, but for `build`'s, which follow `forward`."""
        self._name = self._name or self.network._new_name(self._node)
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        if self._is_port and name != self.name and not self.network._follows_torch:
            self.network._rename(self.name, name)
        self._name = name

    @property
    def dtype(self) -> torch.dtype:
        return self._node.dtype

    @dtype.setter
    def dtype(self, dtype: DTypeLike) -> None:
        if dtype is not None and as_dtype(dtype) != self.dtype:
            raise ArgumentError(f"{self} cannot become {dtype}; use cast, or mark_output's dtype")

    @property
    def shape(self) -> tuple[int, ...]:
        """A dynamic length equals -1, but gives the real one to views and arithmetic."""
        return tuple(size_of(length, self.network) for length in self._node.shape)

    @shape.setter
    def shape(self, shape: Sequence[int] | None) -> None:
        if shape is not None and tuple(shape) != self.shape:
            raise ArgumentError(f"{self} cannot be given the shape {list(shape)}; use view")

    @property
    def location(self) -> Any:
        return _Device()

    @location.setter
    def location(self, location: Any) -> None:
        if location is not None and self.location != location:
            raise ArgumentError(f"a Tensor's location can only be DEVICE, not {location}")

    @property
    def device(self) -> torch.device:
        """Where to make data that goes with the module's own. An engine moves it as it needs."""
        return self.network._device

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.rank())[::-1])

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    @property
    def trt_tensor(self) -> Any:
        """The `ITensor` for this value in `network.trt_network`."""
        return self.network._trt_tensor(self._read())

    def mark_output(self, name: str | None = None, dtype: DTypeLike = None) -> None:
        """Make this an output of the network, cast to `dtype` if one is given."""
        output = self if dtype is None else self.cast(dtype)
        self.network._add_output(name or self.name, output._read())
        if not self._is_port:
            self._name, self._is_port = name or self.name, True

    def rank(self) -> int:
        return len(self.shape)

    dim = rank

    def numel(self) -> Any:
        return math.prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the length of one axis."""
        return self.shape if dim is None else self.shape[axis_of(self, dim)]

    def is_dynamic(self, dim: int | None = None) -> bool:
        return DYNAMIC in self.shape if dim is None else self.size(dim) == DYNAMIC

    def cast(self, dtype: DTypeLike) -> Tensor:
        return functional.cast(self, dtype)

    def view(self, shape: Any, *more: Any, **options: bool) -> Tensor:
        """`functional.view`, with the lengths in a list or, as in torch, one by one."""
        if isinstance(shape, torch.dtype):
            raise ArgumentError("a view cannot change the dtype of a network's Tensor; use cast")
        if isinstance(shape, Sequence) or len(getattr(shape, "shape", ())):
            return functional.view(self, shape, *more, **options)
        return functional.view(self, [shape, *more], **{"zero_is_placeholder": False} | options)

    def permute(self, dims: Any, *more: int) -> Tensor:
        return functional.permute(self, [dims, *more] if isinstance(dims, int) else dims)

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        return functional.transpose(self, dim0, dim1)

    def split(self, split_size_or_sections: int | Sequence[int], dim: int = 0) -> list[Tensor]:
        return functional.split(self, split_size_or_sections, dim)

    def max(self, *args: Any, **kwargs: Any) -> Any:
        """`max(dim, keepdim=False)` gives the values, and in `build`, as in torch, the indices."""
        dim = args[0] if args else kwargs.get("dim")
        if isinstance(dim, int | Sequence) and not self.network._follows_torch:
            return functional.max(self, *args, **kwargs)
        return self.__torch_function__(torch.max, (), (self, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"a network's Tensor has no attribute {name!r}")
        return partial(_from_torch().method(name), self)

    def _spoil_views(self) -> None:
        if self._aliases:
            self._aliases.spoil_all_but(self)

    def _overwrite(self, result: Tensor) -> Tensor:
        """An operation in place: every name for this tensor sees `result`, as in torch."""
        if self._is_data or (self._aliases and self._aliases.of_data):
            raise ArgumentError(
                "a network cannot write into torch data in place; "
                "write `a = a + b`, or start from `x.new_zeros(...)`"
            )
        self._spoil_views()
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
        return f"Tensor({self._name or self._node.op}: {Spec(self.dtype, self.shape)})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _from_torch().record(function, args, kwargs or {})


def _from_torch() -> Any:
    from glulam.functional import from_torch  # which is written with this module

    return from_torch


Value: TypeAlias = Tensor | torch.Tensor
"""What the functions take: a network's tensor, or data."""


def constant(
    value: Any = None,
    as_dtype: DTypeLike = None,
    as_shape: Sequence[int] | None = None,
    *,
    ndarray: Any = None,
) -> Any:
    """A copy of numpy or torch data: a `Tensor` inside `net_guard`, and a torch tensor outside.

    `ndarray` is TensorRT-LLM's name for `value`. `as_dtype` and `as_shape` convert nothing: they
    say how to read the same bytes.
    """
    if (value is None) == (ndarray is None):
        raise ArgumentError("constant takes one array")
    data = as_tensor(ndarray if value is None else value)
    if as_dtype is not None or as_shape is not None:
        data = _reread(data, as_dtype, tuple(data.shape if as_shape is None else as_shape))
    return data.clone() if current.network is None else lift(data, current.network)


def _reread(data: torch.Tensor, dtype: DTypeLike, shape: tuple[int, ...]) -> torch.Tensor:
    wanted = Spec(data.dtype if dtype is None else as_dtype(dtype), shape)
    if math.prod(shape) * wanted.dtype.itemsize != data.nbytes or min(shape, default=0) < 0:
        raise ArgumentError(f"the bytes of {spec_of(data)} are not those of {wanted}; use cast")
    return data.contiguous().view(-1).view(torch.uint8).view(wanted.dtype).view(shape)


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
            if op == "pointwise":  # whose formula, on data, is still a bare function
                attrs["formula"] = trace(attrs["formula"], len(operands))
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
