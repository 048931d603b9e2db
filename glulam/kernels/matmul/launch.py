"""Launching the matmul kernel that suits a problem and a token count."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from triton import cdiv

from glulam.dtypes import FP8, wide_product
from glulam.formula.gates import GateLayout
from glulam.formula.tracing import IDENTITY, Formula
from glulam.kernels.activation import activate
from glulam.kernels.codegen import jit_formula
from glulam.kernels.matmul import tiles
from glulam.kernels.matmul.pairs import Pairs
from glulam.kernels.matmul.problem import Constants, Extras, Problem, Tile
from glulam.kernels.matmul.streaming import add_splits, streaming_matmul
from glulam.kernels.operands import as_rows
from glulam.kernels.quantize import quantize
from glulam.kernels.target import launches_early, target_of
from glulam.quantization.formats import FP8_1X128, MXFP8, Format

Tensor = torch.Tensor


def _of_mxfp8(codes: Tensor, scales: Any) -> Tensor:
    """The values of a matrix, which bfloat16 holds exactly."""
    blocks: Any = {"input_scales": [scales.view(len(codes), -1)], "input_block": MXFP8.columns}
    return activate(IDENTITY, codes, dtype=torch.bfloat16, dependent=True, **blocks)


@dataclass(frozen=True)
class Matmul:
    """formula(x W^T + bias, *others), as `dtype` or as codes of `format`."""

    problem: Problem
    dtype: torch.dtype
    formula: Formula | None = None
    format: Format | None = None
    cublas_formula: Formula | None = None
    """`formula` for a product that has the gate's weight scale throughout, as cuBLAS gives it."""

    def tile(self, tokens: int, device: torch.device) -> Tile:
        return tiles.choose_tile(self.problem, tiles.size_class(tokens), target_of(device))

    def __call__(
        self,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        x_scale: Tensor | None,
        w_scale: Tensor | None,
        groups: Tensor | None = None,
        out_scale: Tensor | None = None,
        *others: Tensor,
        pairs: Pairs | None = None,
    ) -> Any:
        """The result, or its codes; with their scales, too, unless `out_scale` was given."""
        leading, channels = pairs.experts.shape if pairs else x.shape[:-1], self.problem.channels
        others = tuple(other.expand(*leading, channels) for other in others)
        x = x.reshape(-1, x.shape[-1])
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        tile, static = (
            self.tile(max(1, pairs.busy if pairs else len(x)), x.device),
            out_scale is not None,
        )
        if tile.kernel == "cublas" and self.problem.only_adds:
            return torch.addmm(others[0].reshape(-1, channels), x, w.T).view(*leading, channels)
        if tile.kernel == "cublas":
            y = self._cublas(x, w, bias, x_scale, w_scale).view(*leading, len(w))
            return self._finished(self.cublas_formula or self.formula, y, out_scale, *others)
        if tile.kernel == "ungated":
            y = Matmul(self.problem.ungated, self.dtype)(x, w, bias, x_scale, w_scale, pairs=pairs)
            return self._finished(self.formula, y.view(*leading, w.shape[-2]), out_scale, *others)
        if tile.kernel == "widened":
            if self.problem.exponent_scales:
                x, w, x_scale, w_scale = _of_mxfp8(x, x_scale), _of_mxfp8(w, w_scale), None, None
            else:
                w = activate(IDENTITY, w, dtype=x.dtype, dependent=True)
            product, x = replace(self, problem=self.problem.widened), x.view(*leading, -1)
            return product(x, w, bias, x_scale, w_scale, None, out_scale, *others)
        whole_blocks = self.problem.block and tile.is_staged and tile.columns == 256
        if self.format == FP8_1X128 and whole_blocks:
            out_scale = x.new_empty((*leading, channels // 128), dtype=torch.float32)
        y = x.new_empty((leading.numel(), channels), dtype=self.dtype if out_scale is None else FP8)
        if len(x):
            rows = tuple(map(as_rows, others)) or None
            lists = pairs and pairs.in_tiles(tile.tokens)
            extras = Extras(bias, x_scale, w_scale, groups, out_scale, rows, lists)
            self._launch(x, w, y, extras, tile)
        y = y.view(*leading, channels)
        if out_scale is None:
            return self._finished(None, y, None)
        return y if static else (y, out_scale)

    def _finished(
        self, formula: Formula | None, y: Tensor, out_scale: Tensor | None, *others: Tensor
    ) -> Any:
        """Apply what the matmul left undone of the formula and the format, in one kernel."""
        gated = formula and self.problem.interleave
        options: dict[str, Any] = {
            "layout": GateLayout(True, self.problem.interleave) if gated else None,
            "dependent": launches_early(y.device),
        }
        if self.format is None:
            return activate(formula, y, *others, dtype=y.dtype, **options) if formula else y
        result = quantize(formula, y, *others, format=self.format, scale=out_scale, **options)
        return (result.codes, result.scale) if out_scale is None else result.codes

    def _launch(self, x: Tensor, w: Tensor, y: Tensor, extras: Extras, tile: Tile) -> None:
        problem, tokens = self.problem, len(y)
        places = extras.lists.experts.numel() * tile.tokens if extras.lists else tokens
        formula, early = self.formula and jit_formula(self.formula), launches_early(x.device)

        def run(kernel: Any, tile: Tile, *operands: Tensor) -> None:
            constants = Constants(problem), Constants(tile), formula, early
            kernel(*operands, extras, tokens, *constants, num_warps=tile.warps, launch_pdl=early)

        out, w = y, w.view(torch.int16) if problem.group_size else w
        if problem.exponent_scales and not tile.scales_mxfp8_sums:  # once, not for each weight tile
            x = _of_mxfp8(x, extras.x_scale)
        if tile.splits > 1:
            out = x.new_empty((tile.splits, tokens, problem.columns), dtype=torch.float32)
        if tile.kernel == "hopper":
            hopper = importlib.import_module("glulam.kernels.matmul.hopper_launch")
            hopper.launch(x, w, out, extras, problem, tile, formula, places)
        else:
            run(streaming_matmul[tile.count(problem, places),], tile, x, w, out)
        if tile.splits > 1:
            small = Tile("sum", 4, 256, splits=tile.splits)
            grid = cdiv(tokens, small.tokens), cdiv(problem.columns, small.columns)
            run(add_splits[grid], small, out, y)

    def _cublas(
        self, x: Tensor, w: Tensor, bias: Tensor | None, x_scale: Any, w_scale: Tensor | None
    ) -> Tensor:
        if w_scale is None and self.dtype != x.dtype:
            return wide_product(x, w)
        if w_scale is None:
            return torch.nn.functional.linear(x, w, bias)
        scales = x_scale, w_scale.flatten()[:1]
        return torch._scaled_mm(x, w.T, *scales, bias, None, self.dtype, True)
