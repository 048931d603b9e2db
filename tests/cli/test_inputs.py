"""`mlp_inputs`, and the command line's use of it."""

import pytest
import torch
from support.letters import save_tokenizer
from support.models import from_hub, small_model
from support.oracle import relative_error

import glulam
from glulam.cli import main
from glulam.errors import ArgumentError, CheckpointError
from glulam.hf.pretrained import Pretrained
from glulam.hf.texts import checking_text


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It is in ./model, in bfloat16."""
    monkeypatch.chdir(tmp_path)
    made = small_model().bfloat16()
    made.save_pretrained("model")
    save_tokenizer("model")
    return made


def test_they_are_what_transformers_gives_the_layer(model):
    seen, model = [], type(model).from_pretrained("model", dtype=torch.float32)
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    model(torch.tensor([[2, 5, 1, 13]]))
    exact = glulam.mlp_inputs("model", 1, "float32", text="beam")
    torch.testing.assert_close(exact, seen[0])
    rounded = glulam.mlp_inputs("model", 1, text="beams", tokens=4)
    assert rounded.dtype == torch.bfloat16 and torch.equal(rounded, exact.bfloat16())
    assert not rounded.requires_grad


def test_a_soft_cap_that_is_null_stays_off(tmp_path):
    small_model("gemma2", final_logit_softcapping=None).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    assert Pretrained(tmp_path).model.config.final_logit_softcapping is None


def test_the_command_line_calibrates_on_the_same_inputs(model):
    line = "build model --layer 1 --quant fp8 --backend torch -o engine"
    assert main(line.split()) == 0
    x = glulam.mlp_inputs("model", 1)
    ours = glulam.build(glulam.quantize_model(glulam.load_mlp("model", 1), "fp8", [x]), 64, "torch")
    assert len(x) == 2048 and torch.equal(glulam.load_engine("engine")(x[:64]), ours(x[:64]))


def test_mistakes_are_named(model):
    glulam.save_checkpoint("model", "converted")
    for error, message, source, keywords in (
        (ArgumentError, "TensorRT-LLM checkpoint cannot read", "converted", {}),
        (ArgumentError, "a hub id or a folder", model, {}),
        (ArgumentError, "tokens must be a positive integer", "model", {"tokens": -1}),
        (ArgumentError, "one string, not a list", "model", {"text": ["a", "b"]}),
        (ArgumentError, "the text is empty", "model", {"text": ""}),
        (CheckpointError, "there is no layer 9", "model", {"layer": 9}),
    ):
        with pytest.raises(error, match=message):
            glulam.mlp_inputs(source, **keywords)


@pytest.mark.hub
def test_a_layer_with_outliers_needs_them():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    real = from_hub(glulam.mlp_inputs, name, 11, "float32", tokens=128)
    x = glulam.mlp_inputs(name, 11, "float32", text=checking_text().content, tokens=128)
    mlp = glulam.load_mlp(name, 11, "float32")
    on_real, on_random = (
        relative_error(glulam.quantize_model(mlp, "fp8", [batch])(x), mlp(x))
        for batch in (real, torch.randn_like(real))
    )
    assert on_real < 0.05 and on_random > 0.3
