"""The matmul for Hopper, in Gluon: one warp feeds a ring of buffers by TMA, and others multiply.

Each program walks several tiles. Its warp groups meet only at the ring's barriers, so one's
epilogue, or its scaling of a block, runs while the other has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glulam.kernels.matmul.epilogue import tile_at
from glulam.kernels.matmul.hopper_epilogue import finish, finish_blocks
from glulam.kernels.matmul.hopper_sums import step_count, sum_blocks, sum_blocks_of_few, sum_plain
from glulam.kernels.matmul.hopper_widening import sum_widened

_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # before 3.9


@gluon.jit
def _tile_count(tokens, P: gl.constexpr, T: gl.constexpr):
    return gl.cdiv(tokens, T.tokens) * ((P.columns + T.columns - 1) // T.columns * T.splits)


@gluon.jit
def _tile_at(index, tokens, P: gl.constexpr, T: gl.constexpr):
    """The last tile overlaps the one before, as TMA is slow to fill rows past the end with zeros.

    Both tiles then write the same bits to the tokens that they share.
    """
    token, column, split = tile_at(index, tokens, P, T)
    return gl.maximum(gl.minimum(token, tokens - T.tokens), 0), column, split


@gluon.jit
def _fetch_scales(scales, column, P: gl.constexpr, T: gl.constexpr):
    """Bring a tile's weight scales into L2, or their loads would queue behind the weights."""
    if P.scale_rows:
        each: gl.constexpr = P.blocks if P.block else 1
        stride: gl.constexpr = 128 if P.exponent_scales else 8
        lanes = stride * gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
        end = gl.cdiv(gl.minimum(column + T.columns, P.columns), P.scale_rows) * each
        for start in range(column // P.scale_rows * each, end, 32 * stride):
            at = scales + gl.minimum(start + lanes, end - 1)
            gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], gl.int32, False, 1)


@gluon.jit
def _feed(x, w, ring, extras, tokens, P: gl.constexpr, T: gl.constexpr):
    """The weight does not depend on the kernel before, so the ring takes it while that one ends."""
    xs, ws, full, empty = ring
    steps: gl.constexpr = step_count(P.depth, T.depth, T.splits * T.fold)
    early: gl.constexpr = min(steps, T.stages)
    size: gl.constexpr = x.block_type.nbytes + w.block_type.nbytes
    _, column, split = _tile_at(gl.program_id(0), tokens, P, T)
    for step in range(early):
        mbarrier.expect(full.index(step), size)
        at = [column * T.fold, (split * steps + step) * T.depth]
        _tma_load(w, at, full.index(step), ws.index(step))
    _fetch_scales(extras.w_scale, column, P, T)
    gdc_wait()
    count = 0
    for index in range(gl.program_id(0), _tile_count(tokens, P, T), gl.num_programs(0)):
        token, column, split = _tile_at(index, tokens, P, T)
        if count > 0:
            _fetch_scales(extras.w_scale, column, P, T)
        for step in range(steps):
            slot, start = count % T.stages, (split * steps + step) * T.depth
            if count >= early:
                mbarrier.wait(empty.index(slot), count // T.stages & 1 ^ 1)
                mbarrier.expect(full.index(slot), size)
                at = [column * T.fold, start]
                _tma_load(w, at, full.index(slot), ws.index(slot))
            at = [token * T.fold, start]
            _tma_load(x, at, full.index(slot), xs.index(slot))
            count += 1
    gdc_launch_dependents()  # any sooner, and the next kernel's weights would compete with ours


@gluon.jit
def _multiply(ring, out, staging, extras, tokens, GROUP, P, T, FORMULA):
    """Warp group number GROUP takes 64 of each tile's tokens, or of the columns that it widens."""
    gdc_wait()
    count = 0
    for index in range(gl.program_id(0), _tile_count(tokens, P, T), gl.num_programs(0)):
        token, column, split = _tile_at(index, tokens, P, T)
        if T.widens:
            column += 64 * GROUP
        else:
            token += 64 * GROUP
        place = (out, staging.index(GROUP), token, column, split, tokens)
        if T.widens:
            total, count = sum_widened(ring, count, column, split, extras, GROUP, P, T)
            finish(total, place, extras, P, T, FORMULA)
        elif P.block and T.tokens < 64:
            total, count = sum_blocks_of_few(ring, count, column, extras, tokens, P, T)
            finish(total, place, extras, P, T, FORMULA)
        elif P.block:
            left, right, count = sum_blocks(
                ring, count, token, column, split, extras, tokens, GROUP, P, T
            )
            finish_blocks(left, right, place, extras, P, T, FORMULA)
        else:
            total, count = sum_plain(ring, count, GROUP, P, T)
            finish(total, place, extras, P, T, FORMULA)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens"])
def hopper_matmul(
    x, w, out, extras, tokens, P: gl.constexpr, T: gl.constexpr, FORMULA: gl.constexpr
):
    """`x` and `w` are TMA descriptors. So is `out`, if the tile `stores_by_tma`."""
    xs = gl.allocate_shared_memory(x.dtype, [T.stages, x.block_shape[0], T.depth], x.layout)
    ws = gl.allocate_shared_memory(w.dtype, [T.stages, w.block_shape[0], T.depth], w.layout)
    full = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [T.stages, 1], mbarrier.MBarrierLayout())
    if T.stores_by_tma:
        shape: gl.constexpr = [T.groups, 64, out.block_shape[1]]
        staging = gl.allocate_shared_memory(out.dtype, shape, out.layout)
    else:
        staging = full
    for slot in gl.static_range(T.stages):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=T.groups)
    fence_async_shared()
    ring = xs, ws, full, empty
    if T.groups == 1:
        gl.warp_specialize(
            [
                (_multiply, (ring, out, staging, extras, tokens, 0, P, T, FORMULA)),
                (_feed, (x, w, ring, extras, tokens, P, T)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, out, staging, extras, tokens, 0, P, T, FORMULA)),
                (_multiply, (ring, out, staging, extras, tokens, 1, P, T, FORMULA)),
                (_feed, (x, w, ring, extras, tokens, P, T)),
            ],
            [4, 1],
            [T.group_registers, 40],
        )
