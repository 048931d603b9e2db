"""Calibrating on a tokenizer's output, which has padding, and an encoder with a decoder."""

import pytest
import torch
from support.models import small_model

import glulam
from glulam.checkpoint import accelerate

LONG, SHORT = [5, 9, 33, 8, 21, 7], [12, 40]


def padded(*rows, prefix=""):
    """As a tokenizer gives them. The rows end in different paddings, none of them real tokens."""
    ids = torch.tensor([[*row, *range(41 + len(row), 63)] for row in rows])
    mask = torch.tensor([[1] * len(row) + [0] * (22 - len(row)) for row in rows])
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": mask}


def scales(model):
    return {name: x for name, x in model.state_dict().items() if "activation_scaling" in name}


def calibrated(family, batches):
    return scales(accelerate(small_model(family), "fp8", batches))


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
def test_padding_does_not_change_a_scale(family):
    expected = calibrated(family, [torch.tensor([LONG]), torch.tensor([SHORT])])
    assert len(expected) >= 4
    torch.testing.assert_close(calibrated(family, padded(LONG, SHORT)), expected)


def test_the_decoder_goes_by_its_own_mask():
    source, target = torch.tensor([SHORT]), torch.tensor([LONG])
    expected = calibrated("t5", {"input_ids": source, "decoder_input_ids": target})
    both = padded(SHORT) | padded(LONG, prefix="decoder_")
    torch.testing.assert_close(calibrated("t5", both), expected)
    torch.testing.assert_close(calibrated("t5", [tuple(both.values())]), expected)
    del both["decoder_attention_mask"]
    expected = calibrated(
        "t5", {"input_ids": source, "decoder_input_ids": both["decoder_input_ids"]}
    )
    torch.testing.assert_close(calibrated("t5", both), expected)


def test_a_decoder_that_is_given_nothing_reads_its_start_token_and_the_text():
    ids = torch.tensor([LONG])
    expected = calibrated("t5", {"input_ids": ids, "decoder_input_ids": torch.tensor([[0, *LONG]])})
    torch.testing.assert_close(calibrated("t5", ids), expected)
    later = glulam.quantize_model(accelerate(small_model("t5")), "fp8", ids)
    torch.testing.assert_close(scales(later), expected)
