"""Choosing the next token from logits with no sort. `generation/choice.py` states the rules.

A program takes one chunk of one row and leaves its results for the next launch to combine. So every
sum has a fixed order, and a row's token depends on nothing but that row.

Top-k and top-p both seek the highest cutoff at which the logits that reach it weigh enough: k if
each weighs 1, or p of the whole if each weighs its probability. Floats in order are numbered by
32-bit keys, and each launch of a search finds one hexadecimal digit of the cutoff's key.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from glulam.errors import ArgumentError
from glulam.kernels.operands import await_inputs, dependence

CHUNK = tl.constexpr(4096)
CHUNKS = tl.constexpr(128)  # fixed, so that one compilation serves every vocabulary
STEPS = tl.constexpr(8)
INF = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))

# One compilation for any alignment: another would add in another order, and round differently.
_kernel = triton.jit(
    do_not_specialize=["stride", "width", "step"],
    do_not_specialize_on_alignment=["logits", "out", "temperature", "draws", "limits"],
)


class Chunks(NamedTuple):
    """Each chunk's largest logit, the first token that has it, and the weight that it keeps."""

    peaks: torch.Tensor
    tokens: torch.Tensor
    masses: torch.Tensor


class Search(NamedTuple):
    """For each row and step: the lowest key left, the weight still sought, and 16 sums a chunk."""

    lows: torch.Tensor
    goals: torch.Tensor
    sums: torch.Tensor


@triton.jit
def _read(logits, stride, width, chunk):
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)[None, :]
    return tl.load(logits + tl.program_id(0).to(tl.int64) * stride + tokens, tokens < width, -INF)


@triton.jit
def _collect(results, width, other):
    """What each chunk of this row left."""
    chunk = tl.arange(0, CHUNKS)[None, :]
    return tl.load(results + tl.program_id(0) * CHUNKS + chunk, chunk * CHUNK < width, other)


@triton.jit
def _value(key):
    """The float that lies `key` places above zero, or an infinity."""
    size = tl.minimum(tl.abs(key), 0x7F800000).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -size, size)


@triton.jit
def _narrow(search, step, width, BY_MASS: tl.constexpr):
    """The highest pivot of `step` that reached the goal, and what its own interval must add."""
    slot = tl.program_id(0) * STEPS + step
    low, goal = tl.load(search.lows + slot), tl.load(search.goals + slot)
    chunk, digits = tl.arange(0, CHUNKS)[:, None], tl.arange(0, 16)
    address = search.sums + (slot * CHUNKS + chunk) * 16 + digits[None, :]
    sums = tl.sum(tl.load(address, chunk * CHUNK < width, 0.0), 0)
    if BY_MASS:
        goal *= tl.where(step == 0, tl.max(sums), 1.0)  # only now is the whole mass known
    reached = (sums >= goal) & (sums > 0)  # so that even a goal of 0 keeps the best
    digit = tl.max(tl.where(reached, digits, 0))
    above = tl.max(tl.where(digits > digit, sums, 0.0))
    return low + (digit.to(tl.int64) << (28 - 4 * step)), goal - above


@triton.jit
def _weights(x, chunks, temperature, searches, width):
    """Probabilities as shares of the best one, or 0 below the cutoff of a finished search."""
    cutoff = -INF
    for index in tl.static_range(len(searches)):
        key = _narrow(searches[index], STEPS - 1, width, False)[0]
        cutoff = tl.maximum(cutoff, _value(key))
    peak = tl.max(_collect(chunks.peaks, width, -INF))
    scale = LOG2_E / tl.clamp(tl.load(temperature + tl.program_id(0)), 1e-37, 1e37)  # no 0 * inf
    return tl.where(x >= cutoff, tl.exp2((x - peak) * scale), 0.0)


@triton.jit
def _land(weights, target):
    """The entry that `target` falls on, and how far into it. Past the end it takes the last."""
    places, ends = tl.arange(0, weights.shape[1])[None, :], tl.cumsum(weights, 1)
    last = tl.max(tl.where(weights > 0, places, 0))
    place = tl.min(tl.where((weights > 0) & (ends > target), places, last))
    return place, target - tl.max(tl.where(places < place, ends, 0.0))


@_kernel
def _find_peaks(logits, stride, width, chunks, DEPENDENT: tl.constexpr):
    row, chunk = tl.program_id(0), tl.program_id(1)
    await_inputs(DEPENDENT)
    x = _read(logits, stride, width, chunk)
    x = tl.where(x == x, x, INF).reshape(CHUNK)  # a maximum would pass over NaN
    peak, place = tl.max(x, 0, return_indices=True)
    tl.store(chunks.peaks + row * CHUNKS + chunk, peak)
    tl.store(chunks.tokens + row * CHUNKS + chunk, chunk * CHUNK + place)


