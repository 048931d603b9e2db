"""Builder's options, profiles and refitting, and the names that TensorRT-LLM programs import."""

import importlib
import json

import numpy as np
import pytest
import torch
from support.networks import BACKENDS, gated, needs_tensorrt, plan_of, record, run_plan

import glulam
from glulam import _utils
from glulam.backends.tensorrt import api, progress, refit
from glulam.backends.tensorrt.build import translated
from glulam.errors import ArgumentError
from glulam.graph.plugin_config import SETTERS
from glulam.layers import GatedMLP
from glulam.quantization import SCHEMES, QuantMode
from glulam.testing import assert_close

UPSTREAM_NAMES = {
    "glulam": "Builder BuilderConfig Network net_guard default_net default_trtnet Tensor constant "
    "Module Parameter Mapping mpi_rank mpi_world_size str_dtype_to_trt logger",
    "glulam.builder": "Builder BuilderConfig",
    "glulam.network": "Network net_guard",
    "glulam.logger": "logger set_level",
    "glulam.module": "Module ModuleList",
    "glulam.parameter": "Parameter",
    "glulam.mapping": "Mapping",
    "glulam.layers": "ColumnLinear Linear RowLinear MLP GatedMLP FusedGatedMLP",
    "glulam.layers.linear": "ColumnLinear Linear RowLinear",
    "glulam.layers.mlp": "MLP GatedMLP FusedGatedMLP",
    "glulam.functional": "ACT2FN Tensor gelu silu swiglu matmul cast chunk split concat allreduce "
    "allgather is_gated_activation non_gated_version",
    "glulam.quantization": "QuantMode QuantAlgo",
    "glulam.quantization.mode": "QuantMode QuantAlgo",
    "glulam.quantization.layers": "FP8Linear FP8RowLinear",
    "glulam.quantization.functional": "quantize dequantize",
    "glulam.runtime": "Session TensorInfo",
    "glulam._utils": "str_dtype_to_np str_dtype_to_torch torch_to_numpy trt_dtype_to_torch",
}


@pytest.mark.parametrize("path", UPSTREAM_NAMES)
def test_upstream_names_are_attributes_of_the_package(path):
    module = glulam
    for part in path.split(".")[1:]:
        module = getattr(module, part)
    assert module is importlib.import_module(path)
    assert not [name for name in UPSTREAM_NAMES[path].split() if not hasattr(module, name)]


@needs_tensorrt
@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "fp8", "int8", "int32", "bool"])
def test_dtype_helpers_agree_with_tensorrt_and_keep_the_bits(name):
    trt_dtype, dtype = getattr(api.library(), name), _utils.str_dtype_to_torch(name)
    assert _utils.str_dtype_to_trt(name) == _utils.torch_dtype_to_trt(dtype) == trt_dtype
    assert _utils.np_dtype_to_trt(_utils.trt_dtype_to_np(trt_dtype)) == trt_dtype
    assert _utils.trt_dtype_to_str(trt_dtype) == name
    x = torch.tensor([[0.0, 1.0], [3.0, 1.0]]).to(dtype).T
    array = _utils.torch_to_numpy(x)
    assert array.dtype == _utils.str_dtype_to_np(name) and array.itemsize == trt_dtype.itemsize
    assert torch.equal(_utils.numpy_to_torch(array).float(), x.float())


def test_options_and_plugin_calls_are_kept_and_saved(tmp_path):
    builder, network = record(GatedMLP(8, 20, "silu"))
    plugins = network.plugin_config
    assert plugins.gemm_plugin is False
    assert all(getattr(plugins, method)() is plugins for method in SETTERS)
    plugins.set_gemm_plugin(dtype="bfloat16").set_nccl_plugin("float32", True)
    plugins.enable_paged_kv_cache(32).lookup_plugin = None
    with pytest.raises(AttributeError, match="set_gemm_plugin"):
        plugins.set_gem_plugin()
    config = builder.create_builder_config(
        name="llama", precision=np.float16, backend="torch", fp8=True, quant_mode=QuantMode.FP8_QDQ
    )
    assert (config.name, config.precision, config.tensor_parallel) == ("llama", "float16", 1)
    builder.build_engine(network, config)
    glulam.Builder.save_config(config, tmp_path / "config.json")
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["builder_config"].items() >= {"name": "llama", "quant_mode": 256}.items()
    wanted = {"gemm_plugin": "bfloat16", "use_custom_all_reduce": True, "tokens_per_block": 32}
    assert saved["plugin_config"].items() >= wanted.items()
    assert not builder.save_timing_cache(config, tmp_path / "cache")


@pytest.mark.parametrize(
    ("option", "message"),
    [({"opt_level": 6}, "0 to 5"), ({"backend": "cuda"}, "triton"), ({"precision": "fp8"}, "fp8")],
)
def test_a_wrong_option_is_refused(option, message):
    with pytest.raises(ArgumentError, match=message):
        glulam.Builder().create_builder_config(**option)


@needs_tensorrt
def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("HOME", str(tmp_path))
    caplog.set_level("INFO", "glulam")
    builder = glulam.Builder()
    for exists in (False, True):
        caplog.clear()
        config = builder.create_builder_config(timing_cache="~/model.cache", backend="tensorrt")
        assert builder.save_timing_cache(config, "~/model.cache")
        assert ("no timing cache" not in caplog.text) == exists
    builder.save_config(config, "~/config.json")
    assert (tmp_path / "config.json").is_file() and (tmp_path / "model.cache").is_file()


