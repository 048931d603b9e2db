"""Launching the matmul kernel that suits a problem and a token count."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from glulam.formula import Formula
from glulam.kernels.activation import activate
from glulam.kernels.codegen import jit_formula
from glulam.kernels.matmul import tiles
from glulam.kernels.matmul.persistent import block_scaled_matmul, persistent_matmul
from glulam.kernels.matmul.problem import Extras, Problem, Tile
from glulam.kernels.matmul.streaming import add_splits, streaming_matmul
from glulam.kernels.quantize import quantize
from glulam.kernels.target import launches_early, target_of
from glulam.packing import Packing
from glulam.quantization.formats import FP8_1X128, FP8_PER_TENSOR, Format

Tensor = torch.Tensor


@dataclass(frozen=True)
class _Constants:
    """A record whose fields reach a kernel as constexprs, which a shape must be made of."""

    record: Problem | Tile

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.record, name)
        return value if triton.knobs.runtime.interpret else tl.constexpr(value)


@dataclass(frozen=True)
class Matmul:
    """formula(x W^T + bias), as `dtype` or as codes of `format`."""

    problem: Problem
    dtype: torch.dtype
    formula: Formula | None = None
    format: Format | None = None

    def tile(self, tokens: int, device: torch.device) -> Tile:
        return tiles.choose_tile(self.problem, tiles.size_class(tokens), target_of(device))

    def __call__(
        self,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        x_scale: Tensor | None,
        w_scale: Tensor | None,
        out_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The result, or its codes; with their scales, too, unless `out_scale` was given."""
        rows = x.reshape(-1, x.shape[-1])
        if not rows.is_contiguous() or rows.data_ptr() % 16:
            rows = rows.clone(memory_format=torch.contiguous_format)
        tile = self.tile(max(1, len(rows)), x.device)
        dynamic = self.format is not None and out_scale is None
        if self.format == FP8_1X128 and tile.kernel == "persistent" and self.problem.block:
            out_scale = x.new_empty(
                (*x.shape[:-1], self.problem.channels // 128), dtype=torch.float
            )
        extras = Extras(bias, x_scale, w_scale, out_scale)
        if tile.kernel == "cublas":
            y = self._cublas(rows, w, extras)
        else:
            dtype = self.dtype if out_scale is None else FP8_PER_TENSOR.dtype
            y = rows.new_empty((len(rows), self.problem.channels), dtype=dtype)
            if len(rows):
                self._launch(rows, w, y, extras, tile)
        y = y.view(*x.shape[:-1], self.problem.channels)
        if self.format is None or not dynamic:
            return y
        if out_scale is not None:
            return y, out_scale
        result = quantize(None, y, format=self.format, dependent=launches_early(y.device))
        return result.codes, result.scale

    def _launch(self, x: Tensor, w: Tensor, y: Tensor, extras: Extras, tile: Tile) -> None:
        problem, tokens = self.problem, len(x)
        count = triton.cdiv(tokens, tile.tokens) * triton.cdiv(problem.columns, tile.columns)
        count *= tile.splits
        out: Any = y
        if tile.splits > 1:
            out = x.new_empty((tile.splits, tokens, problem.columns), dtype=torch.float32)
        if tile.kernel == "streaming":
            self._run(streaming_matmul[count,], (x, w, out, extras, tokens), tile, x.device)
        else:
            describe = TensorDescriptor.from_tensor
            if tile.splits == 1:
                width = 128 if problem.block else min(tile.columns // problem.parts, 128)
                out = describe(y, [tile.tokens, width])
            operands = (
                describe(x, [tile.tokens, tile.depth]),
                describe(w, [128 if problem.block else tile.columns, tile.depth]),
            )
            kernel = block_scaled_matmul if problem.block else persistent_matmul
            programs = min(count, target_of(x.device).processors)
            self._run(kernel[programs,], (*operands, out, extras, tokens), tile, x.device)
        if tile.splits > 1:
            small = Tile("sum", 4, 256, splits=tile.splits)
            grid = triton.cdiv(tokens, small.tokens), triton.cdiv(problem.columns, small.columns)
            self._run(add_splits[grid], (out, y, extras, tokens), small, x.device)

    def _run(
        self, kernel: Any, operands: tuple[Any, ...], tile: Tile, device: torch.device
    ) -> None:
        formula, early = self.formula and jit_formula(self.formula), launches_early(device)
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "launch_pdl": early}
        kernel(*operands, _Constants(self.problem), _Constants(tile), formula, early, **options)

    def _cublas(self, x: Tensor, w: Tensor, extras: Extras) -> Tensor:
        if extras.w_scale is None:
            y = torch.nn.functional.linear(x, w, extras.bias)
        else:
            scales = extras.x_scale, extras.w_scale
            y = torch._scaled_mm(x, w.T, *scales, extras.bias, None, self.dtype, True)
        packing = Packing(True, self.problem.interleave) if self.problem.interleave else None
        if extras.out_scale is not None:
            options = {"format": FP8_PER_TENSOR, "scale": extras.out_scale, "packing": packing}
            return quantize(self.formula, y, **options).codes
        return activate(self.formula, y, packing=packing) if self.formula else y
