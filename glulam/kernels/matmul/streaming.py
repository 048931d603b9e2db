"""The kernel for few tokens, which streams the weight once. It also takes any shape on any GPU.

The weight gives the product's rows and the tokens its columns, because Hopper's matrix
instruction needs 64 rows but only 8 columns.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glulam.kernels.matmul.epilogue import column_row, store_partial, store_result, tile_at
from glulam.kernels.numbers import exponent_value


@triton.jit
def _prefetch(rows, BYTES: tl.constexpr):
    """Ask for the next BYTES at each pointer to be brought into L2."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
        "=r,l,r",
        [rows.to(tl.int64, bitcast=True), tl.full(rows.shape, BYTES, tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _load(rows, start, present, LENGTH: tl.constexpr, STEP: tl.constexpr, EVEN: tl.constexpr):
    """STEP values of each row from `start` on; zeros past LENGTH, and where it is not `present`."""
    offsets = start + tl.arange(0, STEP)
    pointers = rows[:, None] + offsets[None, :]
    if EVEN and present is None:
        return tl.load(pointers)
    elif EVEN:
        return tl.load(pointers, present[:, None], other=0.0)
    elif present is None:
        return tl.load(pointers, (offsets < LENGTH)[None, :], other=0.0)
    else:
        return tl.load(pointers, present[:, None] & (offsets < LENGTH)[None, :], other=0.0)


@triton.jit
def _widened(codes, scale_bytes):
    """MXFP8 as bfloat16, which holds each code times its power of two exactly."""
    blocks = codes.to(tl.float32).reshape(codes.shape[0], scale_bytes.shape[1], 32)
    return (blocks * exponent_value(scale_bytes)[:, :, None]).reshape(codes.shape).to(tl.bfloat16)


@triton.jit(do_not_specialize=["tokens"])
def streaming_matmul(
    x,
    w,
    out,
    extras,
    tokens,
    P: tl.constexpr,
    T: tl.constexpr,
    FORMULA: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    span: tl.constexpr = (P.depth + T.depth * T.splits - 1) // (T.depth * T.splits) * T.depth
    even: tl.constexpr = span * T.splits == P.depth
    first_token, column, split = tile_at(tl.program_id(0), tokens, P, T)
    token = first_token + tl.arange(0, T.tokens)
    row = column_row(column + tl.arange(0, T.columns), P)
    w_rows = w + row.to(tl.int64) * P.depth
    x_rows = x + token.to(tl.int64) * P.depth
    present = token < tokens
    if DEPENDENT:
        gdc_launch_dependents()
        if T.prefetch and even:
            _prefetch(w_rows + split * span, min(T.prefetch, span * P.w_bytes))
        gdc_wait()
    if P.block:
        w_scales = extras.w_scale + row // P.scale_rows * P.blocks
        x_scales = extras.x_scale + tl.minimum(token, tokens - 1).to(tl.int64) * P.blocks

    integer: tl.constexpr = x.dtype.element_ty == tl.int8
    total = tl.zeros((T.columns, T.tokens), tl.int32 if integer else tl.float32)
    for step in tl.range(0, span, T.depth, num_stages=T.stages):
        start = split * span + step
        a = _load(w_rows, start, None, P.depth, T.depth, even)
        b = _load(x_rows, start, present, P.depth, T.depth, even)
        if P.block and not P.widen:
            block = tl.minimum(start // P.block, P.blocks - 1)
            scale = tl.load(w_scales + block)[:, None] * tl.load(x_scales + block)[None, :]
            total += tl.dot(a, b.T) * scale
        else:
            if P.block:
                count: tl.constexpr = T.depth // P.block
                a = _widened(a, _load(w_scales, start // P.block, None, P.blocks, count, even))
                b = _widened(b, _load(x_scales, start // P.block, None, P.blocks, count, even))
            total = tl.dot(a.to(b.dtype), b.T, total, input_precision="ieee", out_dtype=total.dtype)

    if T.splits > 1:
        store_partial(out, total.T, token, column, split, tokens, P)
    else:
        store_result(out, total.T, token, column, tokens, extras, P, FORMULA)


@triton.jit(do_not_specialize=["tokens"])
def add_splits(
    partials,
    out,
    extras,
    tokens,
    P: tl.constexpr,
    T: tl.constexpr,
    FORMULA: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Add the splits' sums in order, and finish as a kernel without splits does."""
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()
    token = tl.program_id(0) * T.tokens + tl.arange(0, T.tokens)
    column = tl.program_id(1) * T.columns
    total = tl.zeros((T.tokens, T.columns), tl.float32)
    for split in tl.static_range(T.splits):
        rows = partials + (split * tokens + token).to(tl.int64) * P.columns
        total += _load(rows, column, token < tokens, P.columns, T.columns, False)
    store_result(out, total, token, column, tokens, extras, P, FORMULA)
