"""The product with a 4-bit weight, which stays packed in the plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from glulam.backends.regrouping import Regrouping
from glulam.backends.tensorrt.layers import ITensor
from glulam.backends.tensorrt.quantized import UNIT
from glulam.errors import EngineError
from glulam.graph.node import Node
from glulam.graph.passes.fold import fold
from glulam.graph.shapes import unnamed
from glulam.quantization.packed import MIDDLE, Packed

if TYPE_CHECKING:
    from glulam.backends.tensorrt.translate import Translator

_ROWS, _COLUMNS = 64, 128
"""A weight is padded to multiples of these, as TensorRT-RTX 1.6 got small ones in MXFP8 wrong."""

_INT4_BLOCKS = 128, 64, 32


class PackedWeight:
    """The matrix whose `parts` these are, or that of one `expert`, in a layer of `dtype`."""

    def __init__(
        self,
        t: Translator,
        parts: Sequence[Node],
        format: Packed,
        dtype: torch.dtype,
        expert: int | None = None,
    ) -> None:
        if not t.fixed.issuperset(parts):
            raise EngineError(f"{t.add.path}: on TensorRT, a 4-bit weight must be a constant")
        self._t, self._format, self._dtype, self._expert = t, format, dtype, expert
        self._parts = dict(zip(format.parts, parts, strict=True))
        self._rows = unnamed(parts[0].shape)[-2]
        # TensorRT-RTX sums in float16, which leaves no precision to spare for a rounded weight.
        self._in_float32 = dtype == torch.float16 and "global_scale" in self._parts

    def times(self, x: ITensor) -> ITensor:
        """[tokens, in] -> [tokens, out], in float32 with zero points or for NVFP4 in float16."""
        add, depth = self._t.add, x.shape[-1]
        how, layout = add.trt.MatrixOperation, self._layout(depth)
        if self._dtype == torch.float16:
            self._check_range()
        if layout.moves(depth):
            columns = self._of_the_order(layout, "columns", lambda own: own.clamp(min=0).int())
            x = add.output("add_gather", x, columns, 1)
        x = add.cast(x, torch.float32) if self._in_float32 else x
        y = add.output("add_matrix_multiply", x, how.NONE, self._widened(layout, x), how.TRANSPOSE)
        if y.shape[-1] > self._rows:
            y = add.narrow(y, 1, 0, self._rows)
        if self._format.zero_points:
            y = add.binary("SUB", add.cast(y, torch.float32), self._offsets(x, layout, depth))
        return y

    def _own(self, value: torch.Tensor) -> torch.Tensor:
        return value if self._expert is None else value[self._expert]

    def _value(self, part: str) -> torch.Tensor:
        return self._own(fold(self._parts[part]))

    def _constant(
        self, part: str, form: str, convert: Callable[..., Any], dtype: Any = None
    ) -> Any:
        form += "" if self._expert is None else f" of expert {self._expert}"
        return self._t.constant(self._parts[part], form, lambda x: convert(self._own(x)), dtype)

    def _layout(self, depth: int) -> Regrouping:
        """In the block that takes the fewest bytes. A rank may have few columns of a group."""
        format = self._format
        index = self._value("group_index") if format.ordered else None
        blocks = _INT4_BLOCKS if format.is_integer else [format.columns or 1]
        layouts = (Regrouping.of(format, depth, index, n, _COLUMNS // n) for n in blocks)
        return min(layouts, key=lambda x: len(x.columns) + 4 * len(x.groups))

    def _of_the_order(self, layout: Regrouping, form: str, convert: Callable[..., Any]) -> ITensor:
        """A constant that is made of the new columns. A refit replaces it with the weight."""
        part = "group_index" if self._format.ordered else "codes"
        return self._constant(part, form, lambda _: convert(layout.columns))

    def _widened(self, layout: Regrouping, x: ITensor) -> ITensor:
        """The weight in the layer's dtype, without zero points."""
        add, format, types = self._t.add, self._format, self._t.add.trt.DataType

        def tall(matrix: torch.Tensor) -> torch.Tensor:
            return torch.cat([matrix, matrix[:1].expand(-self._rows % _ROWS, -1)])

        def codes(packed: torch.Tensor) -> torch.Tensor:  # TensorRT's INT4 is two's complement
            return tall(layout.codes(packed)) ^ format.parts["codes"].padding

        def scales(scale: torch.Tensor) -> torch.Tensor:
            scale = layout.by_block(scale)
            return tall(scale.to(self._dtype) if format.is_integer else scale)

        scale = self._constant(
            "scale", "blocks", scales, types.E8M0 if format.exponent_scale else None
        )
        weight = self._constant(
            "codes", "blocks", codes, types.INT4 if format.is_integer else types.FP4
        )
        if "global_scale" in self._parts:
            # After the product, that scale would give every gate a kernel that build.py must undo.
            def rows(overall: torch.Tensor) -> torch.Tensor:
                return tall(format.group_scales(torch.full_like(overall, 1 / UNIT), overall))

            scale = add.dq(scale, self._late_unit(x), torch.float32)
            values = add.dq(weight, scale, torch.float32, 1)
            values = add.binary("PROD", values, self._constant("global_scale", "rows", rows))
            return values if self._in_float32 else add.cast(values, self._dtype)
        values = add.dq(weight, scale, self._dtype, 1)
        if format.is_integer and self._dtype == torch.float32:
            # TensorRT-RTX 1.6 would fuse this with the product, and then find no kernel for that.
            return add.binary("PROD", values, add.binary("DIV", self._late_unit(x), UNIT))
        return values

    def _late_unit(self, x: ITensor) -> ITensor:
        """`UNIT`, in a form that TensorRT cannot know at the build."""
        add = self._t.add
        return add.late_unit(add.unary("ABS", add.cast(x, torch.float32)))

    def _offsets(self, x: ITensor, layout: Regrouping, depth: int) -> ITensor:
        """x (w - z) is x w less the product of each block's sum of x with z. This is the latter."""
        add, x = self._t.add, self._t.add.cast(x, torch.float32)
        if len(layout.columns) > depth:
            real = self._of_the_order(layout, "real columns", lambda own: (own >= 0).float())
            x = add.binary("PROD", x, real)
        blocks = add.resize_last(x, len(layout.groups), layout.block)
        sums = add.output("add_reduce", blocks, add.trt.ReduceOperation.SUM, 1 << 2, False)

        def offsets(zeros: torch.Tensor) -> torch.Tensor:
            scale = self._value("scale").to(self._dtype).float()
            return layout.by_block((zeros.float() - MIDDLE) * scale)

        how, weight = add.trt.MatrixOperation, self._constant("zero_points", "offsets", offsets)
        return add.output("add_matrix_multiply", sums, how.NONE, weight, how.TRANSPOSE)

    def _check_range(self) -> None:
        """TensorRT widens codes and scales to the layer's dtype. The other backends do not."""
        overall = self._value("global_scale") if "global_scale" in self._parts else None
        largest = self._format.group_scales(self._value("scale"), overall).abs().max()
        if largest * (MIDDLE if self._format.is_integer else 6) > torch.finfo(torch.float16).max:
            raise EngineError(
                f"{self._t.add.path}: the 4-bit weight has values that float16 cannot hold, to "
                'which TensorRT would widen it; give the layer bfloat16, or use backend="triton"'
            )
