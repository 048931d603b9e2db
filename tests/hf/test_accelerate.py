import copy
import gc
import weakref

import pytest
import torch
from support import oracle
from support.models import LAYERS, VOCABULARY, inputs_of, small_model
from support.ranks import on_shared_ranks

import glulam
from glulam.checkpoint import accelerate, load_mlp, save_checkpoint
from glulam.errors import ArgumentError, CheckpointError, ParallelError
from glulam.layers import MLP, MOE
from glulam.quantization import SCHEMES
from glulam.testing import run_on_ranks

IDS = torch.arange(2, 26).view(2, 12) * 7 % (VOCABULARY - 2) + 2


def outputs(model):
    with torch.no_grad():
        return model(**inputs_of(model, IDS.to(model.device)))[0]


def greedy(model, tokens=8):
    ids = IDS.to(model.device)
    mask = torch.ones_like(ids)
    return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False)


def ours(model):
    return [module for module in model.modules() if isinstance(module, MLP | MOE)]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"mlp_bias": True}),
        *[(name, {}) for name in ("gemma2", "phi3", "nemotron", "gpt2", "bert", "t5")],
        ("t5", {"feed_forward_proj": "gated-gelu"}),
        *[(name, {}) for name in ("olmo", "olmo3", "cohere", "cohere2", "exaone4", "seed_oss")],
        *[(name, {}) for name in ("ernie4_5", "hunyuan_v1_dense", "stablelm", "phi", "falcon")],
        *[(name, {}) for name in ("gpt_neox", "gptj", "starcoder2", "opt", "bloom", "whisper")],
        ("opt", {"do_layer_norm_before": False, "enable_bias": False, "ffn_dim": 32}),
        ("bloom", {"apply_residual_connection_post_layernorm": True}),
        ("vit", {}),
        ("dinov2", {}),
        ("dinov2", {"use_swiglu_ffn": True}),
    ],
)
def test_every_mlp_is_swapped_and_the_results_stay(model_type, settings):
    model = small_model(model_type, **settings)
    expected, size = outputs(model), sum(p.numel() for p in model.parameters())
    assert accelerate(model) is model
    assert len(ours(model)) == LAYERS * (2 if model.config.is_encoder_decoder else 1)
    assert sum(p.numel() for p in model.parameters()) == size
    assert oracle.relative_error(outputs(model), expected) < 1e-5
    engines = accelerate(small_model(model_type, **settings), backend="torch")
    assert not ours(engines)
    assert oracle.relative_error(outputs(engines), expected) < 1e-5


def test_generate_gives_the_same_tokens():
    model = small_model()
    expected = greedy(model)
    assert torch.equal(greedy(accelerate(model)), expected)


def test_t5_keeps_its_float32_output_in_float16():
    model = small_model("t5").half()
    for name, module in model.named_modules():
        if name.endswith(".wo"):
            module.float()
    expected = outputs(model)
    assert {mlp.dtype for mlp in ours(accelerate(model))} == {torch.float32}
    assert oracle.relative_error(outputs(model), expected) < 5e-3


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_gives_plain_fake_quantization_and_frees_the_floats(scheme):
    model, seen = small_model(), []
    reference = ours(accelerate(copy.deepcopy(model)))[1]
    with model.model.layers[1].mlp.register_forward_pre_hook(lambda _, x: seen.extend(x)):
        outputs(model)
    old = weakref.ref(model.model.layers[1].mlp.up_proj.weight.untyped_storage())
    accelerate(model, scheme, [{"input_ids": IDS}])
    gc.collect()
    assert old() is None
    assert {(m.proj.scheme.name, m.fc.weight.itemsize) for m in ours(model)} == {(scheme, 1)}
    actual = model.model.layers[1].mlp(seen[0])
    assert oracle.relative_error(actual, oracle.mlp(reference, seen[0], ours(model)[1])) < 1e-3


def test_static_scales_are_the_float_models_maxima():
    model, seen = small_model(), []
    with model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.extend(x)):
        outputs(model)
    scale = ours(accelerate(model, "fp8", IDS))[1].proj.activation_scaling_factor
    assert scale.item() == pytest.approx(seen[0].abs().max().item() / 448)