@_kernel
def _search(
    logits,
    stride,
    width,
    chunks,
    temperature,
    searches,
    search,
    limits,
    step,
    BY_MASS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Sum the weight from each of 16 pivots up to the end of the interval that is left."""
    row, chunk = tl.program_id(0), tl.program_id(1)
    await_inputs(DEPENDENT)
    x = _read(logits, stride, width, chunk)
    if step == 0:
        low, limit = tl.full((), -(2**31), tl.int64), tl.load(limits + row).to(tl.float32)
        # No pivot reaches an infinite goal, which leaves the cutoff at the bottom.
        goal = tl.where(limit < 1 if BY_MASS else limit > 0, limit, INF)
    else:
        low, goal = _narrow(search, step - 1, width, BY_MASS)
    spacing, digits = (1 << (28 - 4 * step)).to(tl.int64), tl.arange(0, 16)
    weights = _weights(x, chunks, temperature, searches, width) if BY_MASS else 1.0
    weights = tl.where((x >= _value(low)) & (x < _value(low + 16 * spacing)), weights, 0.0)
    sums = tl.zeros((16,), tl.float32)
    if tl.max(weights) > 0:  # after a few steps most chunks have nothing left
        pivots = _value(low + digits[:, None] * spacing)
        sums = tl.sum((x >= pivots).to(tl.float32) * weights, 1)
    slot = row * STEPS + step
    tl.store(search.sums + (slot * CHUNKS + chunk) * 16 + digits, sums)
    tl.store(search.lows + slot, low, chunk == 0)
    tl.store(search.goals + slot, goal, chunk == 0)


@_kernel
def _weigh(logits, stride, width, chunks, temperature, searches, DEPENDENT: tl.constexpr):
    row, chunk = tl.program_id(0), tl.program_id(1)
    await_inputs(DEPENDENT)
    x = _read(logits, stride, width, chunk)
    mass = tl.sum(_weights(x, chunks, temperature, searches, width))
    tl.store(chunks.masses + row * CHUNKS + chunk, mass)


@_kernel
def _pick(
    logits, stride, width, chunks, temperature, searches, draws, out, DEPENDENT: tl.constexpr
):
    row = tl.program_id(0)
    await_inputs(DEPENDENT)
    peaks = _collect(chunks.peaks, width, -INF)
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, _collect(chunks.tokens, width, width), width))
    if temperature is not None:
        masses = _collect(chunks.masses, width, 0.0)
        chunk, rest = _land(masses, tl.load(draws + row) * tl.sum(masses))
        x = _read(logits, stride, width, chunk)
        place = _land(_weights(x, chunks, temperature, searches, width), rest)[0]
        token = tl.where(tl.load(temperature + row) > 0, chunk * CHUNK + place, token)
    tl.store(out + row, tl.where(tl.abs(peak) < INF, token, -1))


def choose(
    logits: torch.Tensor,
    out: torch.Tensor,
    temperature: torch.Tensor | None = None,
    draws: torch.Tensor | None = None,
    top_k: torch.Tensor | None = None,
    top_p: torch.Tensor | None = None,
) -> None:
    """Write a token for each row of `logits` to `out`, as `generation.choice.choose` does."""
    rows, width = logits.shape
    if width > (widest := CHUNK.value * CHUNKS.value):
        raise ArgumentError(f"expected a vocabulary of at most {widest} tokens, not {width}")
    grid, options = (rows, triton.cdiv(width, CHUNK.value)), dependence(logits.device, True)
    chunks = Chunks(*(like.new_empty(rows, CHUNKS.value) for like in (logits, out, logits)))
    common = logits, logits.stride(0), width, chunks
    searches: tuple[Search, ...] = ()
    with torch.cuda.device_of(logits):
        _find_peaks[grid](*common, **options)
        if temperature is not None:
            assert draws is not None, "sampling needs draws"
            for limits, by_mass in ((top_k, False), (top_p, True)):
                if limits is not None:
                    goals = logits.new_empty(rows, STEPS.value)
                    sums = logits.new_empty(rows, STEPS.value, CHUNKS.value, 16)
                    search = Search(torch.empty_like(goals, dtype=torch.int64), goals, sums)
                    given = *common, temperature, searches, search, limits
                    for step in range(STEPS.value):
                        _search[grid](*given, step, by_mass, **options)
                    searches += (search,)
            _weigh[grid](*common, temperature, searches, **options)
        _pick[(rows,)](*common, temperature, searches, draws, out, **options)
