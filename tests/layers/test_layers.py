"""The layers in eager mode: their formulas, their arguments and their refusals."""

import os
import subprocess
import sys

import pytest
import torch
from support import oracle
from support.backends import DTYPES
from support.oracle import ACTIVATIONS

import glulam
from glulam.errors import ArgumentError
from glulam.functional import ACT2FN, gelu, gelu_erf, is_gated_activation, non_gated_version
from glulam.layers import MLP, ColumnLinear, FusedGatedMLP, GatedMLP, RowLinear
from glulam.quantization import QuantAlgo, QuantMode
from glulam.quantization.layers import FP8Linear, FP8RowLinear
from glulam.testing import assert_close

ALIASES = {
    "swish": "silu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "openai-gelu": "gelu",
    "qgelu": "quick_gelu",
    "relu2": "squared-relu",
    "srelu": "squared-relu",
    "fast-swiglu": "swiglu",
}


@pytest.mark.parametrize("name", [*ACTIVATIONS, *ALIASES])
def test_each_name_has_its_formula(name):
    x = torch.linspace(-30, 30, 4000)[torch.randperm(4000)].view(-1, 8)
    expected = oracle.activate(ALIASES.get(name, name), x.double())
    torch.testing.assert_close(ACT2FN[name](x).double(), expected, rtol=2e-6, atol=2e-6)


def test_the_oracle_and_the_registry_know_the_same_activations():
    assert set(ACTIVATIONS) == {*oracle.PLAIN, *oracle.GATED}


def test_an_activation_is_rounded_once():
    x = torch.randn(64, 128).bfloat16()
    assert torch.equal(ACT2FN["geglu"](x), ACT2FN["geglu"](x.float()).bfloat16())


def test_the_second_half_is_the_gate_and_gelu_is_the_tanh_form():
    x = torch.tensor([1.0, 2.0])
    assert ACT2FN["swiglu"](x).item() == pytest.approx(1.7616, abs=1e-4)
    assert ACT2FN["swiglu"](x, layout="gate_first").item() == pytest.approx(1.4621, abs=1e-4)
    assert gelu(x)[0].item() == pytest.approx(0.84119, abs=1e-5)
    assert gelu_erf(x)[0].item() == pytest.approx(0.84134, abs=1e-5)


def test_gated_names_know_their_plain_version():
    assert [is_gated_activation(name) for name in ("swiglu", "silu")] == [True, False]
    assert [non_gated_version(name) for name in ("swiglu", "geglu", "relu")] == [
        "silu",
        "gelu",
        "relu",
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (2, 1, 3), (0,)])
@pytest.mark.parametrize("layer", [MLP, GatedMLP, FusedGatedMLP])
def test_an_mlp_takes_any_rank_eagerly_and_as_an_engine(layer, leading, bias, dtype):
    mlp = layer(16, 24, "silu", bias=bias, dtype=dtype)
    x = torch.randn(*leading, 16).to(mlp.dtype)
    assert (mlp.fc.bias is None) == (not bias)
    assert_close(mlp(x), oracle.mlp(mlp, x), dtype=dtype)
    assert torch.equal(glulam.build(mlp, backend="torch")(x), mlp(x))


@pytest.mark.parametrize(
    ("name", "params"),
    [("swiglu", {}), ("gegelu", {"limit": 0.5}), ("softplus", {"beta": 2.0, "threshold": 1.0})],
)
def test_a_gated_mlp_applies_its_activation_once_with_its_parameters(name, params):
    mlp, x = GatedMLP(16, 24, name, act_params=params), 3 * torch.randn(5, 16)
    assert_close(mlp(x), oracle.mlp(mlp, x))


def test_a_gated_mlp_is_transformers_llama_mlp():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=2)
    theirs, ours, x = llama.LlamaMLP(config), GatedMLP(32, 48, "silu", False), torch.randn(4, 32)
    for mine, other in (("fc", "gate_proj"), ("gate", "up_proj"), ("proj", "down_proj")):
        getattr(ours, mine).weight.value = getattr(theirs, other).weight
    assert_close(ours(x), theirs(x))


