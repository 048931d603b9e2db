"""The matmul for Hopper, in Gluon: one warp feeds a ring of buffers by TMA, and others multiply.

Each program walks several tiles. Its warp groups meet only at the ring's barriers, so one's
epilogue, or its scaling of a block, runs while the other has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.language.extra.cuda import gdc_wait

from glulam.kernels.matmul.epilogue import tile_count
from glulam.kernels.matmul.hopper_epilogue import finish, finish_blocks
from glulam.kernels.matmul.hopper_feed import feed, overlapping_tile_at
from glulam.kernels.matmul.hopper_four_bits import sum_four_bits
from glulam.kernels.matmul.hopper_sums import sum_blocks, sum_blocks_of_few, sum_plain
from glulam.kernels.matmul.hopper_widening import sum_widened
from glulam.kernels.matmul.pairs import expert_at, moved, place_count
from glulam.kernels.matmul.problem import Extras


@gluon.jit
def _compute(ring, count, place, extras, GROUP, P, T, FORMULA):
    """One warp group's part of one tile."""
    token, column, split, tokens = place[2], place[3], place[4], place[5]
    if P.group_size:
        total, count = sum_four_bits(ring, count, column, split, extras, GROUP, P, T)
        finish(total, place, extras, P, T, FORMULA)
    elif T.widens:
        total, count = sum_widened(ring, count, column, split, extras, GROUP, P, T)
        finish(total, place, extras, P, T, FORMULA)
    elif P.block and T.tokens < 64:
        total, count = sum_blocks_of_few(ring, count, token, column, extras, tokens, P, T)
        finish(total, place, extras, P, T, FORMULA)
    elif P.block:
        left, right, count = sum_blocks(
            ring, count, token, column, split, extras, tokens, GROUP, P, T
        )
        finish_blocks(left, right, place, extras, P, T, FORMULA)
    else:
        total, count = sum_plain(ring, count, GROUP, P, T)
        finish(total, place, extras, P, T, FORMULA)
    return count


@gluon.jit
def _multiply(ring, out, staging, extras, tokens, GROUP, P, T, FORMULA):
    """Warp group number GROUP takes 64 of each tile's tokens, or of the columns that it widens.

    It does so even where an expert has no pairs left for it. Programs that skip those drift apart,
    and no longer find each other's weights in L2: that was up to 1.4 times as slow on an H100.
    """
    gdc_wait()
    places, count = place_count(tokens, extras.lists, P, T), 0
    for index in range(gl.program_id(0), tile_count(places, P, T), gl.num_programs(0)):
        token, column, split = overlapping_tile_at(index, places, P, T)
        if T.widens:
            column += 64 * GROUP // T.fold
        else:
            token += 64 * GROUP
        place = (out, staging.index(GROUP), token, column, split, tokens, extras.lists)
        if P.experts:
            is_own, first_row, first_scale = expert_at(token, extras.lists, P, T)
            bias = moved(extras.bias, first_row)
            w_scale = moved(extras.w_scale, first_scale)
            groups = moved(extras.groups, first_row.to(gl.int64) * P.row_groups)
            own = Extras(
                bias, extras.x_scale, w_scale, groups, extras.out_scale, None, extras.lists
            )
            if is_own:
                count = _compute(ring, count, place, own, GROUP, P, T, FORMULA)
        else:
            count = _compute(ring, count, place, extras, GROUP, P, T, FORMULA)
    tma.store_wait(0)


@gluon.constexpr_function
def staged_columns(channels, dtype):
    return min(channels, 2048 // getattr(dtype, "element_ty", dtype).primitive_bitwidth, 128)


@gluon.jit
def _buffers(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """DTYPE is a descriptor's, or a pointer's."""
    element: gl.constexpr = DTYPE.element_ty if DTYPE.is_ptr() else DTYPE
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, COLUMNS], element)
    return gl.allocate_shared_memory(element, [COUNT, ROWS, COLUMNS], layout)


@gluon.jit(do_not_specialize=["tokens"])
def hopper_matmul(
    x,
    w,
    out,
    extras,
    tokens,
    P: gl.constexpr,
    T: gl.constexpr,
    FORMULA: gl.constexpr,
):
    """`w` is a TMA descriptor. Except for experts, so is `x`, and `out` if the tile `is_staged`."""
    xs = _buffers(x.dtype, T.stages, T.tokens * T.fold, T.depth)
    ws = _buffers(w.dtype, T.stages, T.columns * T.fold, T.depth // P.packing)
    full = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    if T.is_staged:
        staging = _buffers(out.dtype, T.groups, 64, staged_columns(T.columns // P.parts, out.dtype))
    else:
        staging = full
    for slot in gl.static_range(T.stages):
        mbarrier.init(full.index(slot), count=129 if P.experts else 1)  # each thread that gathers
        mbarrier.init(empty.index(slot), count=T.groups)
    fence_async_shared()
    ring = xs, ws, full, empty
    warps: gl.constexpr = 4 if P.experts else 1
    if T.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (ring, out, staging, extras, tokens, 0, P, T, FORMULA)),
                (feed, (x, w, ring, extras, tokens, P, T)),
            ],
            [warps],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, out, staging, extras, tokens, 0, P, T, FORMULA)),
                (_multiply, (ring, out, staging, extras, tokens, 1, P, T, FORMULA)),
                (feed, (x, w, ring, extras, tokens, P, T)),
            ],
            [4, warps],
            [T.group_registers, 40],
        )
