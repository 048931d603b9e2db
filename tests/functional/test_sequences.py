"""Embeddings, masks, ALiBi and the last token, against torch and transformers."""

import math

import numpy as np
import pytest
import torch
from support.backends import GPU
from support.cases import check
from transformers.models.mpt.modeling_mpt import build_mpt_alibi_tensor

from glulam import functional as F
from glulam.errors import ArgumentError

TABLE = torch.arange(12.0).view(4, 3)
MODES = ["eager", "torch"]
MODES += [pytest.param(mode, marks=[pytest.mark.gpu] * GPU) for mode in ("triton", "tensorrt")]


def ours(x):
    mask, slopes = F.cast(F.select(x, 2, 0) > 0, "int32"), F.generate_alibi_slopes(2)
    return [
        F.embedding(mask * 3, TABLE),
        F.expand_mask(mask),
        F.expand_mask(mask, F.shape(x, 0)),
        F.gather_last_token_logits(x, F.select(mask, 1, 0) + 1, False),
        F.gather_last_token_logits(x, F.select(mask, 1, 0) + 4, True),
        F.generate_alibi_biases(slopes, F.shape(x, 1)),
    ]


def theirs(x):
    (batch, length, _), mask = x.shape, (x[..., 0] > 0).long()
    added = torch.zeros(batch, length).masked_fill(mask == 0, -math.inf)[:, None, None]
    return [
        TABLE[mask * 3],
        added.expand(-1, -1, length, -1),
        added.expand(-1, -1, batch, -1),
        x[torch.arange(batch), mask[:, 0]],
        x.flatten(0, 1)[mask[:, 0] + 3],
        torch.tensor([2**-4, 2**-8]).view(1, 2, 1, 1) * torch.arange(length),
    ]


@pytest.mark.parametrize("mode", MODES)
def test_each_function_gives_torchs_result(mode):
    check(ours, theirs, mode, "float32", [(5, 4, 6), (3, 2, 6)])


@pytest.mark.parametrize(("heads", "most"), [(1, 8), (8, 8), (12, 8), (6, 16)])
def test_the_slopes_are_those_of_transformers(heads, most):
    slopes = F.generate_alibi_slopes(heads, alibi_bias_max=most)
    expected = -build_mpt_alibi_tensor(heads, 2, most)[:, 0, 0] if heads > 1 else [2**-8]
    assert (slopes.shape, slopes.dtype) == ((1, heads, 1, 1), np.float32)
    assert np.allclose(slopes.flatten(), expected)


def test_a_rank_gets_its_own_slopes_in_both_orders_of_arguments():
    expected = 0.5 * F.generate_alibi_slopes(12)[:, 8:]
    assert np.array_equal(F.generate_alibi_slopes(12, 3, 2, 0.5), expected)
    older = F.generate_alibi_slopes(12, "float16", 3, 2, 0.5)
    assert torch.equal(older, torch.tensor(expected).half())


def test_without_ids_all_tokens_are_kept():
    assert F.gather_last_token_logits(TABLE, None, False) is TABLE


IDS = torch.tensor([1, 7])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.embedding(IDS, TABLE), "index 7 is outside an axis of length 4"),
        (lambda: F.embedding(-IDS, TABLE, 2, [0, 1], 0, 1), "index -1 is outside"),
        (lambda: F.embedding(IDS, TABLE, 2, [0, 1], 0, 0, num_embeddings=7), "of length 7"),
        (lambda: F.embedding(IDS, TABLE, 2, [0, 1]), "tp_rank"),
        (lambda: F.embedding(IDS, TABLE, 2), "tp_group"),
        (lambda: F.embedding(IDS, TABLE, sharding_dim=2), "sharding_dim"),
        (lambda: F.embedding(IDS, TABLE, 1, None, 0, 0, torch.ones(4)), "per_token_scale"),
        (lambda: F.embedding(IDS, TABLE, padding=TABLE), "padding"),
        (lambda: F.expand_mask(IDS), r"\[batch, keys\]"),
        (lambda: F.gather_last_token_logits(TABLE[None], IDS[:1] - 1, False), "index -1"),
        (lambda: F.generate_alibi_slopes(3, 2), "equal shares"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
