"""A tokenizer for the small models."""

import pytest


def save_tokenizer(folder):
    """One token for each small letter, and one for all else."""
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    letters = {letter: index for index, letter in enumerate("?abcdefghijklmnopqrstuvwxyz")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
