"""The matmul for Hopper, in Gluon: one warp feeds a ring of buffers by TMA, and others multiply.

Each program walks several tiles. Its warp groups meet only at the ring's barriers, so one's
epilogue, or its scaling of a block, runs while the other has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glulam.kernels.matmul.epilogue import tile_at
from glulam.kernels.matmul.hopper_epilogue import finish, finish_blocks, unfolded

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


@gluon.constexpr_function
def _steps(depth, step, ways):
    return -(-depth // (step * ways))


@gluon.jit
def _feed(x, w, ring, tokens, P: gl.constexpr, T: gl.constexpr):
    """The weight does not depend on the kernel before, so the ring takes it while that one ends."""
    xs, ws, full, empty = ring
    steps: gl.constexpr = _steps(P.depth, T.depth, T.splits * T.fold)
    early: gl.constexpr = min(steps, T.stages)
    size: gl.constexpr = x.block_type.nbytes + w.block_type.nbytes
    _, column, split = _tile_at(gl.program_id(0), tokens, P, T)
    for step in range(early):
        mbarrier.expect(full.index(step), size)
        at = [column * T.fold, (split * steps + step) * T.depth]
        _tma_load(w, at, full.index(step), ws.index(step))
    gdc_wait()
    count = 0
    for index in range(gl.program_id(0), _tile_count(tokens, P, T), gl.num_programs(0)):
        token, column, split = _tile_at(index, tokens, P, T)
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
def _zeros(COLUMNS: gl.constexpr, OPERAND: gl.constexpr):
    """A warp group's sums: 64 rows of the product."""
    widest: gl.constexpr = 128 if OPERAND == gl.int8 else 256  # of one instruction
    shape: gl.constexpr = [16, min(COLUMNS, widest), 256 // OPERAND.primitive_bitwidth]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], shape)
    return gl.zeros([64, COLUMNS], gl.int32 if OPERAND == gl.int8 else gl.float32, layout)


@gluon.jit
def _sum(ring, count, GROUP: gl.constexpr, P: gl.constexpr, T: gl.constexpr):
    """One tile's sums, as [tokens, columns]. A buffer is freed once the next step has begun."""
    xs, ws, full, empty = ring
    few: gl.constexpr = T.tokens < 64
    total = _zeros(T.tokens * T.fold if few else T.columns, xs.dtype)
    for step in range(_steps(P.depth, T.depth, T.splits * T.fold)):
        slot = count % T.stages
        mbarrier.wait(full.index(slot), count // T.stages & 1)
        if few:
            a, b = ws.index(slot), xs.index(slot)
        else:
            a, b = xs.index(slot).slice(64 * GROUP, 64), ws.index(slot)
        total = warpgroup_mma(a, b.permute((1, 0)), total, is_async=True)
        total = warpgroup_mma_wait(1, (total,))
        mbarrier.arrive(empty.index((count + T.stages - 1) % T.stages), pred=step > 0)
        count += 1
    result = warpgroup_mma_wait(0, (total,))
    mbarrier.arrive(empty.index((count - 1) % T.stages))
    if few:
        result = unfolded(result, T.fold)
    return result, count


@gluon.jit
def _sum_blocks(ring, count, token, column, split, extras, tokens, GROUP, P, T):
    """The same with scales for each 128 of the depth, in halves if the tile is two blocks wide."""
    xs, ws, full, empty = ring
    width: gl.constexpr = min(T.columns, 128)
    steps: gl.constexpr = _steps(P.depth, 128, T.splits)
    left, right, product = _zeros(width, xs.dtype), _zeros(width, xs.dtype), _zeros(width, xs.dtype)
    rows = token + gl.arange(0, 64, gl.SliceLayout(1, left.type.layout))
    x_scales = extras.x_scale + gl.minimum(rows, tokens - 1).to(gl.int64) * P.blocks
    left_scales = extras.w_scale + column // 128 * P.blocks
    right_scales = extras.w_scale + gl.minimum(column + 128, P.columns - 1) // 128 * P.blocks
    block = gl.minimum(split * steps, P.blocks - 1)
    ahead = gl.load(x_scales + block), gl.load(left_scales + block), gl.load(right_scales + block)
    for _ in range(steps):
        slot, block = count % T.stages, gl.minimum(block + 1, P.blocks - 1)
        x_scale, left_scale, right_scale = ahead
        ahead = (
            gl.load(x_scales + block),
            gl.load(left_scales + block),
            gl.load(right_scales + block),
        )
        mbarrier.wait(full.index(slot), count // T.stages & 1)
        a, b = xs.index(slot).slice(64 * GROUP, 64), ws.index(slot)
        if T.columns > 128:
            product = warpgroup_mma(a, b.slice(128, 128).permute((1, 0)), product, use_acc=False)
            right += product * (x_scale * right_scale)[:, None]
        product = warpgroup_mma(a, b.slice(0, width).permute((1, 0)), product, use_acc=False)
        mbarrier.arrive(empty.index(slot))
        left += product * (x_scale * left_scale)[:, None]
        count += 1
    return left, right, count


@gluon.jit
def _multiply(ring, out, staging, extras, tokens, GROUP, P, T, FORMULA):
    """Warp group number GROUP takes 64 of each tile's tokens."""
    gdc_wait()
    count = 0
    for index in range(gl.program_id(0), _tile_count(tokens, P, T), gl.num_programs(0)):
        token, column, split = _tile_at(index, tokens, P, T)
        token += 64 * GROUP
        place = (out, staging.index(GROUP), token, column, split, tokens)
        if P.block:
            left, right, count = _sum_blocks(
                ring, count, token, column, split, extras, tokens, GROUP, P, T
            )
            finish_blocks(left, right, place, extras, P, T, FORMULA)
        else:
            total, count = _sum(ring, count, GROUP, P, T)
            finish(total, place, extras, P, T, FORMULA)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tokens"])
def hopper_matmul(
    x, w, out, extras, tokens, P: gl.constexpr, T: gl.constexpr, FORMULA: gl.constexpr
):
    """`x` and `w` are TMA descriptors. So is `out`, unless tokens are few or there are splits."""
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
                (_feed, (x, w, ring, tokens, P, T)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, out, staging, extras, tokens, 0, P, T, FORMULA)),
                (_multiply, (ring, out, staging, extras, tokens, 1, P, T, FORMULA)),
                (_feed, (x, w, ring, tokens, P, T)),
            ],
            [4, 1],
            [T.group_registers, 40],
        )
