"""The kernels for many tokens on Hopper: one program on each SM, fed by TMA, walks the tiles."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glulam.kernels.matmul.epilogue import (
    activated,
    real_values,
    rounded,
    store_partial,
    tile_at,
)
from glulam.kernels.numbers import float_scale, magnitude_bits, to_codes


@triton.jit(do_not_specialize=["tokens"])
def persistent_matmul(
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
    """A gated weight must be interleaved by 8. `out` is a pointer if there are splits."""
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()
    steps: tl.constexpr = (P.depth + T.depth * T.splits - 1) // (T.depth * T.splits)
    tiles = tl.cdiv(tokens, T.tokens) * tl.cdiv(P.columns, T.columns) * T.splits
    finished = tl.program_id(0)  # a counter of the epilogue's own lets the next loads start early
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        first_token, column, split = tile_at(index, tokens, P, T)
        total = tl.zeros((T.tokens, T.columns), tl.int32 if x.dtype == tl.int8 else tl.float32)
        for step in range(steps):
            start = (split * steps + step) * T.depth
            a, b = x.load([first_token, start]), w.load([column, start])
            total = tl.dot(a, b.T, total, out_dtype=total.dtype)

        first_token, column, split = tile_at(finished, tokens, P, T)
        finished += tl.num_programs(0)
        token = first_token + tl.arange(0, T.tokens)
        if T.splits > 1:
            store_partial(out, total, token, column, split, tokens, P)
        elif out.block_shape[1] * P.parts == T.columns:
            y = activated(total, tl.minimum(token, tokens - 1), column, extras, P, FORMULA)
            out.store([first_token, column // P.parts], rounded(y, extras, out.dtype))
        else:  # in two halves, so that the store needs half the shared memory
            half: tl.constexpr = T.columns // 2
            halves = total.reshape(T.tokens, 2, half).permute(0, 2, 1).split()
            for side in tl.static_range(2):
                at = column + side * half
                y = activated(halves[side], tl.minimum(token, tokens - 1), at, extras, P, FORMULA)
                out.store([first_token, at // P.parts], rounded(y, extras, out.dtype))


@triton.jit
def _store_block(out, y, first_token, channel, tokens, extras, P: tl.constexpr):
    """Store 128 channels. Codes get the scale of their own maximum, which `out_scale` receives."""
    if extras.out_scale is not None:
        token = first_token + tl.arange(0, y.shape[0])
        scale = float_scale(tl.max(magnitude_bits(y), 1), out.dtype)
        scales = extras.out_scale + token.to(tl.int64) * (P.channels // 128) + channel // 128
        tl.store(scales, scale, (token < tokens) & (channel < P.channels))
        out.store([first_token, channel], to_codes(y * (1.0 / scale)[:, None], out.dtype))
    else:
        out.store([first_token, channel], y.to(out.dtype))


@triton.jit(do_not_specialize=["tokens"])
def block_scaled_matmul(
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
    """128 x 128 weight blocks, two to a tile: a gate and its linear part, or two neighbours."""
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()
    tiles = tl.cdiv(tokens, T.tokens) * tl.cdiv(P.columns, T.columns)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=1):
        first_token, column, _ = tile_at(index, tokens, P, T)
        token = tl.minimum(first_token + tl.arange(0, T.tokens), tokens - 1)
        x_scales = extras.x_scale + token.to(tl.int64) * P.blocks
        left_scales = extras.w_scale + column // 128 * P.blocks
        right_scales = extras.w_scale + tl.minimum(column + 128, P.columns - 1) // 128 * P.blocks
        left = tl.zeros((T.tokens, 128), tl.float32)
        right = tl.zeros((T.tokens, 128), tl.float32)
        for block in tl.range(P.blocks, num_stages=T.stages):
            a, scale = x.load([first_token, block * 128]), tl.load(x_scales + block)
            product = tl.dot(a, w.load([column, block * 128]).T)
            left += product * (scale * tl.load(left_scales + block))[:, None]
            product = tl.dot(a, w.load([column + 128, block * 128]).T)
            right += product * (scale * tl.load(right_scales + block))[:, None]

        if P.interleave:
            channel = column // 2 + tl.arange(0, 128)
            y = FORMULA(
                real_values(left, token, channel, 0, extras, P),
                real_values(right, token, channel, 1, extras, P),
            )
            _store_block(out, y, first_token, column // 2, tokens, extras, P)
        else:
            y = activated(left, token, column, extras, P, FORMULA)
            _store_block(out, y, first_token, column, tokens, extras, P)
            y = activated(right, token, column + 128, extras, P, FORMULA)
            _store_block(out, y, first_token, column + 128, tokens, extras, P)
