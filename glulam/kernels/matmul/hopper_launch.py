"""Launching the Hopper kernel. Only a Triton whose Gluon it is known to suit imports this."""

from __future__ import annotations

import functools
from typing import Any

import torch
from triton import cdiv
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from glulam.kernels.matmul.hopper import hopper_matmul
from glulam.kernels.matmul.problem import Constants, Extras, Problem, Tile
from glulam.kernels.target import target_of


@functools.cache
def _shared_layout(rows: int, columns: int, itemsize: int) -> Any:
    return gl.NVMMASharedLayout.get_default_for([rows, columns], gl.dtype(f"int{8 * itemsize}"))


def _described(matrix: torch.Tensor, rows: int, columns: int) -> Any:
    layout = _shared_layout(rows, columns, matrix.itemsize)
    return TensorDescriptor.from_tensor(matrix, [rows, columns], layout)


def launch(
    x: torch.Tensor,
    w: torch.Tensor,
    out: Any,
    extras: Extras,
    problem: Problem,
    tile: Tile,
    formula: Any,
) -> None:
    tokens, fold = len(x), tile.fold
    count = tile.count(problem, tokens)
    waves = cdiv(count, target_of(x.device).processors)
    if tile.stores_by_tma:
        out = _described(out, 64, min(tile.columns // problem.parts, 256 // out.itemsize, 128))
    hopper_matmul[cdiv(count, waves),](  # as few programs as take no more waves, all equally busy
        _described(x.view(tokens * fold, -1), tile.tokens * fold, tile.depth),
        _described(w.view(len(w) * fold, -1), tile.columns * fold, tile.depth),
        out,
        extras,
        tokens,
        Constants(problem),
        Constants(tile),
        formula,
        maxnreg=tile.registers,
        launch_pdl=True,
    )
