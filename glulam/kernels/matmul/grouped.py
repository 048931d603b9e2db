"""The linears of experts, which are matmuls over `Pairs`, and the weighted sum after them."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from glulam.kernels.matmul.launch import Matmul
from glulam.kernels.matmul.pairs import Pairs
from glulam.kernels.operands import await_inputs, dependence

Tensor = torch.Tensor


@triton.jit
def _add_shares(
    rows,
    experts,
    shares,
    out,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A token's rows are added in the order of its experts."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * STEP + tl.arange(0, STEP)
    total = tl.zeros((STEP,), tl.float32)
    await_inputs(DEPENDENT)
    pair, loaded = token * TOP_K, ()
    for slot in tl.static_range(TOP_K):  # so that all the loads are under way together
        row = tl.load(rows + (pair + slot) * WIDTH + column, column < WIDTH)
        loaded += ((row, tl.load(experts + pair + slot), tl.load(shares + pair + slot)),)  # type: ignore[assignment]
    for slot in tl.static_range(TOP_K):
        row, expert, share = loaded[slot]  # type: ignore[var-annotated]
        total += tl.where((expert >= 0) & (expert < COUNT), row.to(tl.float32), 0.0) * share
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def _weighted_sum(y: Tensor, pairs: Pairs, shares: Tensor) -> Tensor:
    *leading, top_k, width = y.shape
    total = y.new_empty((*leading, width))
    if y.numel():
        operands = y, pairs.experts, shares.contiguous(), total
        step = 1024 if pairs.tokens > 64 else 256
        _add_shares[pairs.tokens, triton.cdiv(width, step)](
            *operands, pairs.count, top_k, width, step, **dependence(y.device, True)
        )
    return total


@dataclass(frozen=True)
class Experts:
    """The op `grouped_linear` as `last`, whose input `first` computes if it is given."""

    last: Matmul
    first: Matmul | None = None

    def __call__(self, experts: Tensor, shares: Tensor | None, *operands: Any) -> Tensor:
        """`operands` are those of `last`, and then those of `first`."""
        pairs = Pairs(experts, self.last.problem.experts)
        packed: list[Any] = [x if x is None else x.contiguous() for x in operands]
        x, w, bias, x_scale, w_scale, groups, *earlier = packed
        if self.first:
            x = self.first(*earlier, pairs=pairs)
            x, x_scale = x if isinstance(x, tuple) else (x, earlier[-1])
        y: Tensor = self.last(x, w, bias, x_scale, w_scale, groups, pairs=pairs)
        if shares is None:
            return y.where(((experts >= 0) & (experts < pairs.count))[..., None], 0)
        return _weighted_sum(y, pairs, shares)
