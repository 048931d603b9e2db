"""Launching the Hopper kernel. Only a Triton whose Gluon it is known to suit imports this."""

from __future__ import annotations

import functools
from typing import Any

import torch
from triton import cdiv
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from glulam.kernels.matmul.hopper import hopper_matmul, staged_columns
from glulam.kernels.matmul.problem import Constants, Extras, Problem, Tile
from glulam.kernels.target import target_of


def _integer(itemsize: int) -> Any:
    return gl.dtype(f"int{8 * itemsize}")


@functools.cache
def _shared_layout(rows: int, columns: int, itemsize: int) -> Any:
    return gl.NVMMASharedLayout.get_default_for([rows, columns], _integer(itemsize))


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
    places: int,
) -> None:
    """The tiles cover at most `places` rows."""
    fold, tokens = tile.fold, out.shape[-2]
    count = tile.count(problem, places)
    programs = min(count, tile.rounds * target_of(x.device).processors)
    if not (extras.lists and extras.lists.pairs is not None):  # or only the GPU knows the count
        programs = cdiv(count, cdiv(count, programs))  # as few as take no more waves, equally busy
    if not problem.experts:
        x = _described(x.view(tokens * fold, -1), tile.tokens * fold, tile.depth)
        if tile.is_staged:
            channels = staged_columns(tile.columns // problem.parts, _integer(out.itemsize))
            out = _described(out, 64, channels)
    pieces = w.view(-1, problem.entries // fold)
    weight = _described(pieces, tile.columns * fold, tile.depth // problem.packing)
    constants = Constants(problem), Constants(tile), formula
    options = {"maxnreg": tile.registers, "launch_pdl": True}
    hopper_matmul[programs,](x, weight, out, extras, tokens, *constants, **options)
