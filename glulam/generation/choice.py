"""Choosing the next token from logits in plain torch, as the reference for `kernels/choose.py`."""

import math

import torch

_UNIT = 2.0**40
"""The best token's weight. Weights are integers, since a GPU's running sum of floats varies from
run to run. Eight million of them fit in 63 bits."""


def choose(
    logits: torch.Tensor,
    out: torch.Tensor,
    temperature: torch.Tensor | None = None,
    draws: torch.Tensor | None = None,
    top_k: torch.Tensor | None = None,
    top_p: torch.Tensor | None = None,
) -> None:
    """Write a token for each row of float32 `logits` to `out`, with no wait for the host.

    Each setting has an entry for each row. A row with no temperature, or 0, takes the first of its
    largest logits. Any other keeps the logits that reach its `top_k`-th largest, and of those the
    ones whose betters hold less than `top_p` of the mass; 0 and 1 turn these off. Its draw, in
    [0, 1), then falls on one of the kept tokens, laid end to end in the vocabulary's order.

    A row with NaN or +inf, or with only -inf, gives -1.
    """
    peak, token = logits.max(1, keepdim=True)
    if temperature is not None:
        assert draws is not None, "sampling needs draws"
        temperature = temperature[:, None]
        weights = _weights(logits, peak, temperature)
        if top_k is not None or top_p is not None:
            weights *= logits >= _cutoff(logits, weights, top_k, top_p)
        ends = weights.cumsum(1)
        target = (draws[:, None].double() * ends[:, -1:]).long()
        token = torch.where(temperature > 0, torch.searchsorted(ends, target, right=True), token)
    out.copy_(token.masked_fill(~peak.isfinite(), -1)[:, 0])


def _weights(logits: torch.Tensor, peak: torch.Tensor, temperature: torch.Tensor) -> torch.Tensor:
    """Rounded up, so that no possible token is lost. Only rows that do not sample meet a NaN."""
    return (logits - peak).div_(temperature).exp_().nan_to_num_(0, 0).mul_(_UNIT).ceil_().long()


def _cutoff(
    logits: torch.Tensor,
    weights: torch.Tensor,
    top_k: torch.Tensor | None,
    top_p: torch.Tensor | None,
) -> torch.Tensor:
    """The least logit that each row keeps."""
    ranked, order = logits.sort(1, descending=True)
    cutoff = torch.full_like(ranked[:, :1], -math.inf)
    if top_k is not None:
        place = top_k.masked_fill(top_k <= 0, logits.shape[1]).clamp(max=logits.shape[1]) - 1
        cutoff = ranked.gather(1, place[:, None].long())
    if top_p is not None:
        masses = (weights.gather(1, order) * (ranked >= cutoff)).cumsum(1)
        goal = (top_p[:, None].double() * masses[:, -1:]).ceil().long()
        place = torch.searchsorted(masses, goal.minimum(masses[:, -1:]))
        cutoff = torch.where(top_p[:, None] < 1, ranked.gather(1, place), cutoff)
    return cutoff
