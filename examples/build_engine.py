"""Define a network as in TensorRT-LLM, build it into an engine, and run it.

    python examples/build_engine.py

With no GPU this runs the torch backend. `backend="tensorrt"` would build a plan to deploy.
"""

import torch

import glulam
from glulam.layers import GatedMLP
from glulam.runtime import Session, TensorInfo

HIDDEN, FFN = 256, 768

# Weights are [out, in], as numpy or torch data. `fc` is the branch that is activated.
torch.manual_seed(0)
fc, gate, proj = (0.05 * torch.randn(shape) for shape in [(FFN, HIDDEN)] * 2 + [(HIDDEN, FFN)])
mlp = GatedMLP(HIDDEN, FFN, "silu", bias=False, dtype="float16")
mlp.fc.weight.value, mlp.gate.weight.value, mlp.proj.weight.value = fc, gate, proj

# Under net_guard, a layer records itself. The engine takes 1 to 2048 tokens, and is tuned for 16.
builder = glulam.Builder()
network = builder.create_network()
with glulam.net_guard(network):
    ranges = {"tokens": [(1, 16, 2048)], "hidden": [HIDDEN]}
    hidden_states = glulam.Tensor("x", "float16", shape=[-1, HIDDEN], dim_range=ranges)
    mlp(hidden_states).mark_output("y", "float16")
print(network)

plan = builder.build_engine(network, builder.create_builder_config(precision="float16"))
print(f"The plan has {len(plan):,} bytes.")

# The caller owns the buffers and the stream.
device = "cuda" if torch.cuda.is_available() else "cpu"
stream = torch.cuda.current_stream() if device == "cuda" else 0
session = Session.from_serialized_engine(plan)
x = torch.randn(8, HIDDEN, dtype=torch.float16, device=device)
(output,) = session.infer_shapes([TensorInfo("x", x.dtype, x.shape)])
y = torch.empty(output.shape, dtype=output.dtype, device=device)
session.run({"x": x}, {"y": y}, stream)

x, y = x.float().cpu(), y.float().cpu()
expected = (torch.nn.functional.silu(x @ fc.T) * (x @ gate.T)) @ proj.T
error = (y - expected).norm() / expected.norm()
print(f"Relative error against float32 PyTorch: {error:.1e}")
assert error < 2e-3
