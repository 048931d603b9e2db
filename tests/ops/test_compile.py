import subprocess
import sys

import pytest
import torch
from support.activations import FORMATS
from torch.utils._pytree import tree_leaves

from glulam import ops

CACHING = ops.ClampedSwiGLU(cache_quantized_input=True, glu_interleave_size=32, limit=2.0)
QUANTIZING = ops.SiLU(output_format="mxfp8")
STATIC = ops.SwiGLU(output_format="fp8", output_scale=0.01, gradient_format="fp8_rowwise")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inference(x):
    results = [ops.activate_and_quantize(x, "swiglu", format) for format in FORMATS]
    counts = (x * 100).int()
    scales = x[0].abs() / 100, x[:, :1].abs()
    results.append(ops.activate_and_quantize(counts, "swiglu", "int8", input_scales=scales))
    results.append(ops.activate_and_quantize(x, "swiglu", "fp8", scale=0.5))
    return [
        [(result.codes.float(), result.scale) for result in results],
        ops.silu(results[2]),
        ops.swiglu_oai_mxfp8_quant(x, 1.702, 1.0, 7.0)[1],
        ops.dequant_dynamic(*ops.symmetric_quantization_per_token(x), 2.0),
        ops.ACTIVATION_BWD["swiglu"](x, ops.swiglu_oai_split(x, 1.702, 1.0, None)),
        ops.ACTIVATION_FWD["softplus"](x, beta=2.0) if "swiglu" in ops.GLU_VARIANTS else x,
    ]


def training(x):
    return ops.swiglu(x * 2), CACHING(x), STATIC(QUANTIZING(x))


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    outputs = function(x)
    return [*outputs, *torch.autograd.grad([y.sum() for y in outputs], x)]


def assert_alike(actual, expected):
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert type(found) is type(wanted)
        torch.testing.assert_close(found.clone(), wanted.clone())


def compile_whole(function, device, **options):
    """Inductor adds only C++ compilations on a CPU, where the operators are opaque to it."""
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_inference_compiles_whole_for_any_number_of_tokens(device):
    compiled = compile_whole(inference, device)
    for tokens in (4, 9):
        x = torch.randn(tokens, 256, device=device)
        torch._dynamo.mark_dynamic(x, 0)
        assert_alike(compiled(x), inference(x))


def test_training_compiles_whole(device):
    x = torch.randn(4, 256, device=device)
    assert_alike(with_gradient(compile_whole(training, device), x), with_gradient(training, x))


def test_a_parameter_that_changes_is_not_baked_in(device):
    def function(x, limit, size):
        return ops.clamped_swiglu(x, limit=limit, glu_interleave_size=size)

    compiled, x = compile_whole(function, device, dynamic=True), torch.randn(4, 256, device=device)
    for arguments in ((0.5, 32), (1.5, 32), (1.5, 16)):
        assert torch.equal(compiled(x, *arguments), function(x, *arguments))


@pytest.mark.parametrize("case", ["forward", "backward", "scaled", "dynamic", "static"])
def test_opcheck(device, case):
    x, dy = (torch.randn(3, width, device=device) for width in (256, 128))
    scale, floats = torch.rand(1, device=device), torch.float32
    if case in ("forward", "backward", "scaled"):
        x, dy, scale = (t.requires_grad_() for t in (x, dy, scale))
    operator, *arguments = {
        "forward": ("activate", x, None, [], 1, "swiglu", "", floats),
        "backward": ("activate", x, dy, [], 1, "clamped_swiglu", "limit=2.0", floats),
        "scaled": ("activate", x.int(), None, [scale], 1, "identity", "", floats),
        "dynamic": ("quantize", x, None, [], 1, "swiglu", "", "mxfp8"),
        "static": ("quantize", x, scale, [], 1, "swiglu", "", "fp8"),
    }[case]
    results = torch.library.opcheck(getattr(torch.ops.glulam, operator).default, tuple(arguments))
    assert set(results.values()) == {"SUCCESS"}


def test_a_meta_tensor_gives_the_shape():
    assert ops.SwiGLU()(torch.empty(5, 8, device="meta")).shape == (5, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("run", [inference, lambda x: with_gradient(training, x)])
def test_a_cuda_graph_replays_on_new_data(run):
    x, graph, stream = (
        torch.randn(4, 256, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(x)
    with torch.cuda.graph(graph, stream=stream):
        captured = run(x)
    for size in (3.0, 0.5):
        x.normal_(std=size)
        graph.replay()
        assert_alike(captured, run(x))


def test_the_first_use_of_the_package_may_be_inside_compiled_code():
    function = "torch.compile(lambda x: glulam.ops.relu(x), fullgraph=True, backend='eager')"
    script = f"import glulam, torch; assert {function}(torch.tensor([-1., 2.])).tolist() == [0, 2]"
    subprocess.run([sys.executable, "-c", script], check=True)
