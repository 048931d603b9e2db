"""The layers in float64, from torch's own functions and with no arithmetic of glulam's."""

import torch
from torch.nn import functional as F

from glulam.functional import ACT2FN


def clamped_swiglu(g, u, limit=7.0, alpha=1.702, glu_linear_offset=1.0):
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    return g * torch.sigmoid(alpha * g) * (u + glu_linear_offset)


PLAIN = {
    "identity": lambda x: x,
    "relu": F.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_erf": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "squared-relu": lambda x: F.relu(x) ** 2,
    "softplus": F.softplus,
}
GATES = {
    "glu": "sigmoid",
    "swiglu": "silu",
    "geglu": "gelu",
    "reglu": "relu",
    "sreglu": "squared-relu",
    "qgeglu": "quick_gelu",
}
GATED = {
    **{name: lambda g, u, f=PLAIN[plain]: f(g) * u for name, plain in GATES.items()},
    "clamped_swiglu": clamped_swiglu,
    "gegelu": lambda g, u, limit=None: clamped_swiglu(g, u, limit),
}

ACTIVATIONS = sorted(
    {a.name for a in ACT2FN.values() if a.function.__module__.startswith("glulam.")}
)
"""Every built-in activation of the registry, without aliases."""

# The block of the weight and of the input, as (rows, columns), where 0 is a whole axis.
BLOCKS = {
    "fp8": ((0, 0), (0, 0)),
    "fp8_rowwise": ((1, 0), (1, 0)),
    "fp8_block": ((128, 128), (1, 128)),
    "mxfp8": ((1, 32), (1, 32)),
    "int8": ((1, 0), (1, 0)),
    "int8_weight_only": ((1, 0), None),
}


def activate(name, x, gate_first=False, interleave=None, **params):
    if name in PLAIN:
        return PLAIN[name](x, **params)
    if name == "gegelu":
        gate_first, interleave = True, 1
    blocks = x.unflatten(-1, (-1, 2, interleave or x.shape[-1] // 2))
    first, second = (part.flatten(-2) for part in blocks.unbind(-2))
    return GATED[name](*((first, second) if gate_first else (second, first)), **params)


def fake_quantize(x, scheme, block, scale=None):
    """The values that the codes of `x` stand for. Scales and quotients are float32, as stored."""
    matrix = x.reshape(-1, x.shape[-1]).float()
    rows, columns = (size or length for size, length in zip(block, matrix.shape, strict=True))
    largest = 127 if "int8" in scheme else 448
    if scale is None:
        pooled = F.max_pool2d(matrix.abs()[None], (rows, columns), ceil_mode=True)[0]
        scale = pooled.clamp(min=1e-30) / largest
        if scheme == "mxfp8":
            scale = (pooled.double().clamp(min=1e-30) / largest).log2().ceil().exp2().float()
        scale = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        scale = scale[: matrix.shape[0], : matrix.shape[1]]
    quotient = (matrix / scale).clamp(-largest, largest)
    codes = quotient.round() if "int8" in scheme else quotient.to(torch.float8_e4m3fn)
    return (codes.double() * scale.double()).view(x.shape)


E2M1 = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def unpacked(layer, columns):
    """The weight of a 4-bit linear, from its parameters as the manual describes them."""
    format, places = layer.scheme.weight, torch.arange(columns)
    part = {name: getattr(layer, name, None) for name in ("zero_points", "global_scale")}
    codes = layer.weight.cpu().long()[:, places // 2] >> 4 * (places % 2) & 15
    groups = layer.group_index.cpu()[0] if format.ordered else places // (format.columns or columns)
    scale = layer.weights_scaling_factor.cpu().double()[:, groups]
    if layer.scheme.name == "int4_weight_only":
        zero = 8 if part["zero_points"] is None else part["zero_points"].cpu()[:, groups]
        return (codes - zero) * scale
    if layer.scheme.name == "mxfp4_weight_only":
        return E2M1[codes] * 2 ** (scale - 127)
    power = -1 if format.global_divides else 1
    return E2M1[codes] * scale * part["global_scale"].cpu().double() ** power


def linear(layer, x, quantized=None):
    """A float layer's result, or with fake quantization that of its `quantized` version.

    At four bits the codes are the quantized layer's own, since their clipping is searched for.
    """
    weight, x = layer.weight.detach().double(), x.double()
    if quantized is not None and quantized.scheme and quantized.scheme.is_packed:
        weight = unpacked(quantized, x.shape[-1]).to(x.device)
        x = x * getattr(quantized, "prequant_scaling_factor", [1])[0]
    elif quantized is not None and quantized.scheme:
        scheme = quantized.scheme.name
        weight_block, input_block = BLOCKS[scheme]
        weight = fake_quantize(weight, scheme, weight_block)
        calibrated = getattr(quantized, "activation_scaling_factor", None)
        x = fake_quantize(x, scheme, input_block, calibrated) if input_block else x
    return F.linear(x, weight, None if layer.bias is None else layer.bias.detach().double())


def mlp(layer, x, quantized=None, **layout):
    def step(name, x):
        return linear(getattr(layer, name), x, getattr(quantized, name, None))

    name, params = layer.hidden_act, layer.act_params
    if not hasattr(layer, "gate"):
        return step("proj", activate(name, step("fc", x), **layout, **params))
    if name in GATED:
        return step("proj", GATED[name](step("fc", x), step("gate", x), **params))
    return step("proj", PLAIN[name](step("fc", x), **params) * step("gate", x))


def relative_error(actual, expected):
    actual, expected = (x.detach().cpu().double() for x in (actual, expected))
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()
