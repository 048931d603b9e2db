"""Our graph as a TensorRT network, node by node, so that any node's `ITensor` can be had."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from glulam.backends.tensorrt import api
from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.quantized import UNIT, QuantizedLayers
from glulam.dtypes import FP8
from glulam.errors import ArgumentError
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import Formula
from glulam.graph.compute import fold
from glulam.graph.network import Network
from glulam.graph.node import Node, ancestors, is_fixed
from glulam.quantization.formats import FP8_PER_TENSOR, Format


class Weight(NamedTuple):
    """A constant layer that holds `shape(fold(node))`, in `data`."""

    node: Node
    shape: Callable[[torch.Tensor], torch.Tensor]
    data: torch.Tensor
    trt_weights: Any


class Translator:
    """Holds `network`, the TensorRT side of `source`. Each `_<op>` method translates one op."""

    def __init__(self, source: Network, trt_network: Any) -> None:
        self.source, self.network = source, trt_network
        self.add = QuantizedLayers(trt_network)
        self.weights: dict[tuple[Node, str], Weight] = {}
        self.groups: set[tuple[int, ...]] = set()
        self._fixed: set[Node] = set()
        self._tensors: dict[Node, ITensor | None] = {}
        self._constants: dict[tuple[Node, str], ITensor] = {}
        self._marked: set[str] = set()

    def catch_up(self) -> None:
        """Add the inputs and the marked outputs that the TensorRT network does not have yet."""
        for node in self.source._inputs.values():
            self.tensor(node)
        for name, node in self.source._outputs.items():
            if name not in self._marked:
                tensor = self.tensor(node)
                if tensor.is_network_input or tensor.is_network_output:
                    tensor = self.add.output("add_identity", tensor)
                tensor.name = name
                self.network.mark_output(tensor)
                self._marked.add(name)

    def refresh(self) -> None:
        """Take the present value of each weight, which may have been set since it was added."""
        for weight in self.weights.values():
            weight.data.copy_(weight.shape(fold(weight.node)))

    def tensor(self, node: Node) -> ITensor:
        """The `ITensor` of a node, translating what it needs first."""
        for step in ancestors([node], self._tensors):
            if is_fixed(step, self._fixed):
                self._fixed.add(step)
            self._tensors[step] = None if self._waits(step) else self._translate(step)
        if node in self._fixed:
            return self._constant(node)
        return self._tensors[node]

    def _waits(self, node: Node) -> bool:
        """Whether the node's users translate it, each in the form that it needs."""
        return node in self._fixed or _in_blocks(node.attrs.get("format"))

    def _translate(self, node: Node) -> ITensor:
        self.add.path = node.path
        return getattr(self, f"_{node.op}")(*node.inputs, node=node, **node.attrs)

    def _constant(
        self,
        node: Node,
        form: str = "",
        shape: Callable[[torch.Tensor], torch.Tensor] = lambda value: value,
        trt_dtype: Any = None,
    ) -> ITensor:
        key = node, form
        if key not in self._constants:
            data = shape(fold(node)).cpu().contiguous()
            if self.source._translator is self:  # `refresh` will write into it
                data = data.clone()
            trt_weights = self.add.trt_weights(data, trt_dtype)
            self.weights[key] = Weight(node, shape, data, trt_weights)
            self._constants[key] = self.add.output("add_constant", tuple(data.shape), trt_weights)
        return self._constants[key]

    def _float(self, node: Node) -> ITensor:
        return self.add.cast(self.tensor(node), torch.float32)

    def _input(self, *, node: Node, name: str) -> ITensor:
        tensor = self.network.add_input(name, api.str_dtype_to_trt(node.dtype), node.shape)
        if tensor is None:
            raise api.failure(f"add the input {name!r}")
        return tensor

    def _foreign(self, *, node: Node, trt_tensor: ITensor) -> ITensor:
        return trt_tensor

    def _pointwise(self, *xs: Node, node: Node, formula: Formula, dtype: torch.dtype) -> ITensor:
        (y,) = formula.evaluate(self.add.primitives(), [self._float(x) for x in xs])
        if not formula.steps:  # every node needs a tensor of its own, to take its own name
            y = self.add.output("add_identity", y)
        return self.add.cast(y, dtype)

    def _part(self, x: Node, *, node: Node, layout: GateLayout, gate: bool) -> ITensor:
        add, last, channels = self.add, len(x.shape) - 1, node.shape[-1]
        index = int(gate != layout.gate_first)
        if layout.interleave is None:
            return add.narrow(self.tensor(x), last, index * channels, channels)
        size = layout.interleave
        blocks = add.resize_last(self.tensor(x), channels // size, 2, size)
        return add.resize_last(add.narrow(blocks, last + 1, index, 1), channels, merge=3)

    def _scale(self, x: Node, *, node: Node, format: Format) -> ITensor:
        return self.add.scale_for(self.tensor(x), format)

    def _is_plain_qdq(self, scale: Node, format: Format) -> bool:
        return format == FP8_PER_TENSOR and scale in self._fixed

    def _scalar(self, scale: Node) -> ITensor:
        return self._constant(scale, "scalar", lambda value: value.reshape(()))

    def _quantize(self, x: Node, scale: Node, *, node: Node, format: Format) -> ITensor:
        if self._is_plain_qdq(scale, format):
            return self.add.q(self.tensor(x), self._scalar(scale), FP8)
        return self.add.encode(self.tensor(x), self.tensor(scale), format)

    def _dequantize(
        self, codes: Node, scale: Node, *, node: Node, format: Format, dtype: torch.dtype
    ) -> ITensor:
        if self._is_plain_qdq(scale, format):
            return self.add.dq(self.tensor(codes), self._scalar(scale), dtype)
        values = self.add.decode(
            self.tensor(codes), self.tensor(scale), format, self.add.number(UNIT)
        )
        return self.add.cast(values, dtype)

    def _weight(self, codes: Node, scale: Node, format: Format, dtype: torch.dtype) -> ITensor:
        """The dequantized weight. Its codes stay 8 bits wide in the engine."""
        flat = (
            self._scalar(scale)
            if format.rows is None
            else self._constant(scale, "flat", torch.flatten)
        )
        return self.add.dq(self.tensor(codes), flat, dtype)

    def _blockwise(
        self,
        x: ITensor,
        codes: Node,
        scale: Node,
        x_format: Format,
        format: Format,
        dtype: torch.dtype,
    ) -> tuple[ITensor, ITensor]:
        """The float matrix `x` and a weight, each through its blocks, padded to whole ones.

        TensorRT-RTX 1.6 computes wrong values, with no warning, where a partial block is cut off
        again, and for an MXFP8 weight of under 64 rows or columns.
        """
        add, block, least = self.add, format.columns or 1, 64 if format.exponent_scale else 1
        rows, width = (max(length, least) for length in codes.shape)
        width += -width % block
        x, weight = add.widened(x, width), self._constant(codes, "blocks", _padding(rows, width, 0))
        if format.exponent_scale:
            padding = _padding(rows, width // block, 127)
            scales = self._constant(scale, "blocks", padding, add.trt.DataType.E8M0)
            return add.through_mxfp8(x, dtype), add.dq(weight, scales, dtype, 1)
        x_scale, size = add.scale_for(x, x_format), format.rows or 1
        a = add.decode(add.encode(x, x_scale, x_format), x_scale, x_format, add.number(UNIT))
        by_row = self._constant(scale, "rows", lambda s: s.repeat_interleave(size, 0)[:rows])
        b = add.decode(weight, by_row, format, add.late_unit(x_scale))
        return add.cast(a, dtype), add.cast(b, dtype)

    def _linear(
        self,
        x: Node,
        weight: Node,
        bias: Node | None,
        x_scale: Node,
        weight_scale: Node,
        *,
        node: Node,
        x_format: Format | None,
        weight_format: Format | None,
        dtype: torch.dtype,
    ) -> ITensor:
        add = self.add
        per_token = x_format is not None and (x_format.rows, x_format.columns) == (1, None)
        source = self.tensor(x.operands[0] if _in_blocks(x_format) else x)
        if x_format and weight_format and _in_blocks(x_format):
            rows = self._rows(source)
            a, b = self._blockwise(rows, weight, weight_scale, x_format, weight_format, dtype)
        elif weight_format is None:
            a, b = source, self.tensor(weight)
        else:
            a, b = source, self._weight(weight, weight_scale, weight_format, dtype)
            if per_token:  # the token's scale comes out of the sum
                a = add.dq(source, add.number(UNIT), dtype)
            elif x_format:
                a = self._dequantize(x, x_scale, node=node, format=x_format, dtype=dtype)
        how, outputs = add.trt.MatrixOperation, node.shape[-1]
        y = add.output("add_matrix_multiply", self._rows(a), how.NONE, b, how.TRANSPOSE)
        if y.shape[-1] > outputs:
            y = add.narrow(y, 1, 0, outputs)
        if len(x.shape) != 2:
            y = add.reshape_to(y, add.lengths(source, [*range(len(x.shape) - 1), (outputs,)]))
        if per_token and x_format:
            y = add.rescale("PROD", add.cast(y, torch.float32), self.tensor(x_scale), x_format)
        if bias is not None:
            y = add.binary("SUM", y, self._float(bias) if per_token else self.tensor(bias))
        return add.cast(y, dtype)

    def _rows(self, x: ITensor) -> ITensor:
        return x if len(x.shape) == 2 else self.add.reshape(x, (-1, x.shape[-1]))

    def _matmul(self, a: Node, b: Node, *, node: Node) -> ITensor:
        left, right = (self.add.with_rank(self.tensor(x), len(node.shape)) for x in (a, b))
        plain = self.add.trt.MatrixOperation.NONE
        return self.add.output("add_matrix_multiply", left, plain, right, plain)

    def _cast(self, x: Node, *, node: Node, dtype: torch.dtype) -> ITensor:
        return self.add.cast(self.tensor(x), dtype)

    def _view(self, x: Node, *, node: Node, shape: tuple[int, ...]) -> ITensor:
        return self.add.reshape(self.tensor(x), shape)

    def _permute(self, x: Node, *, node: Node, axes: tuple[int, ...]) -> ITensor:
        return self.add.permute(self.tensor(x), axes)

    def _slice(self, x: Node, *, node: Node, axis: int, start: int, length: int) -> ITensor:
        return self.add.narrow(self.tensor(x), axis, start, length)

    def _concat(self, *parts: Node, node: Node, axis: int) -> ITensor:
        return self.add.concat([self.tensor(x) for x in parts], axis)

    def _collective(self, x: ITensor, kind: str, reduce: str, group: tuple[int, ...]) -> ITensor:
        api.need_layer(self.network, "add_dist_collective", "collectives (they need TensorRT 11)")
        self.groups.add(group)
        if len(self.groups) > 1:
            raise ArgumentError(
                f"a TensorRT engine has one communicator, so it cannot serve the groups "
                f"{sorted(self.groups)}; build one engine for each"
            )
        trt = self.add.trt
        operations = getattr(trt.CollectiveOperation, kind), getattr(trt.ReduceOperation, reduce)
        return self.add.output("add_dist_collective", x, *operations, -1, [], num_ranks=len(group))

    def _allreduce(self, x: Node, *, node: Node, group: tuple[int, ...]) -> ITensor:
        return self._collective(self.tensor(x), "ALL_REDUCE", "SUM", group)

    def _allgather(self, x: Node, *, node: Node, group: tuple[int, ...], axis: int) -> ITensor:
        """TensorRT gathers along the first axis, so the wanted one is moved there and back."""
        axes = list(range(len(x.shape)))
        axes[0], axes[axis] = axis, 0
        gathered = self._collective(
            self.add.permute(self.tensor(x), axes), "ALL_GATHER", "NONE", group
        )
        return self.add.permute(gathered, axes)


def _in_blocks(format: Format | None) -> bool:
    return format is not None and (format.columns or 1) > 1


def _padding(rows: int, columns: int, byte: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that fills a matrix of 8-bit values up to this shape."""

    def pad(matrix: torch.Tensor) -> torch.Tensor:
        margins = 0, columns - matrix.shape[1], 0, rows - matrix.shape[0]
        padded = torch.nn.functional.pad(matrix.view(torch.uint8), margins, value=byte)
        return padded.view(matrix.dtype) if any(margins) else matrix

    return pad
