"""The Hopper kernel's sums for `Woven` weights, which are widened in registers as 8-bit ones are.

A thread reads a piece's entries just where the tensor cores want its 16 columns. So one mask gives
the operand of one instruction, which runs while the next ones are made. A step waits only at its
end: given a wait for fewer than all of them, ptxas runs the instructions one at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from glulam.kernels.matmul.hopper_epilogue import unfolded
from glulam.kernels.matmul.hopper_sums import step_count, zero_sums


@gluon.constexpr_function
def _instructions(quarter, dtype, is_fp4):
    """$0 is two weights, from two entries in $1, their scale in $2 and their offset zero in $3."""
    name, base, shift = ("bf16x2", 0x4300, 5) if dtype == gl.bfloat16 else ("f16x2", 0x6400, 8)
    if is_fp4:  # one product moves the magnitude to the exponent's end, and the sign to its place
        at = quarter % 2 * 4
        steps = f"shr.u32 v, $1, {quarter // 2 * 8}; and.b32 v, v, {0xF000F << at};"
        steps += f"mul.lo.u32 v, v, {(1 << shift | 1 << 15) >> at};"
        steps += f"and.b32 v, v, {(0x8000 | 14 << shift) * 0x10001};"
    else:  # as the last bits of 128 or of 1024, a code counts in ones
        steps = f"shr.u32 v, $1, {4 * quarter}; lop3.b32 v, v, 0xF000F, {base * 0x10001}, 0xEA;"
        steps += f"sub.rn.{name} v, v, $3;"
    return f"{{ .reg .b32 v; {steps} mul.rn.{name} $0, v, $2; }}"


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
def _widened(entries, word, COLUMN: gl.constexpr, DTYPE: gl.constexpr, P: gl.constexpr):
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
    text: gl.constexpr = _instructions(COLUMN // 16, DTYPE, P.is_fp4)
    return gl.inline_asm_elementwise(text, "=r,r,r,r", operands, scale.dtype, True, 2)


@gluon.jit
def sum_four_bits(ring, count, column, split, extras, GROUP, P, T):
    """Sums [tokens, the group's columns from `column` on]."""
    xs, ws, full, empty = ring
    steps: gl.constexpr = step_count(P.depth, T.depth, T.splits * T.fold)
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
        for at in gl.static_range(0, T.depth, 16):
            a = _widened(pieces[at // 64], words[at // P.span], at % 64, xs.dtype, P)
            b = xs.index(slot).slice(at, 16, 1).permute((1, 0))
            total = warpgroup_mma(a, b, total, is_async=True)
        total = warpgroup_mma_wait(0, (total,))  # the other group has the tensor cores meanwhile
        mbarrier.arrive(empty.index(slot))
        count += 1
    return unfolded(total, T.fold) if T.tokens < 64 else total.permute(1, 0), count
