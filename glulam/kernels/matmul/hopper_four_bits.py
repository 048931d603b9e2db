"""The Hopper kernel's sums for `Woven` weights, which are widened in registers as 8-bit ones are.

A thread reads a piece's entries just where the tensor cores want its first 16 columns, and the
same entries hold the other 48. With few tokens, it is this widening that takes the time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from glulam.kernels.matmul.hopper_epilogue import unfolded
from glulam.kernels.matmul.hopper_sums import step_count, zero_sums

_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # before 3.7


@gluon.constexpr_function
def _instructions(quarter, dtype, is_fp4, scaled):
    """$0 is two weights, from two entries in $1, their scale in $2 and their offset zero in $3."""
    name, base = ("bf16x2", 0x4300) if dtype == gl.bfloat16 else ("f16x2", 0x6400)
    if is_fp4:  # see FP4_BITS
        last = "shr.u32 v, $1, 7; and.b32 v, v, 0xD800D8; mul.lo.u32 v, v, 0x821;"
        steps = last if quarter == 3 else f"shl.b32 v, $1, {3 * quarter};"
        steps += "and.b32 v, v, 0x81C081C0;"
        if dtype == gl.float16:  # whose exponent ends three bits higher
            steps += "mul.lo.u32 v, v, 9; and.b32 v, v, 0x8E008E00;"
    else:  # as the last bits of 128 or of 1024, a code counts in ones
        steps = f"shr.u32 v, $1, {4 * quarter}; lop3.b32 v, v, 0xF000F, {base * 0x10001}, 0xEA;"
        steps += f"sub.rn.{name} v, v, $3;"
    steps += f"mul.rn.{name} $0, v, $2;" if scaled else "mov.b32 $0, v;"
    return f"{{ .reg .b32 v; {steps} }}"


@gluon.jit
def _spans(rows, column, P: gl.constexpr, T: gl.constexpr):
    """Each row's groups for the step from `column` on, with a span's entries as one integer."""
    bits: gl.constexpr = P.span_entries * rows.dtype.element_ty.primitive_bitwidth
    found = ()
    for index in gl.static_range(step_count(T.depth, P.span, 1)):
        span = gl.minimum(column // P.span + index, (P.depth // T.fold - 1) // P.span)
        at = rows + span * (P.columns * P.span_entries)
        found += (gl.load(at.to(gl.pointer_type(gl.int32 if bits == 32 else gl.int16))),)  # type: ignore[assignment]
    return found


@gluon.jit
def _quarter(
    entries, word, COLUMN: gl.constexpr, DTYPE: gl.constexpr, SCALED: gl.constexpr, P: gl.constexpr
):
    """The 16 weights of each row from a piece's COLUMN on."""
    base: gl.constexpr = 128.0 if DTYPE == gl.bfloat16 else 1024.0
    zero = gl.full(word.shape, base + 8, DTYPE, word.type.layout)
    if P.is_fp4:  # two bytes become floats at once, and the empty instruction keeps them together
        word = word.to(gl.int32)
        byte: gl.constexpr = COLUMN // P.group_size
        if DTYPE == gl.bfloat16:
            word = (word >> 4 if byte % 2 else word << 4) & 0x0FF00FF0 | 0x70007000
        else:
            word = (word >> 1 if byte % 2 else word << 7) & 0x7F807F80
        word = gl.inline_asm_elementwise("", "=r,0", [word], gl.int32, True, 1) >> byte // 2 * 16
    elif P.span_entries == 2:
        zero = (word >> 16).to(gl.int16).to(DTYPE, bitcast=True) + base
    scale = word.to(gl.int16).to(DTYPE, bitcast=True)
    operands = [entries, scale[:, None], zero.to(DTYPE)[:, None]]
    text: gl.constexpr = _instructions(COLUMN // 16, DTYPE, P.is_fp4, SCALED)
    return gl.inline_asm_elementwise(text, "=r,r,r,r", operands, scale.dtype, True, 2)


@gluon.jit
def _widened(
    pieces, words, FIRST: gl.constexpr, DTYPE: gl.constexpr, SCALED: gl.constexpr, P: gl.constexpr
):
    """The 64 weights of each row from a step's column FIRST on."""
    entries, q = pieces[FIRST // 64], ()
    for at in gl.static_range(0, 64, 16):
        q += (_quarter(entries, words[(FIRST + at) // P.span], at, DTYPE, SCALED, P),)  # type: ignore[assignment]
    whole = gl.join(gl.join(q[0], q[2]), gl.join(q[1], q[3])).permute(0, 2, 3, 1)  # type: ignore[misc]
    return gl.convert_layout(whole.reshape(64, 64), entries.type.layout, assert_trivial=True)


@gluon.jit
def _add_by_group(total, pieces, words, x, P: gl.constexpr, T: gl.constexpr):
    """A piece is multiplied while the next is widened, and the other group works during the wait.

    Given a wait for fewer than all products, ptxas would run them one at a time.
    """
    for at in gl.static_range(0, T.depth, 64):
        a = _widened(pieces, words, at, x.dtype, True, P)
        total = warpgroup_mma(a, x.slice(at, 64, 1).permute((1, 0)), total, is_async=True)
    return warpgroup_mma_wait(0, (total,))


@gluon.jit
def _add_by_warp(total, pieces, words, x, P: gl.constexpr, T: gl.constexpr):
    """The same for INT4 in groups of 128, where the product is only 8 wide.

    Ampere's instruction is then the cheaper one. And the sums are so few that scaling them, rather
    than the weights, saves a quarter of the work.
    """
    for first in gl.static_range(0, T.depth, P.span):
        product = gl.zeros_like(total)
        for at in gl.static_range(first, first + P.span, 64):
            b = x.slice(at, 64, 1).permute((1, 0))
            b = b.load(gl.DotOperandLayout(1, total.type.layout, 2))
            product = mma_v2(_widened(pieces, words, at, x.dtype, False, P), b, product)
        scale = words[first // P.span].to(gl.int16).to(x.dtype, bitcast=True).to(gl.float32)
        total += product * gl.convert_layout(scale, gl.SliceLayout(1, total.type.layout))[:, None]
    _barrier()  # one thread frees the buffer for all
    return total


@gluon.jit
def sum_four_bits(ring, count, column, split, extras, GROUP, P, T):
    """Sums [tokens, the group's columns from `column` on]."""
    xs, ws, full, empty = ring
    steps: gl.constexpr = step_count(P.depth, T.depth, T.splits * T.fold)
    if T.by_warp:
        total = gl.zeros([64, 8], gl.float32, gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
    else:
        total = zero_sums(T.tokens * T.fold, xs.dtype)
    layout: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    line = gl.arange(0, 64, gl.SliceLayout(1, layout))
    row = gl.minimum(column + line // T.fold, P.columns - 1)
    first_span = line % T.fold * (P.depth // T.fold // P.span)
    rows = extras.groups + (first_span * P.columns + row) * P.span_entries
    ahead = _spans(rows, split * steps * T.depth, P, T)
    for step in range(steps):
        slot, words = count % T.stages, ahead
        ahead = _spans(rows, (split * steps + step + 1) * T.depth, P, T)
        mbarrier.wait(full.index(slot), count // T.stages & 1)
        own, pieces = ws.index(slot).slice(64 * GROUP, 64), ()
        for piece in gl.static_range(T.depth // 64):
            pieces += (own.slice(16 * piece, 16, 1).load(layout),)  # type: ignore[assignment]
        if T.by_warp:
            total = _add_by_warp(total, pieces, words, xs.index(slot), P, T)
        else:
            total = _add_by_group(total, pieces, words, xs.index(slot), P, T)
        mbarrier.arrive(empty.index(slot))
        count += 1
    return unfolded(total, T.fold) if T.tokens < 64 else total.permute(1, 0), count
