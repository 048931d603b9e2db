"""The sizes of a `Cache`, and its contents under calibration."""

import pytest
import torch

import glulam
from glulam.errors import ArgumentError
from glulam.layers import Cache, ColumnLinear


@pytest.mark.parametrize("batch", [-1, 1.5, "1", 10**9])
def test_a_size_is_a_whole_number(batch):
    with pytest.raises(ArgumentError, match="batch must be a positive integer"):
        Cache(batch, 1, 1, 1)
    assert Cache(2.0, 1, 3, 4).contents.shape == (2, 1, 3, 4)


def test_a_cache_that_no_machine_holds_is_refused():
    with pytest.raises(ArgumentError, match=r"above 2\*\*36 values"):
        Cache(10**6, 10**6, 10**6, 8)


def test_calibration_reads_a_cache_and_leaves_it_as_it_was():
    class Remembering(glulam.Module):
        def __init__(self):
            super().__init__()
            self.cache, self.linear = Cache(1, 1, 4, 8), ColumnLinear(8, 8)

        def forward(self, x, starts):
            return self.linear(self.cache(x, starts))

    model, x, starts = Remembering(), torch.ones(1, 1, 2, 8), torch.zeros(1).int()
    model(448 * x, starts)
    contents, before = model.cache.contents, model.cache.contents.clone()
    result = glulam.quantize_model(model, "fp8", [(x, starts + 2)])
    assert result.linear.activation_scaling_factor.item() == 1
    assert model.cache.contents is contents
    assert torch.equal(contents, before) and torch.equal(result.cache.contents, before)