@needs_tensorrt
@pytest.mark.filterwarnings("error")
def test_timing_cache_and_optimization_level_reach_tensorrt(tmp_path):
    builder, network = record(GatedMLP(8, 20, "silu"))
    path = tmp_path / "model.cache"
    for _ in ("before the file exists", "from the file"):
        config = builder.create_builder_config(timing_cache=path, opt_level=1, backend="tensorrt")
        assert config.trt_builder_config.builder_optimization_level == 1
        builder.build_engine(network, config)
        assert builder.save_timing_cache(config, path) and path.stat().st_size
    with api.timing_cache_calls():
        cache = config.trt_builder_config.get_timing_cache()
    assert plan_of(builder, network, "tensorrt", timing_cache=cache)


@needs_tensorrt
def test_a_config_serves_many_networks_until_its_tensorrt_side_is_taken():
    builder, narrow = record(GatedMLP(8, 20, "silu"))
    _, wide = record(GatedMLP(16, 20, "silu"), tokens=[(1, 1, 4), (5, 8, 8)])
    config = builder.create_builder_config(backend="tensorrt")
    assert builder.build_engine(narrow, config) and builder.build_engine(wide, config)
    assert config.trt_builder_config.num_optimization_profiles == 0
    assert builder.build_engine(wide, config) and builder.build_engine(wide, config)
    assert config.trt_builder_config.num_optimization_profiles == 2
    with pytest.raises(ArgumentError, match="profiles of another network"):
        builder.build_engine(narrow, config)


@needs_tensorrt
def test_a_build_reports_its_progress_and_can_be_interrupted():
    builder, network = record(GatedMLP(8, 20, "silu"))
    shares = []
    with progress.reporting(shares.append):
        plan_of(builder, network, "tensorrt")
    assert len(shares) > 10 and 0 < shares[0] < 0.2 and 0.8 < shares[-1] <= 1

    def press_control_c(share):
        raise KeyboardInterrupt

    with progress.reporting(press_control_c), pytest.raises(KeyboardInterrupt):
        plan_of(builder, network, "tensorrt")


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_input_finds_its_profile(backend):
    mlp = GatedMLP(16, 32, "silu")
    plan = plan_of(*record(mlp, tokens=[1, (8, 16, 32)]), backend)
    session = glulam.runtime.Session.from_serialized_engine(plan)
    x = torch.randn(32, 16, device="cpu" if backend == "torch" else "cuda")
    for tokens in (20, 1, 32):
        assert_close(session._debug_run({"x": x[:tokens]})["y"], gated(mlp, x[:tokens]))
        with pytest.raises(ArgumentError, match=r"\[1, 16\] or \[8\.\.32, 16\]"):
            session._debug_run({"x": x[:4]})


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_refitted_engine_gives_the_new_weights_result(backend, scheme):
    x = torch.randn(16, 128).half()
    old, new = (GatedMLP(128, 256, "silu", dtype="float16") for _ in range(2))
    new.fc.weight.value = 3 * new.fc.weight  # so that the scales change as well
    expected = gated(new, x)
    if scheme:
        old, new = (
            glulam.quantize_model(old, scheme, [x / 4]),
            glulam.quantize_model(new, scheme, [x]),
        )
    plan = plan_of(*record(old, "float16"), backend, use_refit=True)
    builder, network = record(new, "float16")
    refitted = builder.refit_engine(network, plan)
    assert_close(run_plan(refitted, backend, x=x)["y"], expected, scheme=scheme)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_network_is_refitted_after_its_weights_change_but_no_other(backend):
    mlp, x = GatedMLP(16, 32, "silu"), torch.randn(4, 16)
    builder, network = record(mlp)
    plan, before = plan_of(builder, network, backend, use_refit=True), gated(mlp, x)
    mlp.proj.weight.value = torch.randn(16, 32)
    assert_close(run_plan(builder.refit_engine(network, plan), backend, x=x)["y"], gated(mlp, x))
    assert_close(run_plan(plan, backend, x=x)["y"], before)
    with pytest.raises(ArgumentError, match="build a new engine"):
        builder.refit_engine(record(GatedMLP(8, 32, "silu"))[1], plan)


@needs_tensorrt
def test_tensorrt_refuses_to_refit_another_activation_or_a_plain_plan(device):
    builder, network = record(GatedMLP(16, 32, "silu"))
    with pytest.raises(ArgumentError, match="use_refit=True"):
        builder.refit_engine(network, plan_of(builder, network, "tensorrt"))
    plan = plan_of(builder, network, "tensorrt", use_refit=True)
    with pytest.raises(ArgumentError, match="more than its weights"):
        builder.refit_engine(record(GatedMLP(16, 32, "relu"))[1], plan)


@needs_tensorrt
def test_weights_take_their_parameters_names_and_the_structure_ignores_their_values():
    def translator(act):
        mlp = glulam.quantize_model(GatedMLP(16, 32, act), "fp8", [torch.randn(4, 16)])
        return translated(record(mlp)[1])

    silu = translator("silu")
    refit.prepare(silu)
    names = {"fc.weight", "proj.bias", "gate.weights_scaling_factor:scalar"}
    assert names < set(refit.named_weights(silu))
    digests = [refit.structure_of(t) for t in (silu, translator("silu"), translator("relu"))]
    assert digests[0] == digests[1] != digests[2]


@needs_tensorrt
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_a_tensorrt_plan_is_refitted_by_building_it_again(caplog):
    mlp = GatedMLP(8, 20, "silu")
    builder, network = record(mlp)
    plan = plan_of(builder, network, "tensorrt", use_refit=True)
    assert "refit_engine will build it again" in caplog.text
    for value in (0.123, 0.456):
        mlp.proj.bias.value = bias = np.linspace(value, 1, 8, dtype=np.float32)
        assert bias.tobytes() not in plan
        plan = builder.refit_engine(network, plan)
        assert bias.tobytes() in plan
