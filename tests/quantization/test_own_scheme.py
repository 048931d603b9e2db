"""The scheme that the architecture's page adds, with one record and no other code."""

import pytest
import torch
from support.backends import DTYPES, runs
from support.models import assert_same_layer, rank_of

import glulam
from glulam.errors import CheckpointError, EngineError
from glulam.layers import GatedMLP
from glulam.quantization.formats import FP8_128X128, FP8_PER_ROW
from glulam.quantization.schemes import SCHEMES, Scheme
from glulam.testing import assert_close, check_module

NAME = "fp8_weight_only"


@pytest.fixture
def mlp(monkeypatch):
    monkeypatch.setitem(SCHEMES, NAME, Scheme(NAME, FP8_PER_ROW, activation=None, algo=None))
    return glulam.quantize_model(GatedMLP(64, 100, "silu"), NAME)


@pytest.mark.parametrize(("backend", "dtype", "scheme"), runs(*((d, NAME) for d in DTYPES)))
def test_it_runs_on_each_backend(backend, dtype, scheme, mlp):
    x = torch.randn(9, 64).to(getattr(torch, dtype))
    assert check_module(mlp.to(x.dtype), x, backends=backend)[backend].shape == x.shape


@pytest.mark.parametrize("backend", ["torch", "triton", "tensorrt"])
def test_its_engine_is_saved_and_needs_no_record_to_load(backend, mlp, tmp_path):
    engine = glulam.build(mlp, backend=backend)
    engine.save(tmp_path)
    del SCHEMES[NAME]
    assert glulam.load_engine(tmp_path).explain() == engine.explain()


@pytest.mark.parametrize("ranks", [1, 3])
def test_its_checkpoint_loads_at_any_size_where_the_record_is_known(ranks, mlp, tmp_path):
    glulam.save_checkpoint(mlp, tmp_path, ranks)
    x, part = torch.randn(9, 64), rank_of(2, 1)
    assert_close(glulam.load_mlp(tmp_path)(x), mlp(x))
    assert_same_layer(glulam.load_mlp(tmp_path, mapping=part), glulam.shard(mlp, part))
    del SCHEMES[NAME]
    with pytest.raises(CheckpointError, match=f"(?i){NAME}"):
        glulam.load_mlp(tmp_path)


def test_tensorrt_refuses_by_name_a_weight_only_scheme_in_blocks():
    scheme = Scheme("blocks", FP8_128X128, activation=None, algo=None)
    with pytest.raises(EngineError, match=r"fc: on TensorRT a weight in blocks \(fp8 128x128"):
        glulam.build(glulam.quantize_model(GatedMLP(256, 256, "silu"), scheme), backend="tensorrt")
