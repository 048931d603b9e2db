"""`plugin`, `_common` and `_utils`, as TensorRT-LLM's build scripts use them."""

import json

import numpy as np
import pytest
import torch

import glulam
from glulam import _utils
from glulam._common import default_net, precision, serialize_engine
from glulam.errors import ArgumentError
from glulam.plugin import PluginConfig
from glulam.plugin.plugin import ContextFMHAType


def test_options_that_choose_a_path_are_off_only_while_recording(tmp_path):
    builder = glulam.Builder()
    network = builder.create_network()
    network.plugin_config = plugins = PluginConfig.from_dict({"user_buffer": "enable"})
    plugins.set_gpt_attention_plugin("bfloat16").set_context_fmha(ContextFMHAType.enabled)
    with glulam.net_guard(network), precision("float16"):
        inside = default_net().plugin_config
        inside.gemm_swiglu_plugin = "fp8"
        assert not (inside.gpt_attention_plugin or inside.user_buffer)
        assert inside.gemm_swiglu_plugin is None
        (glulam.Tensor("x", "float32", [1]) + 1).mark_output("y")
    config = builder.create_builder_config(
        "float32", None, 1, False, False, False, 3, backend="torch"
    )
    assert (config.strongly_typed, config.opt_level) == (False, 3)
    serialize_engine(builder.build_engine(network, config), tmp_path / "plan")
    session = glulam.runtime.Session.from_serialized_engine((tmp_path / "plan").read_bytes())
    assert session._debug_run({"x": torch.tensor([1e-4])})["y"] > 1

    builder.save_config(config, tmp_path / "config.json")
    saved = json.loads((tmp_path / "config.json").read_text())["plugin_config"]
    wanted = {"gpt_attention_plugin": "bfloat16", "gemm_swiglu_plugin": "fp8", "user_buffer": True}
    assert saved.items() >= wanted.items() and plugins.gpt_attention_plugin == "bfloat16"
    plugins.to_legacy_setting()
    assert plugins.to_dict() == PluginConfig.from_dict({"gemm_plugin": "disable"}).to_dict()


def test_the_small_helpers():
    assert [_utils.pad_vocab_size(n, 4) for n in (8, 9)] == [8, 12]
    assert _utils.dim_resolve_negative((0, -1), 3) == (0, 2)
    assert _utils.dims_array([2]).dtype == np.int64
    halves = _utils.bf16_array([0.5, 257])
    assert _utils.numpy_to_dtype(halves, "float32").tolist() == [0.5, 256]
    parameter = glulam.Parameter(shape=[1])
    _utils.set_obj_attrs(parameter, {"output_dim": 0})
    assert parameter.output_dim == 0
    with pytest.raises(ArgumentError, match="already has an attribute output_dim"):
        _utils.set_obj_attrs(parameter, {"output_dim": 1})
