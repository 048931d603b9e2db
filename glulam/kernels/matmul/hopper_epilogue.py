"""What follows the sum in the Hopper kernel, where every tensor's layout is spelled out.

A `place` is (out, staging buffer, first place, first column, split, token count, lists).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from glulam.kernels.matmul.epilogue import evaluated, parted, real_values, rounded
from glulam.kernels.matmul.pairs import tokens_at
from glulam.kernels.numbers import float_scale, magnitude_bits, to_codes

_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # before 3.9


@gluon.constexpr_function
def in_rows(dtype):
    """The layout in which 8 threads of a warp group cover 128 bytes of a row."""
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [4, 8], [4, 1], [1, 0])


@gluon.constexpr_function
def _in_short_rows(columns, dtype):
    each = 128 // dtype.primitive_bitwidth
    return gl.BlockedLayout([1, each], [32 * each // columns, columns // each], [4, 1], [1, 0])


@gluon.jit
def indices(like, AXIS: gl.constexpr):
    return gl.arange(0, like.shape[AXIS], gl.SliceLayout(1 - AXIS, like.type.layout))


@gluon.jit
def unfolded(total, FOLD: gl.constexpr):
    """[tokens, columns] from the product of rows that were each cut into FOLD pieces.

    Only a piece of a weight row times the same piece of a token belongs to the sum.
    """
    if FOLD > 1:
        same = indices(total, 0)[:, None] % FOLD == indices(total, 1)[None, :] % FOLD
        pieces = gl.where(same, total, 0).reshape(64 // FOLD, FOLD, total.shape[1] // FOLD, FOLD)
        total = gl.sum(gl.sum(pieces, 3), 1)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    return gl.convert_layout(total.permute(1, 0), layout)


@gluon.jit
def _tokens(like, place, P: gl.constexpr, T: gl.constexpr):
    return tokens_at(place[2] + indices(like, 0), place[5], place[6], P, T)


@gluon.jit
def _activated(sums, place, channel, extras, P: gl.constexpr, T: gl.constexpr, FORMULA):
    """The float32 result of a tuple of sums: one, or those of a gate and its linear part."""
    token = gl.minimum(_tokens(sums[0], place, P, T), place[5] - 1)
    channels = channel + indices(sums[0], 1)
    values = ()
    for part in gl.static_range(len(sums)):
        values += (real_values(sums[part], token, channels, part, extras, P),)  # type: ignore[assignment]
    return evaluated(values, token, channels, extras, P, FORMULA)


@gluon.jit
def _store_rows(out, y, place, column, WIDTH: gl.constexpr, P: gl.constexpr, T: gl.constexpr):
    token, columns = _tokens(y, place, P, T), column + indices(y, 1)
    inside = (token < place[5])[:, None] & (columns < WIDTH)[None, :]
    gl.store(out + token.to(gl.int64)[:, None] * WIDTH + columns[None, :], y, inside)


@gluon.jit
def _store_staged(y, place, channel, P: gl.constexpr, T: gl.constexpr):
    """TMA cannot scatter the rows of pairs, so threads read those back, 16 bytes at a time."""
    out, staging = place[0], place[1]
    if y.shape[1] > staging.shape[1]:
        half: gl.constexpr = y.shape[1] // 2
        left, right = y.reshape(64, 2, half).permute(0, 2, 1).split()
        _store_staged(left, place, channel, P, T)
        _store_staged(right, place, channel + half, P, T)
    elif P.experts:
        staging.store(y)
        _store_rows(out, staging.load(in_rows(y.dtype)), place, channel, P.channels, P, T)
    else:
        tma.store_wait(0)
        staging.store(y)
        fence_async_shared()
        _tma_store(out, [place[2], channel], staging)


@gluon.jit
def _store(y, place, channel, extras, P: gl.constexpr, T: gl.constexpr):
    """With blocks, `out_scale` receives the scale of these 128 channels' own maximum."""
    out, staging, token = place[0], place[1], _tokens(y, place, P, T)
    inside = gl.minimum(token, place[5] - 1)
    if not T.is_staged:
        y = rounded(y, inside, extras, P, out.dtype.element_ty)
        # A tile that widens has its tokens across the threads, which would write 2 bytes each.
        # To convert FP8 codes would take more shared memory than the ring leaves.
        if T.widens and T.tokens >= 64 and y.dtype.primitive_bitwidth == 16:
            y = gl.convert_layout(y, _in_short_rows(y.shape[1], y.dtype))
        _store_rows(out, y, place, channel, P.channels, P, T)
    elif P.block and extras.out_scale is not None:
        scale = float_scale(gl.max(magnitude_bits(y), 1), staging.dtype)
        scales = extras.out_scale + token.to(gl.int64) * (P.channels // 128) + channel // 128
        gl.store(scales, scale, (token < place[5]) & (channel < P.channels))
        _store_staged(to_codes(y * (1.0 / scale)[:, None], staging.dtype), place, channel, P, T)
    else:
        _store_staged(rounded(y, inside, extras, P, staging.dtype), place, channel, P, T)


@gluon.jit
def _finish_from(column, total, place, extras, P, T, FORMULA):
    if T.splits > 1:
        mine = place[0] + place[4].to(gl.int64) * place[5] * P.columns
        _store_rows(mine, total.to(gl.float32), place, column, P.columns, P, T)
    elif P.interleave:
        y = _activated(parted(total), place, column // 2, extras, P, T, FORMULA)
        _store(y, place, column // 2, extras, P, T)
    else:
        y = _activated((total,), place, column, extras, P, T, FORMULA)
        _store(y, place, column, extras, P, T)


@gluon.jit
def finish(total, place, extras, P, T, FORMULA):
    """Store what comes of a tile's sums. A gated weight is interleaved by 8."""
    _finish_from(place[3], total, place, extras, P, T, FORMULA)


@gluon.jit
def finish_blocks(left, right, place, extras, P, T, FORMULA):
    """The same for two blocks side by side: a gate and its linear part, or two neighbours."""
    column = place[3]
    if P.interleave:
        y = _activated((left, right), place, column // 2, extras, P, T, FORMULA)
        _store(y, place, column // 2, extras, P, T)
    else:
        _finish_from(column, left, place, extras, P, T, FORMULA)
        if T.columns > 128:
            _finish_from(column + 128, right, place, extras, P, T, FORMULA)
