"""The activations of `glulam.ops` in float64, written with torch's own, and how near is near."""

import torch
from torch.nn import functional as F


def _clamped(g, u, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    return g * torch.sigmoid(alpha * g) * (u + glu_linear_offset)


def _times_linear(plain):
    return lambda g, u, **params: plain(g, **params) * u


PLAIN = {
    "gelu": lambda x, approximate="tanh": F.gelu(x, approximate=approximate),
    "silu": F.silu,
    "relu": F.relu,
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "srelu": lambda x: F.relu(x) ** 2,
}
GATED = {
    "glu": _times_linear(torch.sigmoid),
    "swiglu": _times_linear(PLAIN["silu"]),
    "geglu": _times_linear(PLAIN["gelu"]),
    "reglu": _times_linear(PLAIN["relu"]),
    "sreglu": _times_linear(PLAIN["srelu"]),
    "qgeglu": _times_linear(PLAIN["qgelu"]),
    "clamped_swiglu": _clamped,
}
NAMES = [*PLAIN, *GATED]
FORMATS = ["fp8", "fp8_rowwise", "int8", "fp8_block", "mxfp8"]


def unpack(x, layout="gate_first", glu_interleave_size=None):
    block = glu_interleave_size or x.shape[-1] // 2
    odd = (torch.arange(x.shape[-1], device=x.device) // block) % 2 == 1
    first, second = x[..., ~odd], x[..., odd]
    return (first, second) if layout == "gate_first" else (second, first)


def forward(name, x, layout="gate_first", glu_interleave_size=None, **params):
    if name in PLAIN:
        return PLAIN[name](x.double(), **params)
    return GATED[name](*unpack(x.double(), layout, glu_interleave_size), **params)


def backward(name, x, dy, **keywords):
    x = x.detach().double().requires_grad_()
    return torch.autograd.grad(forward(name, x, **keywords), x, dy.double())[0]


def assert_rounded(actual, exact, terms=8.0):
    """`actual` is `exact` rounded once to its dtype, after float32 arithmetic.

    Where terms cancel, as a slope's do at its zero, float32 errs by a share of their size, `terms`.
    """
    assert actual.shape == exact.shape
    actual, exact, info = actual.detach().cpu(), exact.detach().cpu(), torch.finfo(actual.dtype)
    rounding = info.eps / 2 * exact.abs().clamp(min=info.smallest_normal)
    arithmetic = torch.finfo(torch.float32).eps * (12 * exact.abs() + terms)
    excess = (actual.double() - exact).abs() / (rounding + arithmetic)
    assert (excess <= 1).all(), f"up to {excess.max():.3g} times the rounding"


def assert_quantized(result, exact):
    """The scales just fit `exact`, and each code is the nearest one."""
    format, exact = result.format, exact.cpu()
    codes, scale = result.codes.cpu(), result.scale.cpu()
    assert (codes.dtype, codes.shape) == (format.dtype, exact.shape)
    torch.testing.assert_close(scale, format.scale_for(exact.float()), rtol=1e-5, atol=0)
    step = format.decode(torch.ones(codes.shape), scale).double()
    wanted = exact / step
    gap = (
        1.0
        if format.dtype == torch.int8
        else (wanted.abs().log2().floor().clamp(min=-6) - 3).exp2()
    )
    assert ((codes.double() - wanted).abs() <= gap / 2 + 1e-5 * wanted.abs() + 1e-4).all()
