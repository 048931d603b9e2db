"""Blocks of experts, and their result in float64, one token and one expert at a time."""

from types import SimpleNamespace

import torch

from glulam.layers import MOE, MoeConfig, Routing, SharedMoE
from support import oracle


def block(experts=5, top_k=2, hidden=48, inner=40, act="swiglu", shared=0, routing=None, **options):
    """A seeded block whose router has strong opinions."""
    torch.manual_seed(0)
    config = MoeConfig(experts, shared, top_k, routing=routing or Routing(renormalize=True))
    made = (SharedMoE if shared else MOE)(config, hidden, inner, act, **options)
    made.router.weight.value = torch.randn(experts, hidden) / 4
    if made.router.correction_bias is not None:
        made.router.correction_bias.value = torch.randn(experts) / 4
    return made.requires_grad_(False)


def choose(logits, top_k, routing, correction=None):
    """One token's shares, by expert."""
    scores = logits.softmax(0) if routing.score == "softmax" else logits.sigmoid()
    keys = (scores if correction is None else scores + correction).tolist()
    size = len(keys) // routing.groups
    runs = [range(first, first + size) for first in range(0, len(keys), size)]
    runs.sort(key=lambda run: -sum(sorted(keys[e] for e in run)[-routing.best_in_group :]))
    eligible = [e for run in runs[: routing.kept_groups] for e in run]
    chosen = sorted(eligible, key=lambda e: -keys[e])[:top_k]
    total = sum(scores[e] for e in chosen) if routing.renormalize else 1
    return {e: routing.factor * scores[e] / total for e in chosen}


def _one(stack, expert):
    parts = {name: x.detach()[expert] for name, x in stack.named_parameters()}
    return SimpleNamespace(**{"bias": None, **parts}, scheme=stack.scheme)


def reference(moe, x, quantized=None, **layout):
    rows, results = x.reshape(-1, x.shape[-1]).double(), []
    logits = oracle.linear(moe.router, rows)
    for row, own in zip(rows, logits, strict=True):
        total = torch.zeros_like(row)
        for e, share in choose(own, moe.top_k, moe.routing, moe.router.correction_bias).items():

            def step(name, values, e=e):
                coded = quantized and _one(getattr(quantized, name), e)
                return oracle.linear(_one(getattr(moe, name), e), values, coded)

            before, after = (share, 1) if moe.routing.scales_input else (1, share)
            inner = step("fc", before * row)
            inner = oracle.activate(moe.hidden_act, inner, **layout, **moe.act_params)
            total += after * step("proj", inner)
        results.append(total)
    y = torch.stack(results)
    if isinstance(moe, SharedMoE):
        shared = oracle.mlp(
            moe.shared_expert, rows, quantized and quantized.shared_expert, **layout
        )
        gate = moe.shared_expert_gate
        y += shared if gate is None else shared * oracle.linear(gate, rows).sigmoid()
    return y.view(x.shape)
