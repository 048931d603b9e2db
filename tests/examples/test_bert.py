"""examples/bert.py against transformers' BERT."""

import functools
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from support.backends import GPU, HERE
from support.launches import kernels_of
from support.ranks import on_shared_ranks

import glulam
from examples import bert
from glulam.testing import assert_close

SIZES = {} if GPU else {"hidden_size": 96, "num_attention_heads": 3, "intermediate_size": 160}
"""BERT-base's, for which Triton's interpreter is too slow."""

SHAPES = [(3, 37), (1, 128), (3, 37)] if GPU else [(3, 11), (1, 4)]
BACKENDS = ["torch", "triton", "tensorrt"]
ON_GPU = [
    pytest.param(name, marks=[pytest.mark.gpu] * (GPU and name != "torch")) for name in BACKENDS
]


@functools.cache
def seeded(layers=2):
    """In float32, with values that float16 holds."""
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=1001, num_hidden_layers=layers, **SIZES)
    model = transformers.BertModel(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # which start as zeros and ones
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.half().float()


def padded(batch, length):
    ids = torch.randint(1001, (batch, length))
    lengths = length - torch.arange(batch)[:, None] * length // batch
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


def check(model, backend, scheme=None):
    """With no GPU, TensorRT only builds."""
    engine = bert.build(model, backend)
    assert engine.backend == backend
    for shape in SHAPES if GPU or backend != "tensorrt" else ():
        inputs = padded(*shape)
        ours = engine(**{name: x.to(engine.device or "cpu") for name, x in inputs.items()})
        for actual, expected in zip(ours, seeded()(**inputs).to_tuple(), strict=True):
            assert_close(actual, expected, scheme=scheme)
    return engine


@pytest.fixture(scope="module")
def real():
    try:
        return transformers.BertModel.from_pretrained(bert.NAME).requires_grad_(False)
    except OSError as error:
        pytest.skip(str(error))


@pytest.mark.hub
def test_one_engine_has_the_real_models_results_at_any_batch_and_length(real):
    engine = bert.build(bert.from_hugging_face(real, "float32"), "torch")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert.NAME)
    prose = (Path(bert.__file__).parents[1] / "LICENSE").read_text()
    lines = [line for line in prose.splitlines() if line.strip()]
    for texts in ([""], lines[:5], lines[5:37], [prose, lines[3]]):
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        torch.testing.assert_close(engine(**inputs), real(**inputs).to_tuple(), rtol=0, atol=1e-4)
    assert inputs["input_ids"].shape == (2, 512)


@pytest.mark.hub
def test_the_example_runs_and_is_short(real, capsys):
    runpy.run_path(bert.__file__, run_name="__main__")
    assert "from transformers" in capsys.readouterr().out
    assert len(Path(bert.__file__).read_text().splitlines()) < 150


@pytest.mark.parametrize("backend", ON_GPU)
def test_float16_is_within_its_rounding(backend):
    check(bert.from_hugging_face(seeded(), "float16"), backend)


@pytest.mark.parametrize(
    "backend", ["torch", pytest.param("triton", marks=pytest.mark.gpu), ON_GPU[2]]
)
def test_one_call_quantizes_it(backend):
    model = glulam.quantize_model(bert.from_hugging_face(seeded(), "float16"), "fp8_rowwise")
    assert model.layers[1].attention.qkv.weight.dtype == torch.float8_e4m3fn
    check(model, backend, "fp8_rowwise")


def check_on_ranks(backend):
    torch.manual_seed(0)  # every rank must draw the same inputs
    mapping = glulam.Mapping(2, glulam.mpi_rank(), tp_size=2)
    part = glulam.shard(bert.from_hugging_face(seeded(), "float16"), mapping)
    return check(part, backend).mapping.rank, part.layers[0].attention.num_attention_heads


@pytest.mark.mpi
@pytest.mark.parametrize("backend", BACKENDS)
@HERE
def test_two_ranks_give_the_same(backend):
    heads = 6 if GPU else 2
    assert on_shared_ranks(check_on_ranks, 2, backend) == [(0, heads), (1, heads)]


@pytest.mark.skipif(GPU, reason="on a GPU, the sizes decide how many kernels a product takes")
def test_a_block_on_triton_is_seven_kernels():
    engines = (bert.build(bert.from_hugging_face(seeded(n), "float16"), "triton") for n in (1, 2))
    one, two = (Counter(kernels_of(engine, *padded(2, 8).values())) for engine in engines)
    block = two - one
    assert (block.pop("streaming_matmul"), block.pop("_normalize")) == (4, 2)
    assert ["attention" in name for name in block.elements()] == [True]
