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

from glulam.kernels.matmul.epilogue import input_row
from glulam.kernels.matmul.hopper_epilogue import indices, unfolded
from glulam.kernels.matmul.pairs import tokens_at


@gluon.constexpr_function
def step_count(depth, step, ways):
    return -(-depth // (step * ways))


@gluon.jit
def zero_sums(COLUMNS: gl.constexpr, OPERAND: gl.constexpr):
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
    total = zero_sums(T.tokens * T.fold if few else T.columns, xs.dtype)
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
def _start_block(a, b, FIRST: gl.constexpr, product):
    """Start a product in the registers of the one before."""
    b = b.slice(FIRST, product.shape[1]).permute((1, 0))
    return warpgroup_mma(a, b, product, use_acc=False, is_async=True)


@gluon.jit
def _add_block(total, running, scale):
    """The empty instruction keeps the sum here. Put off, it would need two products' registers."""
    product = warpgroup_mma_wait(0, (running,))
    total += product * scale[:, None]
    return gl.inline_asm_elementwise("", "=f,0", [total], gl.float32, False, 1), product


@gluon.jit
def _block_scales(rows, block, P: gl.constexpr):
    block = gl.minimum(block, P.blocks - 1)
    return gl.load(rows[0] + block), gl.load(rows[1] + block), gl.load(rows[2] + block)


@gluon.jit
def sum_blocks(ring, count, token, column, split, extras, tokens, GROUP, P, T):
    """The same with scales for each 128 of the depth, in halves if the tile is two blocks wide.

    Loads and barriers come while a product runs, so that only its scaling delays the next.
    """
    xs, ws, full, empty = ring
    steps: gl.constexpr = step_count(P.depth, 128, T.splits)
    product = zero_sums(min(T.columns, 128), xs.dtype)
    left, right = product, product
    rows = tokens_at(token + indices(left, 0), tokens, extras.lists, P, T)
    scales = (
        extras.x_scale + input_row(rows, tokens, P) * P.blocks,
        extras.w_scale + column // 128 * P.blocks,
        extras.w_scale + gl.minimum(column + 128, P.columns - 1) // 128 * P.blocks,
    )
    ahead = _block_scales(scales, split * steps, P)
    mbarrier.wait(full.index(count % T.stages), count // T.stages & 1)
    for step in range(steps):
        slot = count % T.stages
        a, b = xs.index(slot).slice(64 * GROUP, 64), ws.index(slot)
        running = _start_block(a, b, 0, product)
        x_scale, left_scale, right_scale = ahead
        ahead = _block_scales(scales, split * steps + step + 1, P)
        mbarrier.arrive(empty.index((count + T.stages - 1) % T.stages), pred=step > 0)
        if T.columns > 128:
            left, product = _add_block(left, running, x_scale * left_scale)
            running = _start_block(a, b, 128, product)
        count += 1
        mbarrier.wait(full.index(count % T.stages), count // T.stages & 1, pred=step < steps - 1)
        if T.columns > 128:
            right, product = _add_block(right, running, x_scale * right_scale)
        else:
            left, product = _add_block(left, running, x_scale * left_scale)
    mbarrier.arrive(empty.index((count - 1) % T.stages))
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
def sum_blocks_of_few(ring, count, token, column, extras, tokens, P: gl.constexpr, T: gl.constexpr):
    """The same for few tokens. A word of 32 bits scales 128 codes: one float, or four exponents."""
    xs, ws, full, empty = ring
    length: gl.constexpr = step_count(P.depth, 128, T.fold)
    each: gl.constexpr = T.depth // 128
    together: gl.constexpr = min(T.depth // P.block, 4)
    total = zero_sums(T.tokens * T.fold, xs.dtype)
    piece = indices(total, 0)
    row = gl.minimum(column + piece // T.fold, P.columns - 1) // P.scale_rows
    w_rows = extras.w_scale.to(gl.pointer_type(gl.int32)) + (row * T.fold + piece % T.fold) * length
    x_rows = extras.x_scale.to(gl.pointer_type(gl.int32))
    if P.experts:
        pair = tokens_at(token + indices(total, 1), tokens, extras.lists, P, T)
        x_rows += input_row(pair, tokens, P) * length
    else:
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
