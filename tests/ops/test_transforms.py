"""`glulam.ops` under `torch.func` and forward-mode autograd."""

from functools import partial

import pytest
import torch
from support.activations import NAMES, forward
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacrev, jvp, vmap

from glulam import ops
from glulam.errors import ArgumentError


def summed(function):
    return lambda x: function(x).sum()


def tangent(function, x):
    return jvp(function, (x,), (x.cos(),))[1]


def dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "grad": lambda function, x: grad(summed(function))(x),
    "vmap": lambda function, x: vmap(function, in_dims=1)(x.T),
    "vmap of grad": lambda function, x: vmap(grad(summed(function)))(x),
    "jacrev": lambda function, x: jacrev(function)(x),
    "hessian": lambda function, x: hessian(summed(function))(x),
    "jvp": tangent,
    "dual": dual_tangent,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_gives_what_it_gives_for_torchs_own(path, transform):
    x = path.randn(3, 8, size=3.0)
    for name in NAMES:
        expected = transform(partial(forward, name), x.double())
        for function in (ops.ACTIVATION_FWD[name], ops.Activation(name)):
            torch.testing.assert_close(transform(function, x), expected.float())


def test_a_backward_and_a_scale_have_gradients(path):
    x, scale = path.randn(3, 8), path.randn(3, 1)
    second = grad(summed(grad(summed(torch.nn.functional.silu))))(x)
    torch.testing.assert_close(grad(summed(lambda x: ops.silu_bwd(x, x * 0 + 1)))(x), second)
    of_scale = grad(summed(lambda scale: ops.dequant_dynamic(x, scale, 2.0)))(scale)
    torch.testing.assert_close(of_scale, 2 * x.sum(1, keepdim=True))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("format", ["fp8", "fp8_rowwise", "int8", "fp8_block"])
def test_vmap_quantizes_each_sample(device, format):
    def scale(x):
        return ops.activate_and_quantize(x, "relu", format).scale

    x = torch.randn(2, 3, 128, device=device)
    torch.testing.assert_close(vmap(scale)(x), torch.stack([scale(sample) for sample in x]))


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        *[(name, {"output_format": "fp8"}) for name in ("grad", "vmap", "jvp")],
        ("grad", {"gradient_format": "fp8"}),
        ("jacrev", {"cache_quantized_input": True}),
    ],
)
def test_a_quantizing_module_is_refused(transform, options):
    with pytest.raises(ArgumentError, match=r"torch\.func cannot follow swiglu"):
        TRANSFORMS[transform](ops.SwiGLU(**options), torch.randn(3, 8))


@pytest.mark.parametrize("name", ["grad", "vmap", "jvp"])
def test_a_compiled_transform_is_right_or_refused(name):
    x, transform = torch.randn(3, 8), TRANSFORMS[name]
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="leave out fullgraph"):
        torch.compile(transform, backend="aot_eager", fullgraph=True)(ops.silu, x)
    actual = torch.compile(transform, backend="aot_eager")(ops.silu, x)
    torch.testing.assert_close(actual, transform(torch.nn.functional.silu, x))
