"""Our graph as a TensorRT network, node by node, so that any node's `ITensor` can be had."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.lowerings import LOWERINGS
from glulam.backends.tensorrt.lowerings.quantized import in_blocks
from glulam.backends.tensorrt.quantized import QuantizedLayers
from glulam.errors import EngineError
from glulam.functional.tensor import Tensor
from glulam.graph.network import Network
from glulam.graph.node import Node, ancestors, is_fixed
from glulam.graph.passes.fold import fold
from glulam.graph.shapes import (
    Dim,
    Length,
    Shape,
    Spec,
    dims_in,
    evaluate,
    greatest,
    least,
    names_in,
    spec_of,
    unnamed,
)

NEXT = ":next"
"""A state is an input, and an output at the same address whose name ends in this."""

COUNT = ":count"
"""TensorRT-RTX has no lengths that depend on the data. Such an axis is as long as it could be, and
an output that has it comes with another, named after it and that axis, which says where to cut."""


class Weight(NamedTuple):
    """A constant layer that holds `convert(fold(node))`, in `data`."""

    node: Node
    convert: Callable[[torch.Tensor], torch.Tensor]
    data: torch.Tensor
    trt_weights: Any


class Translator:
    """Holds `network`, the TensorRT side of `source`. Lowerings add layers through `add`."""

    def __init__(self, source: Network, trt_network: Any) -> None:
        self.source, self.network = source, trt_network
        self.add = QuantizedLayers(trt_network)
        self.weights: dict[tuple[Node, str], Weight] = {}
        self.groups: set[tuple[int, ...]] = set()
        self.fixed: set[Node] = set()
        self.tensors: dict[Node, ITensor | None] = {}
        self._constants: dict[tuple[Node, str], ITensor] = {}
        self._axes: dict[str, tuple[ITensor, int]] = {}
        self._counts: dict[str, ITensor] = {}
        self.marked: set[str] = set()
        self._composing = copy.copy(source)  # which may still be recording, at another path

    def catch_up(self) -> None:
        """Add the inputs and the marked outputs that the TensorRT network does not have yet."""
        graph = self.source._graph()
        for node in (*graph.inputs.values(), *graph.effects):
            self.tensor(node)
        for name, node in graph.writes.items():
            self._mark(name + NEXT, self.tensor(node))
        for name, node in graph.outputs.items():
            self._mark(name, self.tensor(node))
            for axis, length in enumerate(node.shape):
                if (count := self._counts.get(getattr(length, "name", ""))) is not None:
                    self._mark(f"{name}:{axis}{COUNT}", count)

    def _mark(self, name: str, tensor: ITensor) -> None:
        if name not in self.marked:
            if tensor.is_network_input or tensor.is_network_output:
                tensor = self.add.output("add_identity", tensor)
            tensor.name = name
            self.network.mark_output(tensor)
            self.marked.add(name)

    def refresh(self) -> None:
        """Take the present value of each weight, which may have been set since it was added."""
        for weight in self.weights.values():
            weight.data.copy_(weight.convert(fold(weight.node)))

    def tensor(self, node: Node) -> ITensor:
        """The `ITensor` of a node, translating what it needs first."""
        for step in ancestors([node], self.tensors):
            if is_fixed(step, self.fixed):
                self.fixed.add(step)
            # A constant, or codes in blocks, are translated by each user in the form that it needs.
            waits = step in self.fixed or in_blocks(step.attrs.get("format"))
            self.tensors[step] = None if waits else self._translate(step)
        return self.constant(node) if node in self.fixed else self.tensors[node]

    def recorded(self, node: Node | None) -> Any:
        """A node as a `Tensor`, so that a lowering can be composed with `functional`."""
        return node and Tensor._of(node, self._composing)

    def translated(self, x: Tensor) -> ITensor:
        """The way back from `recorded`."""
        return self.tensor(x._read())

    def adopted(self, tensor: ITensor, spec: Spec) -> Node:
        """A node for a tensor that a lowering has made of TensorRT's own layers."""
        node = Node("foreign", (), {"trt_tensor": tensor}, spec, self.add.path)
        self.tensors[node] = tensor
        return node

    def late(self, node: Node, after: Node) -> Node:
        """`node`. A constant is made to depend on `after`, so that the builder cannot fold it.

        TensorRT-RTX 1.6 gave wrong values for attention in 16 bits that had constant operands.
        """
        if node not in self.fixed or not api.is_rtx():
            return node
        add, magnitudes = self.add, self.add.unary("ABS", self.float32(after))
        largest = add.reshape(add.reduce("MAX", magnitudes, range(len(after.shape))), ())
        never, zero = add.binary("EQUAL", largest, -1.0), torch.zeros((), dtype=node.dtype)
        return self.adopted(add.select(never, add.constant(zero), self.tensor(node)), spec_of(node))

    def float32(self, node: Node) -> ITensor:
        return self.add.cast(self.tensor(node), torch.float32)

    def constant(
        self,
        node: Node,
        form: str = "",
        convert: Callable[[torch.Tensor], torch.Tensor] = lambda value: value,
        trt_dtype: Any = None,
    ) -> ITensor:
        """A fixed node's value, passed through `convert`. `form` names that version of it."""
        key = node, form
        if key not in self._constants:
            data = convert(fold(node)).cpu().contiguous()
            if self.source._translator is self:  # `refresh` will write into it
                data = data.clone()
            trt_weights = self.add.trt_weights(data, trt_dtype)
            self.weights[key] = Weight(node, convert, data, trt_weights)
            lengths = self.add.shape_of(data, trt_dtype)
            self._constants[key] = self.add.output("add_constant", lengths, trt_weights)
        return self._constants[key]

    def lengths(self, shape: Sequence[Length]) -> ITensor:
        """`shape` as a tensor, computed from the inputs' own shapes."""
        add = self.add
        one = partial(add.indices, [1])
        table: dict[str, Callable[..., ITensor]] = {
            "number": lambda n: add.indices([n]),
            "add": partial(add.binary, "SUM"),
            "mul": partial(add.binary, "PROD"),
            "floordiv": partial(add.binary, "FLOOR_DIV"),
            "min": partial(add.binary, "MIN"),
            "broadcast": lambda a, b: add.select(add.binary("EQUAL", a, one()), b, a),
        }

        def axis(name: str) -> ITensor:
            tensor, index = self._axes[name]
            return add.lengths(tensor, [index])

        return add.concat([evaluate(length, axis, table) for length in shape], 0)

    def sliced(self, x: ITensor, starts: Shape, sizes: Shape, steps: Shape) -> ITensor:
        arguments = starts, sizes, steps
        layer = self.add.add(
            "add_slice", x, *([0 if isinstance(n, Dim) else n for n in a] for a in arguments)
        )
        for index, lengths in enumerate(arguments, 1):
            if names_in(*lengths):
                layer.set_input(index, self.lengths(lengths))
        return layer.get_output(0)

    def expanded(self, x: ITensor, shape: Shape, wanted: Shape) -> ITensor:
        """`x`, of `shape`, with a step of 0 along each axis that is 1 long."""
        steps = [
            1 if n == m else least(greatest(n - 1, 0), 1)
            for n, m in zip(shape, wanted, strict=True)
        ]
        return x if shape == wanted else self.sliced(x, (0,) * len(shape), wanted, tuple(steps))

    def counted(self, name: str, padded: ITensor, count: ITensor) -> ITensor:
        """`padded`, of whose one axis only the first `count` entries are real."""
        self._axes[name], self._counts[name] = (padded, 0), count
        return padded

    def _check_padding(self, node: Node) -> None:
        """Refuse a node through which the padding of a counted axis would reach real entries."""
        lengths = [*dims_in(node.attrs), *(n for n in node.shape if not getattr(n, "name", None))]
        if names_in(*lengths, *node.mixed_lengths) & self._counts.keys():
            raise EngineError(
                f"{node.path}: TensorRT cannot compute {node.op} along an axis whose length "
                'depends on the data; use a mask in place of that axis, or backend="triton"'
            )

    def _translate(self, node: Node) -> ITensor:
        self.add.path = node.path
        if node.op == "result":
            return self.tensor(node.operands[0])[node.attrs["index"]]
        if not node.is_computed:
            return self._source(node)
        if node.op not in LOWERINGS:
            raise EngineError(f"{node.op} has no TensorRT lowering; choose another backend")
        self._check_padding(node)
        self._composing._path = node.path
        return LOWERINGS[node.op](self, node, *node.inputs, **node.attrs)

    def _source(self, node: Node) -> ITensor:
        """An input, a state, or a tensor of the user's own. Named axes are measured on these."""
        tensor = node.attrs.get("trt_tensor")
        if tensor is None:
            name, dtype = node.attrs["name"], api.str_dtype_to_trt(node.dtype)
            if (tensor := self.network.add_input(name, dtype, unnamed(node.shape))) is None:
                raise api.failure(f"add the input {name!r}")
        for index, dim in enumerate(node.shape):
            if isinstance(dim, Dim):
                self._axes.setdefault(str(dim.name), (tensor, index))
                if node.op == "input":
                    tensor.set_dimension_name(index, dim.name)
        return tensor
