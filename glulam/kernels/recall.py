"""Attention through a cache of [slots, key heads and then value heads, positions, size].

A step is one kernel: it turns the query and the new key, writes to the cache, and attends, with the
keys divided among programs. A piece of a prompt takes two: a write, and its attention.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from glulam.kernels import target
from glulam.kernels.operands import await_inputs, dependence, prefetch

WIDEST = 256
"""The largest head."""

_FEWEST_KEYS, _MOST_SPLITS = tl.constexpr(256), 16
"""Joining the programs' results costs about as much as reading this many keys."""

_PREFETCH = tl.constexpr(
    "{ .reg .pred first; .reg .u32 thread; mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;"
    "@first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)

_LOG2_E, _FLOOR = tl.constexpr(math.log2(math.e)), tl.constexpr(-1e30)


class Heads(NamedTuple):
    """[batch, heads, length, size], whose last axis is contiguous."""

    data: Any
    row_stride: int
    head_stride: int
    token_stride: int


class Angles(NamedTuple):
    """Contiguous [batch, length, PAIRS]."""

    cos: Any
    sin: Any
    PAIRS: tl.constexpr
    INTERLEAVED: tl.constexpr


class Cache(NamedTuple):
    data: Any
    starts: Any
    slots: Any
    slot_count: int
    positions: int
    HEADS: tl.constexpr
    SIZE: tl.constexpr
    PADDED: tl.constexpr


@triton.jit
def _locate(cache, head, length, start_stride):
    """A head's keys and values, and the start of this program's row, all moved into range."""
    row = tl.program_id(2)
    slot = tl.load(cache.slots + row, cache_modifier=".cg")  # `_fetch` must leave no copy in L1
    start = tl.load(cache.starts + row * start_stride, cache_modifier=".cg")
    slot = tl.minimum(tl.maximum(slot, 0), cache.slot_count - 1)
    first = (slot.to(tl.int64) * 2 * cache.HEADS + head) * cache.positions
    keys = cache.data + first * cache.SIZE
    values = cache.data + (first + cache.HEADS * cache.positions) * cache.SIZE
    return keys, values, tl.maximum(tl.minimum(start, cache.positions - length), 0)


@triton.jit
def _turned(x, angles, cache, heads, tokens, length):
    """A row for each of `heads` and `tokens`, after its rotary embedding if there are `angles`."""
    row, channels = tl.program_id(2).to(tl.int64), tl.arange(0, cache.PADDED)[None, :]
    rows = (
        x.data + row * x.row_stride + heads * x.head_stride + tokens.to(tl.int64) * x.token_stride
    )
    y = tl.load(rows + channels, (tokens < length) & (channels < cache.SIZE), 0.0)
    if angles is not None:
        if angles.INTERLEAVED:
            pairs, second, partners = channels // 2, channels % 2 == 1, channels ^ 1
        else:
            pairs, second = channels % angles.PAIRS, channels >= angles.PAIRS
            partners = (channels + angles.PAIRS) % (2 * angles.PAIRS)
        turns = (tokens < length) & (channels < 2 * angles.PAIRS)
        at = (row * length + tokens) * angles.PAIRS + pairs
        cos, sin = tl.load(angles.cos + at, turns, 1.0), tl.load(angles.sin + at, turns, 0.0)
        partner = tl.load(rows + partners, turns, 0.0).to(tl.float32)
        y = (y.to(tl.float32) * cos + tl.where(second, partner, -partner) * sin).to(y.dtype)
    return y


@triton.jit
def _fresh(fresh, angles, cache, tokens, length):
    """The keys and values of `tokens`."""
    k = _turned(fresh[0], angles, cache, tl.program_id(1), tokens, length)
    return k, _turned(fresh[1], None, cache, tl.program_id(1), tokens, length)


@triton.jit
def _keep(k, v, cache, keys, values, places, wanted):
    """Write them to their `places` in the cache, where that is `wanted`."""
    channels = tl.arange(0, cache.PADDED)[None, :]
    at, inside = places.to(tl.int64) * cache.SIZE + channels, wanted & (channels < cache.SIZE)
    tl.store(keys + at, k, inside)
    tl.store(values + at, v, inside)


@triton.jit(do_not_specialize=["length", "start_stride"])
def _write(fresh, angles, cache, length, start_stride, ROWS: tl.constexpr, DEPENDENT: tl.constexpr):
    await_inputs(DEPENDENT)
    keys, values, start = _locate(cache, tl.program_id(1), length, start_stride)
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    k, v = _fresh(fresh, angles, cache, tokens, length)
    _keep(k, v, cache, keys, values, start + tokens, tokens < length)


@triton.jit
def _scored(products, ages, scale, cap, slopes):
    """Scores, as powers of two."""
    if cap is None:
        scores = products * (scale * _LOG2_E)
    else:
        scores = (cap - 2.0 * cap / (tl.exp(products * scale * (2.0 / cap)) + 1.0)) * _LOG2_E
    if slopes is not None:
        scores -= slopes * _LOG2_E * ages.to(tl.float32)
    return scores


@triton.jit
def _first_key(place, cache, window):
    """The first that the token at `place` sees."""
    return tl.maximum(place + 1 - (cache.positions if window is None else window), 0)


@triton.jit
def _share(start, cache, window, KEYS: tl.constexpr):
    """This program's first key in a step, the end of its keys, and how many programs have some."""
    first = _first_key(start, cache, window)
    each = tl.maximum(tl.cdiv(start - first, tl.num_programs(0) * KEYS) * KEYS, _FEWEST_KEYS)
    parts, first = tl.maximum(tl.cdiv(start - first, each), 1), first + tl.program_id(0) * each
    return first, tl.minimum(first + each, start), parts


@triton.jit
def _fetch(angles, cache, start_stride, window, KEYS: tl.constexpr):
    """Start a step's angles and first keys and values towards L2, before the next kernel's weights.

    The kernel ahead may yet change the start or the slot, which would only waste the fetch.
    """
    if angles is not None:
        at = tl.program_id(2) * angles.PAIRS + tl.arange(0, cache.PADDED // 2) % angles.PAIRS
        prefetch(angles.cos + at)
        prefetch(angles.sin + at)
    row: tl.constexpr = cache.SIZE * cache.data.dtype.element_ty.primitive_bitwidth // 8
    if row % 16 == 0:
        located = _locate(cache, tl.program_id(1), 1, start_stride)
        first, end, _ = _share(located[2], cache, window, KEYS)
        size = tl.minimum(end - first, _FEWEST_KEYS) * row
        for done in range(0, size, 16384):
            for half in tl.static_range(2):
                data = located[half].to(tl.pointer_type(tl.int8)) + first.to(tl.int64) * row
                operands = [data + done, tl.minimum(size - done, 16384)]
                tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", operands, tl.int32, False, 1)


@triton.jit
def _with_sink(sums, total, peak, level):
    """The running softmax after one more score, a power of two, that has no value."""
    higher = tl.maximum(peak, level)
    fading = tl.exp2(peak - higher)
    return sums * fading, total * fading + tl.exp2(level - higher), higher


@triton.jit(do_not_specialize=["length", "start_stride"])
def _recall(
    out,
    queries,
    fresh,
    angles,
    cache,
    slopes,
    sinks,
    shares,
    arrivals,
    length,
    start_stride,
    scale,
    cap,
    window,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A program has one KV head, and ROWS of its group's queries, token after token.

    In a step, which has `fresh` keys and values, the first axis of the grid divides the keys.
    """
    if fresh is not None and DEPENDENT is not None:
        _fetch(angles, cache, start_stride, window, KEYS)
    await_inputs(DEPENDENT)
    part, parts, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    if fresh is None:  # heads take turns, or the last one's longest programs would start late
        part, head = (head * parts + part) // cache.HEADS, (head * parts + part) % cache.HEADS
    keys, values, start = _locate(cache, head, length, start_stride)
    channels, rows = tl.arange(0, cache.PADDED)[None, :], tl.arange(0, ROWS)[:, None]
    if fresh is None:
        top = (parts - 1 - part) * ROWS  # the last tokens have the most keys, so they go first
        rows += top
        seen_by_all = start + top // GROUP
        first = _first_key(seen_by_all, cache, window)
        end = start + tl.minimum((top + ROWS - 1) // GROUP + 1, length)
    else:
        seen_by_all, token = start, tl.zeros((1, 1), tl.int32)
        first, end, parts = _share(start, cache, window, KEYS)
        k, v = _fresh(fresh, angles, cache, token, length)
    tokens, heads = rows // GROUP, head * GROUP + rows % GROUP
    q = _turned(queries, angles, cache, heads, tokens, length)
    if slopes is not None:
        slopes = tl.load(slopes + heads)
    peak = tl.full((ROWS, 1), _FLOOR, tl.float32)
    total, sums = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, cache.PADDED), tl.float32)
    if fresh is not None:  # the first program starts from the new token, which it writes
        _keep(k, v, cache, keys, values, start + token, part == 0)
        product = tl.sum(q.to(tl.float32) * k.to(tl.float32), 1, keep_dims=True)
        peak = tl.where(part == 0, _scored(product, token, scale, cap, slopes), peak)
        total, sums = tl.where(part == 0, 1.0, total), tl.where(part == 0, v.to(tl.float32), sums)
        if part >= parts:  # only now, so that no load above has to wait for the start
            return
    if sinks is not None:
        level = tl.load(sinks + heads) * _LOG2_E
        if fresh is not None:  # of the programs that share a query, only the first counts it
            level = tl.where(part == 0, level, -float("inf"))
        sums, total, peak = _with_sink(sums, total, peak, level)
    for block in range(first, end, KEYS):
        at = block + tl.arange(0, KEYS)
        held = (at[:, None] < end) & (channels < cache.SIZE)
        offsets = at[:, None].to(tl.int64) * cache.SIZE + channels
        products = tl.dot(q, tl.load(keys + offsets, held, 0.0).T, input_precision="ieee")
        ages = start + tokens - at[None, :]
        scores = _scored(products, ages, scale, cap, slopes)
        if window is not None or block + KEYS > seen_by_all:
            seen = (ages >= 0) & (at[None, :] < end)
            if window is not None:
                seen &= ages < window
            scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fading, peak = tl.exp2(scores - higher), tl.exp2(peak - higher), higher
        total = total * fading + tl.sum(weights, 1, keep_dims=True)
        held_values = tl.load(values + offsets, held, 0.0)
        sums = tl.dot(weights.to(q.dtype), held_values, sums * fading, input_precision="ieee")
    stored = (tokens < length) & (channels < cache.SIZE)
    if fresh is not None:  # noqa: SIM102 (Triton prunes only a test of a constexpr alone)
        if parts > 1:
            sums, total, last = _joined(shares, arrivals, sums, total, peak, parts, GROUP)
            stored &= last
    token_rows = (tl.program_id(2).to(tl.int64) * length + tokens) * (cache.HEADS * GROUP)
    tl.store(out + (token_rows + heads) * cache.SIZE + channels, (sums / total).to(q.dtype), stored)


@triton.jit
def _joined(shares, arrivals, sums, total, peak, parts, GROUP: tl.constexpr):
    """Each program leaves its share. The last to do so adds them all up, in a fixed order."""
    WIDTH: tl.constexpr = sums.shape[1]
    rows, channels = tl.arange(0, sums.shape[0])[:, None], tl.arange(0, WIDTH)[None, :]
    head, real = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1), rows < GROUP
    shares += (head * tl.num_programs(0) * GROUP + rows) * (WIDTH + 16)
    mine = shares + tl.program_id(0) * GROUP * (WIDTH + 16)
    tl.store(mine + channels, sums / total, real)
    tl.store(mine + WIDTH, peak + tl.log2(total), real)
    tl.debug_barrier()
    last = tl.atomic_add(arrivals + head, 1, sem="acq_rel") == parts - 1
    if last:
        tl.store(arrivals + head, 0)
        sums, total, peak = tl.zeros_like(sums), tl.zeros_like(total), tl.zeros_like(peak) + _FLOOR
        for part in tl.range(parts, loop_unroll_factor=4):
            theirs = shares + part * GROUP * (WIDTH + 16)
            level = tl.load(theirs + WIDTH, real, 0.0, cache_modifier=".cg")
            mean = tl.load(theirs + channels, real, 0.0, cache_modifier=".cg")
            higher = tl.maximum(peak, level)
            weight, fading, peak = tl.exp2(level - higher), tl.exp2(peak - higher), higher
            sums, total = sums * fading + mean * weight, total * fading + weight
    return sums, total, last


@dataclass
class Recall:
    """The op "recall", with the rotary embeddings and the write before it if it is given theirs."""

    scale: float
    window: int | None
    cap: float | None
    interleaved: bool = False
    _arrivals: torch.Tensor | None = field(default=None, init=False)

    def __call__(
        self,
        q: torch.Tensor,
        held: torch.Tensor,
        starts: torch.Tensor,
        slots: torch.Tensor,
        slopes: torch.Tensor | None,
        sinks: torch.Tensor | None,
        *fused: torch.Tensor,
    ) -> torch.Tensor:
        """`fused` is nothing, the new keys and values, or those and the cosines and sines."""
        (batch, heads, length, size), (count, both, positions, _) = q.shape, held.shape
        out, kv_heads = q.new_empty(batch, length, heads, size), both // 2
        if not out.numel():
            return out.transpose(1, 2)
        group, padded = heads // kv_heads, max(16, triton.next_power_of_2(size))
        sizes = map(tl.constexpr, (kv_heads, size, padded))
        cache = Cache(held.contiguous(), starts, slots.contiguous(), count, positions, *sizes)
        fresh, angles = tuple(map(_heads, fused[:2])) or None, None
        if fused[2:]:
            pairing = map(tl.constexpr, (fused[2].shape[2], self.interleaved))
            angles = Angles(fused[2].contiguous(), fused[3].contiguous(), *pairing)
        gpu, row_bytes = target.target_of(q.device), padded * q.itemsize
        keys, common = min(16384 // row_bytes, 128), (length, starts.stride(0))
        options, shares = dependence(q.device, True), None
        with torch.cuda.device_of(q):
            if fresh and length == 1:
                rows = max(4, triton.next_power_of_2(group))
                parts = min(max(2 * gpu.processors // (batch * kv_heads), 1), _MOST_SPLITS)
                shares = q.new_empty(batch * heads * parts, padded + 16, dtype=torch.float32)
                if self._arrivals is None:
                    self._arrivals = q.new_zeros(count, kv_heads, dtype=torch.int32)
            else:
                if fresh:
                    grid = triton.cdiv(length, 16), kv_heads, batch
                    _write[grid](fresh, angles, cache, *common, 16, **options)
                rows = 16 if q.itemsize == 4 else 64 if padded <= 128 else 32  # or they spill
                keys, fresh = min(keys, 64), None
                parts = triton.cdiv(length * group, rows)
            _recall[parts, kv_heads, batch](
                *(out, _heads(q), fresh, angles, cache, slopes, sinks, shares),
                *(fresh and self._arrivals, *common, self.scale, self.cap, self.window),
                *(group, rows, keys),
                num_stages=3 if gpu.capability == target.HOPPER else 2,
                **options,
            )
        return out.transpose(1, 2)


def _heads(x: torch.Tensor) -> Heads:
    """An axis of length 1 may have any stride, and a new one could mean compiling again."""
    x = x if x.stride(3) == 1 else x.contiguous()
    return Heads(x, *(x.stride(axis) * (x.shape[axis] > 1) for axis in range(3)))
