"""Convolutions, pooling, resizing and einsum, each beside the same thing in torch."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.cases import MODES, assert_same, check
from support.launches import Function

import glulam
from glulam.errors import ArgumentError
from glulam.functional import flatten, images, select, shape
from glulam.functional.products import einsum, outer

SHAPES = (2, 4, 7, 6), (3, 4, 26, 9)
WEIGHT = (torch.arange(4 * 2 * 3 * 2.0) % 7 - 3).view(4, 2, 3, 2) / 8
BIAS = torch.arange(4.0) / 4


def convolutions(f, x):
    weight, bias = WEIGHT.to(x.dtype), BIAS.to(x.dtype)
    return [
        f.conv2d(x, weight, bias, (2, 1), (1, 2), (1, 2), 2),
        f.conv1d(flatten(x, 2), weight[..., 0], bias, 2, 3, 2, 2),
        f.conv_transpose2d(x, weight, bias, (2, 3), (1, 0), (1, 2), dilation=(2, 1), groups=2),
    ]


def pools(f, x):
    large = x * 0 + 30000  # whose sums float16 cannot hold
    return [
        f.avg_pool2d(large, 2),
        f.avg_pool2d(x, (3, 2), (2, 3), (1, 1), True),
        f.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    ]


def resized(f, x):
    return [
        f.interpolate(x, (22, 15)),
        f.interpolate(x, scale_factor=(1.5, 0.5), mode="nearest-exact"),
        f.interpolate(x, (2 * x.shape[3], 4), mode="bilinear", align_corners=True),
        f.interpolate(x, scale_factor=1.7, mode="bicubic"),
    ]


def sums(einsum, x):
    return [
        einsum("bcqd,bckd->bqk", [x, x]),
        einsum("...ii", [einsum("bcid,bcjd->bcij", [x, x])]),
        einsum("b...,b...->b", [x, x]),
    ]


CASES = {
    "convolutions": (convolutions, images, F),
    "pools": (pools, images, F),
    "resizing": (resized, images, F),
    "einsum": (sums, einsum, torch.einsum),
}


@pytest.mark.parametrize(("mode", "dtype"), MODES)
@pytest.mark.parametrize("case", CASES)
def test_a_function_gives_torchs_result(case, mode, dtype):
    function, ours, theirs = CASES[case]
    check(
        lambda x: function(ours, x),
        lambda x: [y.to(x.dtype) for y in function(theirs, x.float())],
        mode,
        dtype,
        SHAPES,
    )


def test_other_forms_of_a_convolution():
    x = torch.randn(2, 5, 6)
    uneven = images.conv2d(x, WEIGHT, padding=(1, 2), post_padding=(3, 0))
    assert_same(uneven, F.conv2d(F.pad(x, (2, 0, 1, 3)), WEIGHT))
    assert_same(images.conv1d(x[:, 0], WEIGHT[..., :1]), F.conv1d(x[:, 0], WEIGHT[..., 0]))
    x, options = torch.randn(4, 3, 3), {"padding": 2, "output_padding": 2, "dilation": 3}
    assert_same(*(f.conv_transpose2d(x, WEIGHT, **options) for f in (images, F)))


def test_every_small_window_pools_as_torchs():
    x, both = torch.randn(2, 7, 8), (False, True)
    for size, step, padding, *flags in itertools.product(
        range(1, 6), range(1, 6), range(3), both, both
    ):
        if 2 * padding <= size:
            assert_same(*(f.avg_pool2d(x, size, step, padding, *flags) for f in (images, F)))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_entry_is_the_one_that_torch_rounds_to(mode):
    for old, new in itertools.product(range(1, 48, 3), range(1, 48)):
        x = torch.arange(float(old))[None, None]
        assert torch.equal(*(f.interpolate(x, new, mode=mode) for f in (images, F)))


@pytest.mark.parametrize(
    ("mode", "axes"), [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]
)
def test_each_smooth_mode_resizes_as_torchs(mode, axes):
    x = torch.randn(2, 2, *(5, 7, 3)[:axes], dtype=torch.float64)
    targets = [{"size": n} for n in (1, 4, 11)] + [
        {"scale_factor": factor, "recompute_scale_factor": again}
        for factor in (0.7, 1.1, 2.3)
        for again in (False, True)
    ]
    for target, corners in itertools.product(targets, (False, True)):
        options = {"mode": mode, "align_corners": corners, **target}
        assert_same(*(f.interpolate(x, **options) for f in (images, F)))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("bA, a", [(2, 3), (4,)]),
        ("iji->j", [(3, 2, 3)]),
        ("iii,i->i", [(3, 3, 3), (3,)]),
        ("i...j,...j->...i", [(2, 5, 1, 3), (4, 3)]),
        ("...i->i", [(2, 3, 4)]),
        ("ij,ij->", [(1, 3), (2, 3)]),
        ("ijk,jl->i", [(2, 3, 4), (3, 5)]),
        (",i", [(), (3,)]),
    ],
)
def test_an_einsum_gives_torchs_result(equation, shapes, dtype):
    inputs = [(4 * torch.randn(each)).to(dtype) for each in shapes]
    assert_same(einsum(equation, inputs), torch.einsum(equation, inputs))


def test_an_outer_product():
    assert_same(outer(BIAS, WEIGHT.flatten()), torch.outer(BIAS, WEIGHT.flatten()))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: images.conv2d(x, WEIGHT), "needs 2 channels"),
        (lambda x: images.conv2d(x, WEIGHT, stride=(1, 1, 1)), "stride must be one number"),
        (lambda x: images.conv1d(select(x, 1, 0), WEIGHT), "conv1d needs"),
        (lambda x: images.conv_transpose2d(x, WEIGHT, output_padding=1), "below the stride"),
        (lambda x: images.avg_pool2d(x, 3, padding=2), "at most half"),
        (lambda x: images.interpolate(x, 3, mode="area"), "unknown interpolation mode 'area'"),
        (lambda x: images.interpolate(x, 3, mode="bilinear", antialias=True), "no antialias"),
        (lambda x: images.interpolate(x, 3, mode="linear"), "cannot resize the shape"),
        (lambda x: images.interpolate(x, 3, align_corners=True), "no corners"),
        (lambda x: images.interpolate(x, shape(x)), "one number or as many"),
        (lambda x: images.interpolate(x), "either size or scale_factor"),
        (lambda x: images.interpolate(x, scale_factor=0.7), "give size instead"),
        (lambda x: einsum("abc->a", [x]), "is no einsum of"),
        (lambda x: einsum("abcd->aa", [x]), "is no einsum of"),
        (lambda x: einsum("abcd,adcb", [x, x]), "is no einsum of"),
        (lambda x: outer(x, BIAS), "two vectors"),
    ],
)
def test_a_mistake_is_refused_as_it_is_recorded(function, message):
    rows = {2: torch.export.Dim("rows", min=4, max=99)}
    with pytest.raises(ArgumentError, match=message):
        glulam.build(
            Function(function),
            backend="torch",
            example=(torch.randn(SHAPES[0]),),
            dynamic_shapes=(rows,),
        )


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_a_scaled_convolution_without_a_bias_before_another(mode, dtype):
    def twice(f, x):
        y = (f.conv2d(x.float(), WEIGHT, None, 2, 1, groups=2) / 4).to(x.dtype)
        return f.conv2d(y, WEIGHT.to(x.dtype), None, 1, 1, groups=2) * 0.5

    check(lambda x: twice(images, x), lambda x: twice(F, x), mode, dtype, SHAPES)


@pytest.mark.parametrize(("mode", "dtype"), MODES)
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_several_convolutions_of_one_input(groups, mode, dtype):
    def three(f, x):
        weight = WEIGHT.repeat(1, 2, 1, 1)[:, : 4 // groups].to(x.dtype)
        return [
            f.conv2d(x, weight[:, :, :2], None, 2, groups=groups),
            f.conv2d(x, weight, None, (2, 3), 1, groups=groups),
            f.conv2d(x, weight.flip(0), None, 2, 1, groups=groups),
        ]

    check(lambda x: three(images, x), lambda x: three(F, x), mode, dtype, SHAPES)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(
    ("stride", "padding", "dilation"),
    [((1, 1), (0, 0), (1, 1)), ((2, 3), (1, 2), (1, 2)), ((3, 1), (4, 0), (2, 1))],
)
def test_a_convolution_made_of_other_ops_is_torchs(stride, padding, dilation, groups, transposed):
    weight = WEIGHT.repeat(1, 2, 1, 1)[:, : 4 // groups] + torch.arange(4 // groups)[:, None, None]
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    theirs = F.conv_transpose2d if transposed else F.conv2d
    check(
        lambda x: images.convolve_by_matmul(x, weight, BIAS, **geometry, transposed=transposed),
        lambda x: theirs(x, weight, BIAS, **geometry),
        "torch",
        "float32",
        SHAPES,
    )
