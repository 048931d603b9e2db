"""What all matmul kernels share: the order of tiles and rows, and all that follows the sum."""

import triton
import triton.language as tl

from glulam.kernels.numbers import to_codes


@triton.jit
def tile_count(tokens, P: tl.constexpr, T: tl.constexpr):
    return tl.cdiv(tokens, T.tokens) * ((P.columns + T.columns - 1) // T.columns * T.splits)


@triton.jit
def tile_at(index, tokens, P: tl.constexpr, T: tl.constexpr):
    """The first token, first column and split of tile number `index`."""
    across: tl.constexpr = (P.columns + T.columns - 1) // T.columns
    split, index = index % T.splits, index // T.splits
    first = index // (T.group * across) * T.group
    height = tl.minimum((tokens + T.tokens - 1) // T.tokens - first, T.group)
    index = index % (T.group * across)
    return (first + index % height) * T.tokens, index // height * T.columns, split


@triton.jit
def input_row(token, tokens, P: tl.constexpr):
    """The row of x that a token reads. Past the end, the last one's."""
    return (tl.minimum(token, tokens - 1) // P.repeats).to(tl.int64)


@triton.jit
def weight_row(channel, part, P: tl.constexpr):
    """The row of a channel's gate (part 0) or linear part (1). Past the end, the last one's."""
    if P.channels % 256 != 0:  # or else no tile reaches past it
        channel = tl.minimum(channel, P.channels - 1)
    if P.interleave:
        return (channel // P.interleave * 2 + part) * P.interleave + channel % P.interleave
    else:
        return channel


@triton.jit
def column_row(column, P: tl.constexpr):
    """The weight row of a column of the product, where 8 gates and 8 linear parts alternate.

    Eight apart, a gate and its linear part come out of the tensor cores in the same thread.
    """
    if P.interleave:
        return weight_row(column // 16 * 8 + column % 8, column // 8 % 2, P)
    else:
        return weight_row(column, 0, P)


@triton.jit
def parted(total):
    """The gate and the linear part of sums [tokens, columns]."""
    pairs = total.reshape(total.shape[0], total.shape[1] // 16, 2, 8).permute(0, 1, 3, 2)
    return pairs.reshape(total.shape[0], total.shape[1] // 2, 2).split()


@triton.jit
def real_values(total, token, channel, PART: tl.constexpr, extras, P: tl.constexpr):
    """Sums [tokens, channels] times the scales that are still owed, plus the bias."""
    total = total.to(tl.float32)
    row = weight_row(channel, PART, P)
    if extras.w_scale is not None and P.block == 0:
        if P.scale_rows:
            scale = tl.load(extras.w_scale + row // P.scale_rows)[None, :]
        else:
            scale = tl.load(extras.w_scale + PART * P.interleave)
        if P.per_token:
            total *= tl.load(extras.x_scale + token // P.repeats)[:, None]
        elif extras.x_scale is not None:
            scale *= tl.load(extras.x_scale)
        total *= scale
    if extras.bias is not None:
        total += tl.load(extras.bias + row).to(tl.float32)[None, :]
    return total


@triton.jit
def evaluated(values, token, channel, extras, P: tl.constexpr, FORMULA: tl.constexpr):
    """FORMULA of a tuple of tiles [tokens, channels], and of that tile of the other operands."""
    if extras.others is not None:
        row, inside = token.to(tl.int64)[:, None], (channel < P.channels)[None, :]
        for index in tl.static_range(len(extras.others)):
            other = extras.others[index]
            address = other.data + row * other.row_stride + channel[None, :] * other.column_stride
            values += (tl.load(address, inside).to(tl.float32),)
    return values[0] if FORMULA is None else FORMULA(*values)


@triton.jit
def activated(total, token, column, extras, P: tl.constexpr, FORMULA: tl.constexpr):
    """The float32 result [tokens, channels] of the sums that start at `column`."""
    channel = column // P.parts + tl.arange(0, total.shape[1] // P.parts)
    if P.interleave:
        gate, linear = parted(total)
        values = (
            real_values(gate, token, channel, 0, extras, P),
            real_values(linear, token, channel, 1, extras, P),
        )
    else:
        values = (real_values(total, token, channel, 0, extras, P),)  # type: ignore[assignment]
    return evaluated(values, token, channel, extras, P, FORMULA)


@triton.jit
def rounded(y, token, extras, P: tl.constexpr, DTYPE: tl.constexpr):
    """`y` in the output's dtype: as codes if there is an `out_scale`, which each pair has."""
    if extras.out_scale is None:
        return y.to(DTYPE)
    elif P.experts:
        return to_codes(y * (1.0 / tl.load(extras.out_scale + token))[:, None], DTYPE)
    else:
        return to_codes(y * tl.div_rn(1.0, tl.load(extras.out_scale)), DTYPE)


@triton.jit
def store_rows(out, values, token, column, tokens, WIDTH: tl.constexpr):
    """Store a tile of a matrix [tokens, WIDTH], from `column` on."""
    columns = column + tl.arange(0, values.shape[1])
    inside = (token < tokens)[:, None] & (columns < WIDTH)[None, :]
    tl.store(out + token.to(tl.int64)[:, None] * WIDTH + columns[None, :], values, inside)


@triton.jit
def store_result(out, total, token, column, tokens, extras, P: tl.constexpr, FORMULA: tl.constexpr):
    inside = tl.minimum(token, tokens - 1)
    y = activated(total, inside, column, extras, P, FORMULA)
    y = rounded(y, inside, extras, P, out.dtype.element_ty)
    store_rows(out, y, token, column // P.parts, tokens, P.channels)


@triton.jit
def store_partial(partials, total, token, column, split, tokens, P: tl.constexpr):
    """Store one split's sums in `partials` [splits, tokens, columns]."""
    mine = partials + split.to(tl.int64) * tokens * P.columns
    store_rows(mine, total.to(tl.float32), token, column, tokens, P.columns)