def test_exclude_takes_transformers_names():
    first, second = ours(accelerate(small_model(), "int8", exclude=["layers.0", "down_proj"]))
    assert (first.fc.scheme, second.proj.scheme) == (None, None)
    assert second.fc.scheme.name == second.gate.scheme.name == "int8"


def test_gradients_are_right_in_float_and_refused_when_quantized():
    def gradient(model):
        model(IDS, labels=IDS).loss.backward()
        return model.model.embed_tokens.weight.grad

    torch.testing.assert_close(gradient(accelerate(small_model())), gradient(small_model()))
    with pytest.raises(ArgumentError, match="gradients do not flow"):
        gradient(accelerate(small_model(), "int8"))


def test_saving_goes_through_save_checkpoint(tmp_path):
    model = accelerate(small_model(), "fp8_rowwise")
    for part in (model, model.model):
        with pytest.raises(ArgumentError, match="save_checkpoint"):
            part.save_pretrained(tmp_path)
    save_checkpoint(model, tmp_path)
    x = torch.randn(3, model.config.hidden_size)
    assert torch.equal(load_mlp(tmp_path, 1)(x), model.model.layers[1].mlp(x))


def test_layers_follow_a_cast():
    model = accelerate(small_model(), "int8").bfloat16()
    assert outputs(model).dtype == torch.bfloat16
    assert ours(model)[0].fc.weight.dtype == torch.int8


def test_an_engine_replaces_its_layer_and_refuses_what_needs_the_weights():
    model = small_model()
    expected, state = greedy(model), model.state_dict()
    accelerate(model, backend="torch")
    assert not any("mlp" in name for name, _ in model.named_parameters())
    assert torch.equal(greedy(model.to("cpu").float()), expected)
    for act in (model.state_dict, lambda: model.load_state_dict(state), model.half):
        with pytest.raises(ArgumentError, match=r"before glulam\.accelerate"):
            act()


def patch_activation(model):
    model.model.layers[1].mlp.act_fn = torch.nn.GELU()


def add_adapter(model):
    model.model.layers[1].mlp.up_proj.lora_A = torch.nn.Linear(32, 2)


def spoil_weight(model):
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.inf


@pytest.mark.parametrize(
    ("change", "arguments", "error", "message"),
    [
        (patch_activation, {}, CheckpointError, r"layers\.1\.mlp differs"),
        (add_adapter, {}, CheckpointError, "lora_A"),
        (spoil_weight, {"scheme": "int8"}, ArgumentError, "up_proj is not finite"),
        (id, {"scheme": "fp8"}, ArgumentError, "calibration="),
        (id, {"scheme": "fp8", "calibration": []}, ArgumentError, "gate_proj no data"),
        (id, {"scheme": "fp8", "calibration": ["Hello"]}, ArgumentError, "tokenize"),
        (id, {"backend": "cuda"}, ArgumentError, "unknown backend"),
        (id, {"mapping": glulam.Mapping(2, 0, tp_size=2)}, ParallelError, "mpirun -n 2"),
    ],
)
def test_a_refused_model_is_left_as_it_was(change, arguments, error, message):
    model = small_model()
    change(model)
    with pytest.raises(error, match=message):
        accelerate(model, **arguments)
    assert not ours(model)


def remove_mlp(model):
    model.model.layers[1].mlp = torch.nn.Identity()


@pytest.mark.parametrize("scheme", [None, "fp8"])
@pytest.mark.parametrize("change", [patch_activation, add_adapter, remove_mlp])
def test_exclude_skips_an_mlp_that_would_be_refused(change, scheme, tmp_path):
    model = small_model()
    change(model)
    expected, mlp = outputs(model), model.model.layers[1].mlp
    kinds = [type(x) for x in (*mlp.modules(), *mlp.parameters())]
    with pytest.raises(CheckpointError, match=r"exclude 'model\.layers\.1\.mlp'"):
        accelerate(model, scheme, [IDS], exclude=["layers.1.mlp.up_proj"])
    (swapped,) = ours(accelerate(model, scheme, [IDS], exclude=["model.layers.1.mlp"]))
    assert (swapped.fc.scheme and swapped.fc.scheme.name) == scheme
    assert [type(x) for x in (*mlp.modules(), *mlp.parameters())] == kinds
    assert oracle.relative_error(outputs(model), expected) < (0.1 if scheme else 1e-5)
    with pytest.raises(ArgumentError, match=r"skipped model\.layers\.1\.mlp"):
        save_checkpoint(model, tmp_path)


