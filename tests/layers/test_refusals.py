"""Arguments that would be dropped or take all memory, and numbers that are only of another type."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import glulam
from glulam import functional as fn
from glulam.errors import ArgumentError
from glulam.layers import MLP, GatedMLP, RowLinear
from glulam.quantization.layers import FP8Linear

X, LORA = torch.zeros(2, 8), SimpleNamespace(lora_ranks=[8])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: MLP(8, 8, "relu")(X, LORA), "LoRA"),
        (lambda: GatedMLP(8, 8, "relu")(X, LORA), "LoRA"),
        (lambda: RowLinear(8, 8)(X, LORA), "LoRA"),
        (lambda: fn.allreduce(X, [0], LORA), "would be ignored"),
        (lambda: MLP(8, 8, "relu")(X, lora_layer_params=LORA), "LoRA"),
        (lambda: GatedMLP(8, 8, "relu")(X, lora_layer_params=LORA), "LoRA"),
        (lambda: RowLinear(8, 8)(X, lora_runtime_params=LORA), "LoRA"),
        (lambda: FP8Linear(8, 8)(X, LORA), "LoRA"),
        (lambda: RowLinear(8, 8, pad_lda=8), "pad_lda must be 0"),
        (lambda: FP8Linear(8, 8, pad_ldc=8), "pad_ldc must be 0"),
        (lambda: MLP(8, 8, "relu", True, None, [0, 1], 2, None, True), "inner_layernorm"),
        (lambda: MLP(8, 8, "softplus", act_params="x"), "act_params must map"),
        (lambda: MLP(8, 8, "softplus", act_params={"beta": "x"}), "softplus cannot take"),
        (lambda: MLP(8, 8, ["relu"]), "unknown activation"),
        (lambda: MLP(10**9, 8, "relu"), "hidden_size"),
        (lambda: MLP(8, 8, "relu", tp_size=10**9), "tp_size"),
        (lambda: RowLinear(10**6, 10**6), "above 2"),
        (lambda: glulam.build(RowLinear(8, 8), max_tokens=3 * 10**9), "max_tokens"),
    ],
)
def test_it_is_refused_by_name(mistake, message):
    with pytest.raises(ArgumentError, match=message):
        mistake()


def test_numbers_of_other_types_work(tmp_path):
    options = {"glu_interleave_size": np.int32(2), "act_params": {"limit": np.float32(3)}}
    mlp = MLP(np.int64(8), 4.0, "clamped_swiglu", tp_size=np.int8(1), **options)
    glulam.build(mlp, np.int64(16), "torch", opt_tokens=4.0).save(tmp_path)
    assert torch.equal(glulam.load_engine(tmp_path, rank=np.int64(0))(X), mlp(X))


def test_a_shared_weight_stays_what_it_is():
    owner = RowLinear(8, 8)
    borrower = FP8Linear(8, 8, share_weight=owner.weight)
    assert type(owner.weight) is glulam.Parameter and borrower.weight is owner.weight
    owner.weight.value = torch.eye(8).half()
    assert owner.weight.dtype == torch.float32 and owner.weight.requires_grad


def test_explain_says_how_mxfp8_is_multiplied():
    engine = glulam.build(glulam.quantize_model(RowLinear(64, 64), "mxfp8"), backend="triton")
    assert "widened above 16 tokens" in engine.explain()
