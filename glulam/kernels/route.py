"""A router's choice of experts, with one program for each token."""

from typing import Any

import torch
import triton
import triton.language as tl

from glulam.graph.ops import experts
from glulam.kernels.operands import await_inputs, dependence

_LOWEST, _LEAST_SUM = tl.constexpr(experts.LOWEST), tl.constexpr(experts.LEAST_SUM)


@triton.jit
def _first_largest(keys, numbers, AXIS: tl.constexpr):
    """The largest of `keys`, and where the first of them stands."""
    largest = tl.max(keys, AXIS, keep_dims=True)
    return largest, numbers == tl.min(
        tl.where(keys == largest, numbers, 2**30), AXIS, keep_dims=True
    )


@triton.jit
def _in_kept_groups(keys, numbers, KEPT: tl.constexpr, BEST: tl.constexpr):
    """For `keys` [groups, experts], whether fewer than KEPT groups are better than each."""
    merits = tl.zeros((keys.shape[0], 1), tl.float32)
    for _ in tl.static_range(BEST):
        largest, place = _first_largest(keys, numbers, 1)
        merits, keys = merits + largest, tl.where(place, -float("inf"), keys)
    group = tl.arange(0, keys.shape[0])
    better = (merits.T > merits) | ((merits.T == merits) & (group[None, :] < group[:, None]))
    return tl.sum(better.to(tl.int32), 1, keep_dims=True) < KEPT


@triton.jit
def _route(
    logits,
    correction,
    shares,
    chosen,
    COUNT: tl.constexpr,
    top_k: tl.constexpr,
    score: tl.constexpr,
    groups: tl.constexpr,
    kept_groups: tl.constexpr,
    best_in_group: tl.constexpr,
    renormalize: tl.constexpr,
    factor: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    size: tl.constexpr = COUNT // groups
    group = tl.arange(0, triton.next_power_of_2(groups))[:, None]
    member = tl.arange(0, triton.next_power_of_2(size))[None, :]
    real, token = (group < groups) & (member < size), tl.program_id(0).to(tl.int64)
    numbers = tl.where(real, group * size + member, COUNT)
    await_inputs(DEPENDENT)
    keys = tl.load(logits + token * COUNT + numbers, real, -float("inf")).to(tl.float32)
    if score == "softmax":
        scores = tl.exp(keys - tl.max(keys))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(keys)
    corrected = scores if correction is None else scores + tl.load(correction + numbers, real, 0.0)
    spoiled = tl.max((corrected != corrected).to(tl.int32)) > 0
    if correction is not None or groups > 1:
        keys = corrected
    keys = tl.where(real, tl.where(keys > _LOWEST, keys, _LOWEST), -float("inf"))
    if kept_groups < groups:
        kept = _in_kept_groups(keys, numbers, kept_groups, best_in_group)
        keys = tl.where(kept, keys, tl.minimum(keys, _LOWEST))
    bits, numbers = (keys + 0.0).to(tl.int32, bitcast=True).ravel(), numbers.ravel()
    keys = bits ^ (bits >> 31 & 0x7FFFFFFF)  # in the same order, and reduced in one instruction
    slot = tl.arange(0, triton.next_power_of_2(top_k))
    own_experts = tl.zeros(slot.shape, tl.int32)
    for turn in range(top_k):
        best = tl.min(tl.where(keys == tl.max(keys), numbers, COUNT))
        own_experts = tl.where(slot == turn, best, own_experts)
        keys = tl.where(numbers == best, -(2**31), keys)
    places = own_experts // size * member.shape[1] + own_experts % size
    own_shares = tl.where(slot < top_k, tl.gather(scores.ravel(), places, 0), 0.0)
    if renormalize:
        own_shares /= tl.sum(own_shares) + _LEAST_SUM
    own_shares = tl.where(spoiled, float("nan"), own_shares * factor)
    tl.store(shares + token * top_k + slot, own_shares, slot < top_k)
    tl.store(chosen + token * top_k + slot, own_experts, slot < top_k)


def route(
    logits: torch.Tensor, correction: torch.Tensor | None, **attrs: Any
) -> list[torch.Tensor]:
    """The op of that name."""
    shape, count = (*logits.shape[:-1], attrs["top_k"]), logits.shape[-1]
    results = [logits.new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.int32)]
    if logits.numel():
        operands = (x if x is None else x.contiguous() for x in (logits, correction))
        options = attrs | dependence(logits.device, True) | {"num_warps": 1 if count <= 512 else 4}
        _route[logits.numel() // count,](*operands, *results, count, **options)
    return results
