"""How a warp group of the Hopper kernel turns the ring's buffers into one tile's sums.

A `ring` is (token buffers, weight buffers, their "full" barriers, their "empty" barriers), and
`count` the steps that have gone through it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from glulam.kernels.matmul.hopper_epilogue import indices, unfolded


@gluon.constexpr_function
def step_count(depth, step, ways):
    return -(-depth // (step * ways))


@gluon.jit
def _zeros(COLUMNS: gl.constexpr, OPERAND: gl.constexpr):
    """A warp group's sums: 64 rows of the product."""
    widest: gl.constexpr = 128 if OPERAND == gl.int8 else 256  # of one instruction
    shape: gl.constexpr = [16, min(COLUMNS, widest), 256 // OPERAND.primitive_bitwidth]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], shape)
    return gl.zeros([64, COLUMNS], gl.int32 if OPERAND == gl.int8 else gl.float32, layout)


@gluon.jit
def sum_plain(ring, count, GROUP: gl.constexpr, P: gl.constexpr, T: gl.constexpr):
    """One tile's sums, as [tokens, columns]. A buffer is freed once the next step has begun."""
    xs, ws, full, empty = ring
    few: gl.constexpr = T.tokens < 64
    total = _zeros(T.tokens * T.fold if few else T.columns, xs.dtype)
    for step in range(step_count(P.depth, T.depth, T.splits * T.fold)):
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
def sum_blocks(ring, count, token, column, split, extras, tokens, GROUP, P, T):
    """The same with scales for each 128 of the depth, in halves if the tile is two blocks wide."""
    xs, ws, full, empty = ring
    width: gl.constexpr = min(T.columns, 128)
    steps: gl.constexpr = step_count(P.depth, 128, T.splits)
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
def _words(rows, first, LENGTH: gl.constexpr, COUNT: gl.constexpr):
    """COUNT words of each row. Past its end the codes are zeros, and any scale will do."""
    words = ()
    for index in gl.static_range(COUNT):
        words += (gl.load(rows + gl.minimum(first + index, LENGTH - 1)),)  # type: ignore[assignment]
    return words


@gluon.jit
def _scale(words, BLOCK: gl.constexpr, P: gl.constexpr):
    """An exponent byte becomes a float's. 0 then stands for zero, and 255 for infinity.

    That loses weights under 1e-35, and no NaN of the input, whose code is a NaN too.
    """
    if P.block == 128:
        bits = words[BLOCK]
    else:
        bits = (words[BLOCK // 4] >> BLOCK % 4 * 8 & 255) << 23
    return bits.to(gl.float32, bitcast=True)


@gluon.jit
def _add_blocks(total, w, x, w_words, x_words, FIRST: gl.constexpr, COUNT: gl.constexpr, P):
    """Multiply COUNT blocks of a buffer at once, as waiting for each would take longer."""
    products = ()
    for block in gl.static_range(FIRST, FIRST + COUNT):
        a, b = w.slice(block * P.block, P.block, 1), x.slice(block * P.block, P.block, 1)
        product = warpgroup_mma(a, b.permute((1, 0)), total, use_acc=False, is_async=True)
        products += (product,)  # type: ignore[assignment]
    sums = warpgroup_mma_wait(0, products)
    for block in gl.static_range(FIRST, FIRST + COUNT):
        scaled = sums[block - FIRST] * _scale(w_words, block, P)[:, None]
        total += scaled * _scale(x_words, block, P)[None, :]
    return total


@gluon.jit
def sum_blocks_of_few(ring, count, column, extras, tokens, P: gl.constexpr, T: gl.constexpr):
    """The same for few tokens. A word of 32 bits scales 128 codes: one float, or four exponents."""
    xs, ws, full, empty = ring
    length: gl.constexpr = step_count(P.depth, 128, T.fold)
    each: gl.constexpr = T.depth // 128
    together: gl.constexpr = min(T.depth // P.block, 4)
    total = _zeros(T.tokens * T.fold, xs.dtype)
    piece = indices(total, 0)
    row = gl.minimum(column + piece // T.fold, P.columns - 1) // P.scale_rows
    w_rows = extras.w_scale.to(gl.pointer_type(gl.int32)) + (row * T.fold + piece % T.fold) * length
    x_rows = extras.x_scale.to(gl.pointer_type(gl.int32))
    x_rows += gl.minimum(indices(total, 1), tokens * T.fold - 1) * length
    ahead = _words(w_rows, 0, length, each), _words(x_rows, 0, length, each)
    for step in range(step_count(P.depth, T.depth, T.fold)):
        slot, first = count % T.stages, (step + 1) * each
        w_words, x_words = ahead
        ahead = _words(w_rows, first, length, each), _words(x_rows, first, length, each)
        mbarrier.wait(full.index(slot), count // T.stages & 1)
        w, x = ws.index(slot), xs.index(slot)
        for block in gl.static_range(0, T.depth // P.block, together):
            total = _add_blocks(total, w, x, w_words, x_words, block, together, P)
        mbarrier.arrive(empty.index(slot))
        count += 1
    return unfolded(total, T.fold), count
