"""How the Hopper kernel fills its ring of buffers, which `hopper_sums` describes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from glulam.kernels.matmul.epilogue import input_row, tile_at, tile_count
from glulam.kernels.matmul.hopper_epilogue import in_rows
from glulam.kernels.matmul.hopper_sums import step_count
from glulam.kernels.matmul.pairs import expert_at, moved, place_count, tokens_at
from glulam.kernels.operands import prefetch

# Before Triton 3.9, each had the longer name.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def overlapping_tile_at(index, tokens, P: gl.constexpr, T: gl.constexpr):
    """The last tile overlaps the one before, as TMA is slow to fill rows past the end with zeros.

    Both tiles then write the same bits to the tokens that they share.
    """
    token, column, split = tile_at(index, tokens, P, T)
    return gl.maximum(gl.minimum(token, tokens - T.tokens), 0), column, split


@gluon.jit
def _fetch_scales(scales, column, P: gl.constexpr, T: gl.constexpr):
    """Bring a tile's weight scales into L2, or their loads would queue behind the weights."""
    if P.scale_rows:
        each: gl.constexpr = P.blocks if P.block else 1
        stride: gl.constexpr = 128 if P.exponent_scales else 8
        lanes = stride * gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        end = gl.cdiv(gl.minimum(column + T.columns, P.columns), P.scale_rows) * each
        for start in range(column // P.scale_rows * each, end, 32 * stride):
            prefetch(scales + gl.minimum(start + lanes, end - 1))


@gluon.jit
def _fetch_groups(groups, P: gl.constexpr):
    """The same for the groups of 4-bit weights, of which each program fetches an equal share."""
    size: gl.constexpr = P.columns * P.row_groups
    stride: gl.constexpr = 512 // groups.dtype.element_ty.primitive_bitwidth
    lanes = stride * gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    for start in range(gl.program_id(0) * 32 * stride, size, gl.num_programs(0) * 32 * stride):
        prefetch(groups + gl.minimum(start + lanes, size - 1))


@gluon.constexpr_function
def _early_steps(step_bytes, P, T):
    """With few tokens, the first of them must not queue for long behind the early weights."""
    if P.fresh_weight:
        return 0
    return T.stages if T.tokens >= 64 else (32 if P.group_size else 96) * 1024 // step_bytes


@gluon.jit
def _stream(x, w, ring, extras, tokens, P: gl.constexpr, T: gl.constexpr):
    """The weight does not depend on the kernel before, so the ring takes it while that one ends."""
    xs, ws, full, empty = ring
    steps: gl.constexpr = step_count(P.depth, T.depth, T.splits * T.fold)
    early: gl.constexpr = min(steps, T.stages, _early_steps(w.block_type.nbytes, P, T))
    size: gl.constexpr = x.block_type.nbytes + w.block_type.nbytes
    _, column, split = overlapping_tile_at(gl.program_id(0), tokens, P, T)
    if P.group_size and T.tokens < 64:
        _fetch_groups(extras.groups, P)
    for step in range(early):
        mbarrier.expect(full.index(step), size)
        at = [column * T.fold, (split * steps + step) * (T.depth // P.packing)]
        _tma_load(w, at, full.index(step), ws.index(step))
    _fetch_scales(extras.w_scale, column, P, T)
    gdc_wait()
    count = 0
    for index in range(gl.program_id(0), tile_count(tokens, P, T), gl.num_programs(0)):
        token, column, split = overlapping_tile_at(index, tokens, P, T)
        if count > 0:
            _fetch_scales(extras.w_scale, column, P, T)
        for step in range(steps):
            slot, start = count % T.stages, (split * steps + step) * T.depth
            if count >= early:
                mbarrier.wait(empty.index(slot), count // T.stages & 1 ^ 1)
                mbarrier.expect(full.index(slot), size)
                at = [column * T.fold, start // P.packing]
                _tma_load(w, at, full.index(slot), ws.index(slot))
            at = [token * T.fold, start]
            _tma_load(x, at, full.index(slot), xs.index(slot))
            count += 1
    gdc_launch_dependents()  # any sooner, and the next kernel's weights would compete with ours


@gluon.jit
def _gather(x, w, ring, extras, tokens, P: gl.constexpr, T: gl.constexpr):
    """The same for experts, with a whole warp group: TMA cannot gather the rows of pairs.

    The kernel before may be the one that chooses the experts, so no weight is fetched early.
    """
    xs, ws, full, empty = ring
    layout: gl.constexpr = in_rows(xs.dtype)
    down = gl.arange(0, T.tokens, gl.SliceLayout(1, layout))
    across = gl.arange(0, T.depth, gl.SliceLayout(0, layout))[None, :]
    gdc_wait()
    places, count = place_count(tokens, extras.lists, P, T), 0
    for index in range(gl.program_id(0), tile_count(places, P, T), gl.num_programs(0)):
        place, column, _ = tile_at(index, places, P, T)
        pair = tokens_at(place + down, tokens, extras.lists, P, T)[:, None]
        is_own, first_row, first_scale = expert_at(place, extras.lists, P, T)
        if is_own:
            _fetch_scales(moved(extras.w_scale, first_scale), column, P, T)
            rows = x + input_row(pair, tokens, P) * P.depth + across
            for step in range(step_count(P.depth, T.depth, 1)):
                slot, start = count % T.stages, step * T.depth
                mbarrier.wait(empty.index(slot), count // T.stages & 1 ^ 1)
                mbarrier.expect(full.index(slot), w.block_type.nbytes)
                at = [first_row + column, start // P.packing]
                _tma_load(w, at, full.index(slot), ws.index(slot))
                inside = pair < tokens
                if P.depth % T.depth:
                    inside &= start + across < P.depth
                _async_load(xs.index(slot), rows + start, inside, ".cg")
                async_copy.mbarrier_arrive(full.index(slot), increment_count=False)
                count += 1
    gdc_launch_dependents()


@gluon.jit
def feed(x, w, ring, extras, tokens, P: gl.constexpr, T: gl.constexpr):
    if P.experts:
        _gather(x, w, ring, extras, tokens, P, T)
    else:
        _stream(x, w, ring, extras, tokens, P, T)
