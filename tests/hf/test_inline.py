"""MLPs whose module does more in its `forward`: dropout, a residual, or a whole layer."""

import pytest
import torch
from support import oracle
from support.models import HIDDEN, inputs_of, small_model

from glulam.checkpoint import accelerate, load_mlp, save_checkpoint
from glulam.errors import ArgumentError, CheckpointError
from glulam.hf.quality import quantize_and_compare

IDS = torch.arange(2, 26).view(2, 12)


def run(model):
    torch.manual_seed(2)
    return model(**inputs_of(model, IDS))[0]


@pytest.mark.parametrize(
    ("family", "rate", "runs_on_an_engine"),
    [
        ("seed_oss", "residual_dropout", False),
        ("starcoder2", "residual_dropout", False),
        ("whisper", "activation_dropout", False),
        ("bloom", "hidden_dropout", True),
        ("opt", "dropout", True),
    ],
)
def test_dropout_that_is_no_module_is_applied_or_refused(family, rate, runs_on_an_engine):
    reference, layers, engines = (small_model(family, **{rate: 0.3}) for _ in range(3))
    expected = run(reference.train())
    assert oracle.relative_error(run(accelerate(layers).train()), expected) < 1e-5
    accelerate(engines, backend="torch").train()
    if runs_on_an_engine:
        assert oracle.relative_error(run(engines), expected) < 1e-5
    else:
        with pytest.raises(ArgumentError, match="cannot run dropout"):
            run(engines)


def test_gradient_checkpointing_gives_the_same_gradients():
    def gradient(model):
        model.gradient_checkpointing_enable()
        run(model.train()).square().mean().backward()
        return model.get_input_embeddings().weight.grad

    expected = gradient(small_model("opt"))
    torch.testing.assert_close(gradient(accelerate(small_model("opt"))), expected)


def test_a_layers_linear_stays_that_linear_or_raises():
    x = torch.randn(3, HIDDEN)
    reference, floats, engine = (
        model.model.decoder.layers[0]
        for model in (
            small_model("opt"),
            accelerate(small_model("opt")),
            accelerate(small_model("opt"), backend="torch"),
        )
    )
    torch.testing.assert_close(floats.fc1(x), reference.fc1(x))
    with pytest.raises(ArgumentError, match="part of an engine"):
        engine.fc1(x)


def test_a_layer_with_another_forward_is_refused():
    model = small_model("opt")
    first, second = model.model.decoder.layers
    second.forward = lambda x, *args, **kwargs: x
    with pytest.raises(CheckpointError, match=r"layers\.1 has a forward that is not"):
        accelerate(model)
    first.__class__ = type("Mine", (type(first),), {"forward": lambda self, x: x})
    with pytest.raises(CheckpointError, match=r"layers\.0 has a forward that is not"):
        accelerate(model)


@pytest.mark.parametrize("family", ["opt", "bloom", "whisper"])
def test_it_is_calibrated_measured_and_saved(family, tmp_path):
    model = small_model(family, **{"decoder_ffn_dim": 48} if family == "whisper" else {})
    batch, expected = inputs_of(model, IDS), run(model)
    if family == "whisper":
        accelerate(model, "fp8", [batch])
    else:
        errors = quantize_and_compare(model, "fp8", [batch], [batch]).errors
        assert [0 < error < 0.1 for error in errors.values()] == [True, True]
    assert 0 < oracle.relative_error(run(model), expected) < 0.15
    save_checkpoint(model, tmp_path)
    layers, x = [x.mlp for x in model.modules() if hasattr(x, "engine")], torch.randn(3, HIDDEN)
    assert torch.equal(load_mlp(tmp_path, len(layers) - 1)(x), layers[-1](x))
