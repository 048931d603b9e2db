"""Published models from the hub, and a hub that does not answer."""

import socket

import pytest
import torch
from support import oracle
from support.models import from_hub, their_mlps

from glulam.checkpoint import HubUnreachableError, accelerate, load_mlp
from glulam.checkpoint.files import Files
from glulam.hf.pretrained import Pretrained
from glulam.hf.texts import calibration_text, checking_text

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("distilbert/distilgpt2", (0, 5)),
        ("google-bert/bert-base-uncased", (0, 11)),
        ("google/flan-t5-small", (0, 7, 8, 15)),
    ],
)
def test_real_layers_match_transformers(name, layers):
    assert_layers_match(from_hub(Pretrained, name), name, layers)


def assert_layers_match(source, name, layers):
    theirs = their_mlps(source.model)
    assert len(theirs) == layers[-1] + 1
    for layer in layers:
        x = source.mlp_inputs(layer, checking_text().content, 16)
        assert len(x) == 16
        assert oracle.relative_error(load_mlp(name, layer, "float32")(x), theirs[layer](x)) < 1e-5


def test_smollm2_matches_transformers_and_generates_the_same_tokens():
    source = from_hub(Pretrained, SMOL)
    assert_layers_match(source, SMOL, (0, 3, 29))
    prompt = source.tokenizer("The three primary colours are", return_tensors="pt")
    expected = source.model.generate(**prompt, max_new_tokens=16, do_sample=False)
    actual = accelerate(source.model).generate(**prompt, max_new_tokens=16, do_sample=False)
    assert torch.equal(actual, expected)


def test_the_two_texts_share_no_paragraph():
    first, second = (
        set(text().content.split("\n\n")) for text in (calibration_text, checking_text)
    )
    assert min(len(first), len(second)) > 100
    assert not first & second


@pytest.fixture
def dead_hub(monkeypatch):
    """Points the client at a port of our own that refuses connections."""
    constants = pytest.importorskip("huggingface_hub.constants")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)

        def cut_off():
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

        yield cut_off


def test_without_the_hub_only_cached_models_load(dead_hub):
    expected = from_hub(load_mlp, SMOL)
    dead_hub()
    assert Files(SMOL).offline
    assert torch.equal(load_mlp(SMOL).fc.weight, expected.fc.weight)
    with pytest.raises(HubUnreachableError, match="the hub cannot be reached"):
        load_mlp("nobody/never-fetched")