def test_a_constructor_gives_every_rank_the_same_padded_shape():
    group = {"tp_group": [0, 1, 2], "tp_size": 3}
    assert ColumnLinear(8, 10, **group).weight.shape == (4, 8)
    assert RowLinear(10, 8, **group).bias.shape == (8,)
    mlp = MLP(8, 400, "swiglu", quant_mode="fp8_block", **group)
    assert (mlp.fc.out_features, mlp.proj.in_features) == (512, 256)


@pytest.mark.parametrize("mode", ["fp8", QuantAlgo.FP8, QuantMode.FP8_QDQ | QuantMode.FP8_KV_CACHE])
def test_fp8_layers_are_the_fp8_linears_with_two_scales(mode):
    mlp = GatedMLP(8, 16, "silu", quant_mode=mode)
    assert [type(m) for m in (mlp.fc, mlp.gate, mlp.proj)] == [FP8Linear, FP8Linear, FP8RowLinear]
    assert mlp.quant_mode.has_fp8_qdq()
    for scale in (mlp.fc.activation_scaling_factor, mlp.proj.weights_scaling_factor):
        assert (scale.dtype, scale.shape) == (torch.float32, (1,))


def test_a_shared_weight_is_one_weight():
    first = ColumnLinear(4, 6)
    second = ColumnLinear(4, 6, bias=False, share_weight=first.weight)
    first.weight.value = torch.ones(6, 4)
    assert second(torch.ones(4)).tolist() == [4.0] * 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hidden_act": "swishh"}, "unknown activation 'swishh'; choose from .*silu"),
        ({"act_params": {"limit": 1}}, "silu .*'limit'"),
        ({"ffn_hidden_size": 0}, "positive integer, not 0"),
        ({"dtype": "int8"}, "not int8"),
        ({"dtype": "half-ish"}, "unknown dtype"),
        ({"quant_mode": QuantMode.INT8_WEIGHTS | QuantMode.PER_GROUP}, "not implemented"),
        ({"tp_group": [0, 1, 2], "tp_size": 2}, "must list tp_size=2 ranks"),
        ({"layout": "gate_first"}, "silu has no gate"),
        ({"hidden_act": "swiglu", "glu_interleave_size": 5}, "multiple of 10, not 24"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        MLP(**{"hidden_size": 8, "ffn_hidden_size": 12, "hidden_act": "silu"} | arguments)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(2, 7), r"last axis of 8, not \[2, 7\]"),
        (torch.zeros(2, 8).half(), "float16 and the layer float32; cast"),
        (torch.zeros(2, 8, device="meta"), r"on meta and the weight on cpu; move"),
        ([0.0] * 8, "not list"),
    ],
)
def test_a_wrong_input_names_the_layer_and_the_remedy(x, message):
    class Model(glulam.Module):
        def __init__(self):
            super().__init__()
            self.blocks = glulam.module.ModuleList([GatedMLP(8, 12, "silu")])

        def forward(self, x):
            return self.blocks[0](x)

    with pytest.raises(ArgumentError, match=rf"^Model\.blocks\.0\.fc: .*{message}"):
        Model()(x)


def test_importing_needs_only_torch_and_a_missing_package_is_named():
    program = """
import sys
optional = {"triton", "tensorrt", "tensorrt_rtx", "mpi4py", "transformers", "safetensors", "rich"}
sys.modules.update(dict.fromkeys(optional))
import torch, glulam
mlp = glulam.layers.MLP(4, 4, "relu")
glulam.build(mlp)(torch.ones(4))
for backend in ("tensorrt", "triton"):
    try:
        glulam.build(mlp, backend=backend)
    except glulam.errors.DependencyError as error:
        print(error)
"""
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, env=hidden)
    assert "pip install tensorrt" in printed
    assert "pip install triton" in printed
