"""The norm layers against torch's, in both of TensorRT-LLM's orders of arguments."""

import numpy as np
import pytest
import torch
from support.cases import MODES, check

from glulam.errors import ArgumentError
from glulam.functional import rms_norm
from glulam.layers import GroupNorm, LayerNorm, RmsNorm

PAIRS = {
    "layer": (lambda: LayerNorm((4, 6), 0.1), lambda: torch.nn.LayerNorm((4, 6), 0.1)),
    "no bias": (lambda: LayerNorm(6, bias=False), lambda: torch.nn.LayerNorm(6, bias=False)),
    "rms": (lambda: RmsNorm(6, 1, 0.1), lambda: torch.nn.RMSNorm(6, 0.1)),
    "group": (lambda: GroupNorm(2, 4), lambda: torch.nn.GroupNorm(2, 4)),
}


@pytest.mark.parametrize(("mode", "dtype"), MODES)
@pytest.mark.parametrize("pair", PAIRS)
def test_a_norm_gives_torchs_result(pair, mode, dtype):
    ours, theirs = (make().to(getattr(torch, dtype)) for make in PAIRS[pair])
    for parameter in theirs.parameters():
        parameter.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    check(ours, lambda x: theirs.float()(x.float()).to(x.dtype), mode, dtype)


def test_the_older_order_of_arguments_is_told_by_its_types():
    rms, layer = RmsNorm(6, 0.5, True, "float16"), LayerNorm(6, 0.5, True, "bfloat16")
    assert (rms.num_groups, rms.eps, rms.weight.dtype) == (1, 0.5, torch.float16)
    assert layer.bias.dtype == torch.bfloat16


def test_rms_norm_drops_no_argument_in_either_order():
    x, weight = torch.tensor([3e-4, -3e-4, 5e-3, 5e-3]), torch.full((4,), 3.0)
    assert torch.allclose(rms_norm(x, 4, weight, 0), torch.rms_norm(x, [4], weight, 0.0))
    assert torch.equal(rms_norm(x, 4, None, weight=weight), rms_norm(x, 4, 1, weight))
    assert torch.equal(rms_norm(x, 4, np.int64(2)), rms_norm(x, 4, 2))
    with pytest.raises(ArgumentError, match="two weights"):
        rms_norm(x, 4, weight, weight)


def test_each_group_of_an_rms_norm_has_its_own_mean():
    x = torch.tensor([3.0, -3, 50, 50])
    assert torch.allclose(RmsNorm(4, 2)(x), x.sign())


def test_a_wrong_width_names_the_layer():
    with pytest.raises(ArgumentError, match=r"LayerNorm: a norm over \[6\] cannot take"):
        LayerNorm(6)(torch.ones(2, 5))
