"""Register an activation from one formula, and use it everywhere with no further code.

python examples/custom_activation.py
"""

import torch

import glulam
from glulam import ops
from glulam.layers import GatedMLP


@glulam.register_activation("mish_glu", gated=True)
def mish_glu(gate, linear, limit=20.0):
    """mish(gate) * linear. The clamp keeps exp from overflowing."""
    return gate * gate.clamp(max=limit).exp().log1p().tanh() * linear


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(16, 256, device=device, requires_grad=True)
gate, linear = x.chunk(2, -1)
expected = torch.nn.functional.mish(gate) * linear

# Forward and backward. On a GPU each is one Triton kernel, generated from the formula.
y = ops.Activation("mish_glu")(x)
dy = torch.randn_like(y)
gradients = [torch.autograd.grad(output, x, dy)[0] for output in (y, expected)]
print(f"Forward error {error(y, expected):.1e}, backward error {error(*gradients):.1e}")
assert max(error(y, expected), error(*gradients)) < 1e-6

# Fused with any activation format.
result = ops.activate_and_quantize(x, "mish_glu", "mxfp8")
decoded = result.format.decode(result.codes, result.scale)
print(f"As {result.format}: error {error(decoded, expected):.1e}")
assert error(decoded, expected) < 0.05

# In a layer, and in its engine. The engine holds the formula, so it loads without this file.
mlp = GatedMLP(256, 512, "mish_glu", act_params={"limit": 15.0}).to(device)
engine = glulam.build(mlp, max_tokens=16, backend="triton" if device == "cuda" else "torch")
print(engine.explain())
with torch.no_grad():
    expected = mlp.proj(torch.nn.functional.mish(mlp.fc(x)) * mlp.gate(x))
    assert error(engine(x), expected) < 1e-5
