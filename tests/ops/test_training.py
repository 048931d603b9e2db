import weakref

import pytest
import torch
from support.activations import FORMATS, NAMES, assert_quantized, assert_rounded, backward, forward
from torch.utils.checkpoint import checkpoint

from glulam import ops
from glulam.dtypes import FP8
from glulam.layers import MLP, GatedMLP

CLASSES = ["GELU", "SiLU", "ReLU", "QGELU", "SReLU", "GLU", "SwiGLU", "GEGLU", "ReGLU", "SReGLU"]
CLASSES += ["QGEGLU", "ClampedSwiGLU"]


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 256, device=device).requires_grad_()


@pytest.fixture
def dy(device):
    return torch.randn(2, 3, 128, device=device)


def saved_by(module, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        module(x)
    return saved


@pytest.mark.parametrize(("kind", "name"), list(zip(CLASSES, NAMES, strict=True)))
def test_modules_and_functions_have_gradients(device, kind, name):
    x = torch.randn(2, 352, device=device).requires_grad_()
    for function in (getattr(ops, kind)(), getattr(ops, name)):
        y = function(x)
        dy = torch.randn_like(y)
        assert_rounded(y, forward(name, x))
        assert_rounded(torch.autograd.grad(y, x, dy)[0], backward(name, x, dy))


def test_a_module_keeps_its_layout_and_parameters(x, dy):
    module = ops.ClampedSwiGLU(glu_interleave_size=32, limit=0.5)
    module(x).backward(dy)
    assert_rounded(x.grad, backward("clamped_swiglu", x, dy, glu_interleave_size=32, limit=0.5))
    assert repr(module) == "ClampedSwiGLU(clamped_swiglu, limit=0.5, glu_interleave_size=32)"


def test_first_and_second_derivatives_agree_with_differences(device):
    x = torch.randn(2, 4, dtype=torch.float64, device=device).requires_grad_()
    assert torch.autograd.gradcheck(ops.geglu, x)
    assert torch.autograd.gradgradcheck(lambda x: ops.geglu(x).square(), x)


def test_a_cached_input_takes_half_of_bfloat16s_memory(x):
    x = x.bfloat16()
    assert sum(t.nbytes for t in saved_by(ops.SwiGLU(), x)) == x.nbytes
    codes, scale = saved_by(ops.SwiGLU(cache_quantized_input=True), x)
    assert (codes.dtype, codes.nbytes, scale.nbytes) == (FP8, x.nbytes // 2, 4)


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_a_cached_input_is_scaled_by_its_own_maximum(x, dy, size):
    module, x = ops.SwiGLU(cache_quantized_input=True), x * size
    codes, scale = saved_by(module, x)
    assert codes.float().abs().max() == 448
    assert scale.item() == pytest.approx(x.abs().max().item() / 448)
    y = module(x)
    assert torch.equal(y, ops.swiglu(x))
    exact = backward("swiglu", codes.float() * scale, dy)
    assert_rounded(torch.autograd.grad(y, x, dy)[0], exact, terms=16 * size)


@pytest.mark.parametrize("cache", [False, True])
def test_what_was_saved_is_freed(x, dy, cache):
    module, storages = ops.SwiGLU(cache_quantized_input=cache), []

    def watch(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    inner = x * 2
    original = weakref.ref(inner.untyped_storage())
    with torch.autograd.graph.saved_tensors_hooks(watch, lambda t: t):
        y = module(inner)
    del inner
    assert (original() is None) == cache
    assert all(storage() is not None for storage in storages)
    y.backward(dy)
    assert [storage() for storage in storages] == [None] * (1 + cache)


def offloaded(module, x):
    with torch.autograd.graph.save_on_cpu(pin_memory=x.is_cuda):
        return module(x)


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize(
    "run",
    [
        offloaded,
        lambda module, x: checkpoint(module, x, use_reentrant=False),
        lambda module, x: checkpoint(module, x, use_reentrant=True),
    ],
)
def test_offloading_and_checkpointing_change_nothing(x, dy, cache, run):
    module = ops.SwiGLU(cache_quantized_input=cache)
    run(module, x).backward(dy)
    assert torch.equal(x.grad, torch.autograd.grad(module(x), x, dy)[0])


def test_autocast_chooses_the_outputs_dtype(x, dy):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = ops.SwiGLU()(x)
        assert ops.SwiGLU()(x.double()).dtype == torch.float64
    y.backward(dy.bfloat16())
    assert (y.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_rounded(y, forward("swiglu", x))
    assert_rounded(x.grad, backward("swiglu", x, dy.bfloat16()))


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_output_passes_gradients_straight_through(x, dy, format):
    y = ops.SwiGLU(output_format=format)(x)
    assert_quantized(y, forward("swiglu", x.detach()))
    assert torch.equal(y.dequantize(), y.format.decode(y.codes, y.scale))
    (y * dy).sum().backward()
    assert_rounded(x.grad, backward("swiglu", x, dy))


def test_a_static_output_scale(x):
    y = ops.SwiGLU(output_format="fp8", output_scale=2**-12)(x)
    assert (y.scale.item(), y.max().item()) == (2**-12, 448 * 2**-12)


def test_the_next_activation_reads_and_saves_the_codes(x, dy):
    inner, module = ops.SiLU(output_format="mxfp8")(x), ops.SwiGLU()
    assert [t.data_ptr() for t in saved_by(module, inner)] == [
        inner.codes.data_ptr(),
        inner.scale.data_ptr(),
    ]
    y, values = module(inner), inner.dequantize()
    assert_rounded(y, forward("swiglu", values))
    y.backward(dy)
    assert_rounded(x.grad, backward("silu", x, backward("swiglu", values, dy)), terms=32)


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_a_quantized_gradient_reaches_the_layer_before(x, dy, format):
    inner, arrived = ops.silu(x), []
    inner.register_hook(arrived.append)
    ops.SwiGLU(gradient_format=format)(inner).backward(dy)
    assert_quantized(arrived[0], backward("swiglu", inner, dy))
    assert_rounded(x.grad, backward("silu", x, arrived[0].dequantize()))


def test_a_quantized_tensor_cannot_be_written_to(x):
    with pytest.raises(ValueError, match="dequantize it first"):
        ops.SwiGLU(output_format="int8")(x.detach()).add_(1)


def test_a_second_derivative_through_a_cached_input_is_refused(x, dy):
    y = ops.SwiGLU(cache_quantized_input=True)(x)
    with pytest.raises(ValueError, match="no second derivative"):
        torch.autograd.grad(y, x, dy, create_graph=True)


@pytest.mark.parametrize(
    "keywords",
    [
        {"glu_interleave_size": -1},
        {"limit": 7.0},
        {"output_format": "fp4"},
        {"gradient_format": "int8_weight_only"},
        {"output_scale": 1.0},
    ],
)
def test_bad_arguments_fail_in_the_constructor(keywords):
    with pytest.raises(ValueError, match=r"-1|limit|format"):
        ops.SwiGLU(**keywords)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("kind", "name"), [(MLP, "gelu"), (MLP, "swiglu"), (GatedMLP, "silu")])
def test_float_mlps_train(device, kind, name, compiled):
    mlp, x = kind(8, 16, name).to(device), torch.randn(32, 8, device=device)
    run = torch.compile(mlp, fullgraph=True, backend="aot_eager") if compiled else mlp
    copies = {key: p.detach().double().requires_grad_() for key, p in mlp.named_parameters()}

    def linear(name, x):
        return torch.nn.functional.linear(x, copies[f"{name}.weight"], copies[f"{name}.bias"])

    inner = forward(name, linear("fc", x.double()), layout="gate_second")
    inner = inner * linear("gate", x.double()) if kind is GatedMLP else inner
    (linear("proj", inner) - x).square().mean().backward()
    optimizer, losses = torch.optim.SGD(mlp.parameters(), lr=0.3), []
    for step in range(30):
        optimizer.zero_grad()
        loss = (run(x) - x).square().mean()
        loss.backward()
        if step == 0:
            for key, parameter in mlp.named_parameters():
                assert_rounded(parameter.grad, copies[key].grad)
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
