"""An accelerated model under `torch.compile`."""

import copy
from itertools import product

import pytest
import torch
from support import oracle
from support.models import LAYERS, VOCABULARY, small_model

from glulam.checkpoint import accelerate
from glulam.errors import ArgumentError

IDS = torch.arange(2, 26).view(2, 12) * 7 % (VOCABULARY - 2) + 2


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def whole(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    ("family", "backend"), [*product(["llama", "gpt2", "bert"], [None, "torch"]), ("opt", "torch")]
)
@torch.no_grad()
def test_a_model_compiles_whole(family, backend):
    reference = small_model(family)
    compiled = whole(accelerate(small_model(family), backend=backend).forward)
    for ids in (IDS, IDS[:, :5]):
        assert oracle.relative_error(compiled(ids)[0], reference(ids)[0]) < 1e-5


@pytest.mark.parametrize("form", [{"backend": "torch"}, {"scheme": "int8"}])
def test_with_gradients_on_only_backward_is_refused(form):
    model = accelerate(small_model(), **form)
    logits = whole(model.forward)(IDS).logits
    assert oracle.relative_error(logits, model(IDS).logits) < 1e-5
    with pytest.raises(ArgumentError, match="gradients do not flow"):
        logits.sum().backward()


@torch.no_grad()
def test_the_first_compiled_call_may_build_the_engines():
    model = accelerate(small_model("gpt2").train(), backend="torch").eval()
    assert model.transformer.h[0].mlp.engine is None
    compiled, expected = whole(model.forward), small_model("gpt2")(IDS).logits
    for _ in range(2):
        assert oracle.relative_error(compiled(IDS).logits, expected) < 1e-5
        assert model.transformer.h[0].mlp.engine.backend == "torch"


@torch.no_grad()
def test_layers_and_copies_share_compiled_code_but_not_engines():
    model = copy.deepcopy(accelerate(small_model(), backend="torch"))
    compiled, x = whole(lambda mlp, x: mlp(x)), torch.randn(3, model.config.hidden_size)
    with torch._dynamo.config.patch(recompile_limit=1):
        for layer in model.model.layers:
            assert torch.equal(compiled(layer.mlp, x), layer.mlp(x))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@torch.no_grad()
def test_a_model_of_triton_engines_compiles_whole(mode):
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "initializer_range": 0.02}
    reference, model = small_model(**sizes).cuda(), accelerate(small_model(**sizes)).cuda()
    compiled = torch.compile(model.forward, fullgraph=True, mode=mode)
    for shift in range(5):  # builds the engines, compiles again, warms up, captures and replays
        ids = IDS.roll(shift, 1).cuda()
        actual = compiled(ids, use_cache=False).logits.clone()
        assert oracle.relative_error(actual, reference(ids).logits) < 1e-4
    assert [layer.mlp.engine.backend for layer in model.model.layers] == ["triton"] * LAYERS
