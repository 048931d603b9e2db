"""Each family's logits against transformers' own."""

import pytest
import torch
from support.families import LIMIT, VARIANTS, family_model, their_logits, token_ids

import glulam


def assert_matches(ours, theirs, ids=None):
    ids = token_ids() if ids is None else ids
    torch.testing.assert_close(ours(ids), their_logits(theirs, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_model_matches_transformers(variant, tmp_path):
    theirs = family_model(variant)
    theirs.save_pretrained(tmp_path)
    ours = glulam.load_model(tmp_path)
    assert ours.config.model_type == theirs.config.model_type
    assert not any(layer.training for layer in ours.modules())
    for length in (1, LIMIT, LIMIT + 1, 3 * LIMIT):
        assert_matches(ours, theirs, token_ids(length=length))

    ids = token_ids(4)
    real = [slice(None), slice(7, None), slice(None, -3), slice(-4, None)]
    mask = torch.zeros_like(ids)
    for row, cut in enumerate(real):
        mask[row, cut] = 1
    padded = ours(ids, attention_mask=mask)
    for row, cut in enumerate(real):
        alone = their_logits(theirs, ids[row, cut][None])[0]
        torch.testing.assert_close(padded[row, cut], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_in_memory_matches_transformers(variant):
    theirs = family_model(variant)
    assert_matches(glulam.load_model(theirs), theirs)