@pytest.mark.parametrize("model_type", ["mixtral", "opt", "bert"])
def test_exclude_skips_a_layer_whose_weights_are_offloaded(model_type):
    model = small_model(model_type)
    path, layer = next(x for x in model.named_modules() if x[0].endswith(".0"))
    layer.to("meta")
    assert len(ours(accelerate(model, "int8", exclude=[path]))) == LAYERS - 1
    assert not ours(layer)


def test_other_models_are_refused_by_name():
    with pytest.raises(CheckpointError, match="'gpt_bigcode'"):
        accelerate(small_model("gpt_bigcode"))
    with pytest.raises(ArgumentError, match="transformers model, not Linear"):
        accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(ArgumentError, match="accelerated already"):
        accelerate(accelerate(small_model()))


def generate_in_parallel():
    mapping = glulam.Mapping(2, glulam.mpi_rank(), tp_size=2)
    model = accelerate(small_model(), mapping=mapping)
    quantized = accelerate(small_model(), "fp8", [IDS], mapping)
    return greedy(model), outputs(quantized), sum(p.numel() for p in model.parameters())


@pytest.mark.mpi
def test_two_ranks_generate_the_same_tokens():
    model = small_model()
    whole = sum(p.numel() for p in model.parameters())
    share = sum(p.numel() for name, p in model.named_parameters() if "mlp" in name) // 2
    expected = greedy(model), outputs(accelerate(model, "fp8", [IDS]))
    for tokens, logits, size in on_shared_ranks(generate_in_parallel, 2):
        assert torch.equal(tokens, expected[0])
        assert oracle.relative_error(logits, expected[1]) < 1e-3
        assert size == whole - share


WIDE = {"hidden_size": 512, "intermediate_size": 1408, "initializer_range": 0.02}


@pytest.mark.gpu
def test_generate_runs_on_triton_in_float32_after_a_move():
    model = small_model(**WIDE).cuda()
    expected = greedy(model), outputs(model)
    model = accelerate(model.cpu()).cuda()
    assert torch.equal(greedy(model), expected[0])
    assert oracle.relative_error(outputs(model), expected[1]) < 1e-4
    assert [layer.mlp.engine.backend for layer in model.model.layers] == ["triton"] * LAYERS


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8", "int8_weight_only"])
def test_generate_runs_on_triton_with_one_copy_of_the_weights(scheme):
    model = small_model(**WIDE).bfloat16().cuda()
    expected = outputs(model)
    accelerate(copy.deepcopy(model), scheme, [IDS.cuda()])  # cuBLAS keeps its workspaces
    gc.collect()
    weights = sum(p.nbytes for name, p in model.named_parameters() if "mlp" in name)
    before = torch.cuda.memory_allocated()
    accelerate(model, scheme, [IDS.cuda()])
    gc.collect()
    kept = weights + torch.cuda.memory_allocated() - before
    assert kept < weights * (0.7 if scheme else 1.2)
    assert [layer.mlp.engine.backend for layer in model.model.layers] == ["triton"] * LAYERS
    assert oracle.relative_error(outputs(model), expected) < (0.1 if scheme == "fp8" else 0.03)
    assert greedy(model).shape == (2, 20)
    with pytest.raises(ArgumentError, match="cannot become"):
        model.model.layers[0].mlp.cpu()


def generate_on_gpus():
    mapping = glulam.Mapping(2, glulam.mpi_rank(), tp_size=2)
    model = small_model(**WIDE).to(f"cuda:{mapping.rank % torch.cuda.device_count()}")
    expected = greedy(model)
    accelerate(model, mapping=mapping)
    return greedy(model).tolist(), expected.tolist(), model.model.layers[0].mlp.engine.backend


@pytest.mark.gpu
@pytest.mark.mpi
@pytest.mark.mpi
def test_two_ranks_generate_the_same_tokens_on_triton():
    pytest.importorskip("transformers")
    for actual, expected, backend in run_on_ranks(generate_on_gpus, 2, timeout=50):
        assert (actual, backend) == (expected, "triton")
