"""The convolutions and the small layers, against torch's."""

import pytest
import torch
from support.cases import MODES, assert_same, check
from torch import nn

from glulam.errors import ArgumentError
from glulam.layers.activation import Mish
from glulam.layers.cast import Cast
from glulam.layers.conv import Conv1d, Conv2d, ConvTranspose2d
from glulam.layers.pooling import AvgPool2d


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_a_stack_of_image_layers_gives_torchs_result(mode, dtype):
    torch.manual_seed(0)
    conv, pool, back = (
        (4, 6, (3, 2), 1, (2, 1), 1, 2, False, "reflect"),
        (2, 2, 1),
        (6, 4, 3, 2, 1, 1),
    )
    ours = nn.Sequential(Conv2d(*conv), Mish(), AvgPool2d(*pool), ConvTranspose2d(*back))
    theirs = nn.Sequential(
        nn.Conv2d(*conv), nn.Mish(), nn.AvgPool2d(*pool), nn.ConvTranspose2d(*back)
    )
    ours.to(getattr(torch, dtype)).load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    check(ours, lambda x: theirs(x.float()).to(x.dtype), mode, dtype, ((2, 4, 5, 6), (1, 4, 8, 7)))


@pytest.mark.parametrize("padding_mode", ["zeros", "replicate", "circular"])
def test_conv1d_has_a_fourth_axis_and_loads_torchs_weight(padding_mode):
    ours, theirs = (cls(4, 6, 3, 2, 2, 2, 2, True, padding_mode) for cls in (Conv1d, nn.Conv1d))
    ours.load_state_dict(theirs.state_dict())
    assert ours.weight.shape == (6, 2, 3, 1)
    check(ours, theirs, "torch", "float32", ((2, 4, 5), (1, 4, 8)))


def test_an_output_size_sets_the_output_padding():
    ours, theirs = (cls(2, 3, 3, 3, 1) for cls in (ConvTranspose2d, nn.ConvTranspose2d))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(1, 2, 4, 4)
    assert_same(ours(x, (12, 11)), theirs(x, (12, 11)))


def test_a_cast():
    assert_same(Cast("int32")(torch.tensor([-2.5])), torch.tensor([-2]).int())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Conv2d(4, 6, 3, groups=4), "groups=4 must divide"),
        (lambda: Conv2d(4, 6, 3, padding="same"), "padding must be an integer"),
        (lambda: ConvTranspose2d(4, 6, 3, padding_mode="reflect"), "unknown padding_mode"),
        (lambda: Conv1d(4, 6, 3)(torch.ones(1, 5, 9)), "Conv1d: .* needs 4 channels"),
        (lambda: Conv2d(4, 6, 3)(torch.ones(4, 9, 9).half()), "one float dtype"),
    ],
)
def test_a_mistake_is_refused(mistake, message):
    with pytest.raises(ArgumentError, match=message):
        mistake()
