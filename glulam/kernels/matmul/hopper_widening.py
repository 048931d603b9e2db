"""The Hopper kernel's sums for weights that must first be made 16 bits wide.

The weight gives the product's rows, because only that operand can come from registers. Each warp
group takes 64 of them, and widens its codes while the other group has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from glulam.kernels.matmul.hopper_sums import step_count, zero_sums
from glulam.kernels.matmul.streaming import widened


@gluon.jit
def _exponents(extras, column, step, LAYOUT: gl.constexpr, P: gl.constexpr, T: gl.constexpr):
    """One step's MXFP8 scales [64, blocks], each in the threads that hold its codes."""
    count: gl.constexpr = T.depth // 32
    blocks = gl.zeros([64, T.depth], gl.int8, LAYOUT).reshape(64, count, 32)
    layout: gl.constexpr = gl.SliceLayout(2, blocks.type.layout)
    row = gl.minimum(column + gl.arange(0, 64, gl.SliceLayout(1, layout)), P.columns - 1)
    block = gl.minimum(step * count + gl.arange(0, count, gl.SliceLayout(0, layout)), P.blocks - 1)
    return gl.load(extras.w_scale + row[:, None] * P.blocks + block[None, :])


@gluon.jit
def _codes(ring, count, more, GROUP: gl.constexpr, LAYOUT: gl.constexpr, T: gl.constexpr):
    """The group's share of the next buffer. If there are no `more`, any bytes."""
    _, ws, full, _ = ring
    mbarrier.wait(full.index(count % T.stages), count // T.stages & 1, pred=more)
    return ws.index(count % T.stages).slice(64 * GROUP, 64).load(LAYOUT)


@gluon.jit
def sum_widened(ring, count, column, split, extras, GROUP, P, T):
    """Sums [tokens, 64 columns from `column` on]."""
    xs, _, _, empty = ring
    steps: gl.constexpr = step_count(P.depth, T.depth, T.splits)
    total = zero_sums(T.tokens, xs.dtype)
    layout: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    if P.block:
        exponents = _exponents(extras, column, split * steps, layout, P, T)
    codes = _codes(ring, count, True, GROUP, layout, T)
    for step in range(steps):
        slot = count % T.stages
        if P.block:
            a = gl.convert_layout(widened(codes, exponents), layout, assert_trivial=True)
            exponents = _exponents(extras, column, split * steps + step + 1, layout, P, T)
        else:
            a = codes.to(xs.dtype)
        running = warpgroup_mma(a, xs.index(slot).permute((1, 0)), total, is_async=True)
        count += 1
        codes = _codes(ring, count, step < steps - 1, GROUP, layout, T)
        total = warpgroup_mma_wait(0, (running,))
        mbarrier.arrive(empty.index(slot))
    return total.permute(1, 0), count
