"""The general kernel: any shape and scheme, on any GPU.

The weight gives the product's rows and the tokens its columns, because Hopper's matrix
instruction needs 64 rows but only 8 columns.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glulam.kernels.matmul.epilogue import (
    column_row,
    input_row,
    store_partial,
    store_result,
    tile_at,
    tile_count,
)
from glulam.kernels.matmul.pairs import expert_at, moved, place_count, tokens_at
from glulam.kernels.matmul.problem import Extras
from glulam.kernels.numbers import exponent_value
from glulam.quantization.woven import E5M3_BIAS

_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)

_E5M3_OFFSET = tl.constexpr(127 + 14 - E5M3_BIAS << 3)
"""It makes a byte a float32's top bits, times the 2^14 that an E2M1 code lacks as a float16."""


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
def widened(codes, scale_bytes):
    """MXFP8 as bfloat16, which holds each code times its power of two exactly."""
    blocks = codes.to(tl.float32).reshape(codes.shape[0], scale_bytes.shape[1], 32)
    return (blocks * exponent_value(scale_bytes)[:, :, None]).reshape(codes.shape).to(tl.bfloat16)


@triton.jit
def _unwoven(w_rows, groups, start, P: tl.constexpr, T: tl.constexpr, EVEN: tl.constexpr):
    """A step of `Woven` rows in float32, but for the rows' own scales."""
    entries = _load(w_rows, start // 4, None, P.entries, T.depth // 4, EVEN).to(tl.int32)
    entries = entries.reshape(T.columns, T.depth // 64, 1, 16)
    quarter = tl.arange(0, 4)[None, None, :, None]
    if P.is_fp4:  # see FP4_BITS
        codes = tl.where(quarter < 3, entries << 3 * quarter, (entries >> 7 & 0xD8) * 0x821)
    else:
        codes = entries >> 4 * quarter & 15
    codes = codes.reshape(T.columns, T.depth // 16, 16)
    column = tl.minimum(start + 16 * tl.arange(0, T.depth // 16), P.depth - 1)[None, :, None]
    at = groups[:, None, None] + column // P.span * (P.parts * P.channels * P.span_entries)
    if P.is_fp4:
        values = (codes & 0x8000 | (codes & 0x1C0) << 3).to(tl.int16).to(tl.float16, bitcast=True)
        bits = tl.load(at + column % P.span // P.group_size).to(tl.int32) + _E5M3_OFFSET << 20
        weights = values.to(tl.float32) * bits.to(tl.float32, bitcast=True)
    else:
        zero = tl.load(at + 1).to(tl.float32) if P.span_entries == 2 else 8.0
        weights = (codes.to(tl.float32) - zero) * tl.load(at).to(tl.float32)
    return weights.reshape(T.columns, T.depth)


@triton.jit
def _awaited(total):
    """`total`, read in a way that Triton cannot remove, so that its product ends in this step.

    Otherwise the next step may overwrite widened weights that the tensor cores have yet to read:
    https://github.com/triton-lang/triton/issues/9433
    """
    return tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)


@triton.jit
def _sum_over_depth(w_rows, x_rows, present, scales, first, SPAN, P: tl.constexpr, T: tl.constexpr):
    """[columns, tokens], over SPAN of the depth from `first` on."""
    even: tl.constexpr = SPAN * T.splits == P.depth
    integer: tl.constexpr = x_rows.dtype.element_ty == tl.int8
    total = tl.zeros((T.columns, T.tokens), tl.int32 if integer else tl.float32)
    for step in tl.range(0, SPAN, T.depth, num_stages=T.stages):
        if P.group_size:
            a = _unwoven(w_rows, scales, first + step, P, T, even)
        else:
            a = _load(w_rows, first + step, None, P.depth, T.depth, even)
        b = _load(x_rows, first + step, present, P.depth, T.depth, even)
        if P.block and not P.widen:
            block = tl.minimum((first + step) // P.block, P.blocks - 1)
            scale = tl.load(scales[0] + block)[:, None] * tl.load(scales[1] + block)[None, :]
            total += tl.dot(a, b.T) * scale
        else:
            if P.block:
                block = (first + step) // P.block
                a = widened(a, _load(scales[0], block, None, P.blocks, T.depth // P.block, even))
            total = tl.dot(a.to(b.dtype), b.T, total, input_precision="ieee", out_dtype=total.dtype)
            if P.widen and _COMPILED:
                total = _awaited(total)
    return total


@triton.jit
def _sum_by_blocks(w_rows, x_rows, present, scales, first, SPAN, P: tl.constexpr, T: tl.constexpr):
    """The same for MXFP8 and few tokens: scaling each block's sums is half the instructions."""
    even: tl.constexpr = SPAN * T.splits == P.depth
    count: tl.constexpr = T.depth // 32
    total = tl.zeros((count, T.columns, T.tokens), tl.float32)
    a_bytes = _load(scales[0], first // 32, None, P.blocks, count, even)
    b_bytes = _load(scales[1], first // 32, None, P.blocks, count, even)
    for step in tl.range(0, SPAN, T.depth, num_stages=T.stages):
        a_scale, b_scale = exponent_value(a_bytes.T), exponent_value(b_bytes.T)
        ahead = (first + step) // 32 + count  # Triton does not load single bytes ahead of time
        a_bytes = _load(scales[0], ahead, None, P.blocks, count, False)
        b_bytes = _load(scales[1], ahead, None, P.blocks, count, False)
        a = _load(w_rows, first + step, None, P.depth, T.depth, even)
        b = _load(x_rows, first + step, present, P.depth, T.depth, even)
        a, b = a.reshape(T.columns, count, 32), b.reshape(T.tokens, count, 32)
        sums = tl.dot(a.permute(1, 0, 2).to(tl.float16), b.permute(1, 2, 0).to(tl.float16))
        total += sums * a_scale[:, :, None] * b_scale[:, None, :]
    return tl.sum(total, 0)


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
    if DEPENDENT:
        gdc_wait()
    places = place_count(tokens, extras.lists, P, T)
    if P.experts and tl.program_id(0) >= tile_count(places, P, T):
        return
    place, column, split = tile_at(tl.program_id(0), places, P, T)
    if P.experts:
        is_own, first_row, first_scale = expert_at(place, extras.lists, P, T)
        if not is_own:
            return
        bias = moved(extras.bias, first_row)
        w_scale = moved(extras.w_scale, first_scale)
        groups = moved(extras.groups, first_row.to(tl.int64) * P.row_groups)
        extras = Extras(bias, extras.x_scale, w_scale, groups, extras.out_scale, None, extras.lists)
        w += first_row.to(tl.int64) * P.entries
    token = tokens_at(place + tl.arange(0, T.tokens), tokens, extras.lists, P, T)
    row = column_row(column + tl.arange(0, T.columns), P)
    w_rows = w + row.to(tl.int64) * P.entries
    x_rows = x + (token // P.repeats).to(tl.int64) * P.depth
    scales = None
    if P.group_size:
        scales = extras.groups + row * P.span_entries
    elif P.block:
        scales = (
            extras.w_scale + row // P.scale_rows * P.blocks,
            extras.x_scale + input_row(token, tokens, P) * P.blocks,
        )
    if P.exponent_scales and T.scales_mxfp8_sums:
        total = _sum_by_blocks(w_rows, x_rows, token < tokens, scales, split * span, span, P, T)
    else:
        total = _sum_over_depth(w_rows, x_rows, token < tokens, scales, split * span, span, P, T)
    if DEPENDENT:
        gdc_launch_dependents()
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
