"""The sizes of a `Cache`, and its contents under calibration."""

import pytest

from glulam.errors import ArgumentError
from glulam.layers import Cache


@pytest.mark.parametrize("batch", [-1, 1.5, "1", 10**9])
def test_a_size_is_a_whole_number(batch):
    with pytest.raises(ArgumentError, match="batch must be a positive integer"):
        Cache(batch, 1, 1, 1)
    assert Cache(2.0, 1, 3, 4).contents.shape == (2, 1, 3, 4)


def test_a_cache_that_no_machine_holds_is_refused():
    with pytest.raises(ArgumentError, match=r"above 2\*\*36 values"):
        Cache(10**6, 10**6, 10**6, 8)
