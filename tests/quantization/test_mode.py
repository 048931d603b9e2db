"""QuantMode's bit values, predicates and constructors are TensorRT-LLM's."""

import pytest

from glulam.errors import ArgumentError
from glulam.quantization import QuantAlgo, QuantMode, schemes
from glulam.quantization.schemes import as_scheme

PREDICATES = [name for name in vars(QuantMode) if name.startswith(("has_", "is_"))]
STATIC = "has_act_static_scaling"
WEIGHTS = "has_any_quant has_act_or_weight_quant has_weight_quant"
PER_ROW = "has_per_token_dynamic_scaling has_per_channel_scaling"
INT8_ONLY = f"{STATIC} {WEIGHTS} is_weight_only is_int8_weight_only"
INT4_ONLY = f"{STATIC} {WEIGHTS} is_weight_only is_int4_weight_only"
CACHE = f"{STATIC} has_any_quant has_kv_cache_quant"


@pytest.mark.parametrize(
    ("mode", "bits", "true"),
    [
        (QuantMode.from_description(), 0, STATIC),
        (QuantMode.use_weight_only(), 2, INT8_ONLY),
        (QuantMode.use_weight_only(use_int4_weights=True), 1, INT4_ONLY),
        (
            QuantMode.use_weight_only(True, per_group=True),
            33,
            f"{INT4_ONLY} is_int4_weight_only_per_group has_per_group_scaling",
        ),
        (
            QuantMode.from_description(True, per_group=True),
            34,
            f"{INT8_ONLY} is_int8_weight_only_per_group has_per_group_scaling",
        ),
        (QuantMode.use_smooth_quant(), 6, f"{STATIC} {WEIGHTS} has_act_and_weight_quant"),
        (
            QuantMode.use_smooth_quant(True, True),
            30,
            f"{PER_ROW} {WEIGHTS} has_act_and_weight_quant",
        ),
        (QuantMode(0).set_int8_kv_cache(), 64, f"{CACHE} has_int8_kv_cache"),
        (QuantMode(0).set_fp8_kv_cache(), 128, f"{CACHE} has_fp8_kv_cache"),
        (QuantMode(0).set_fp4_kv_cache(), 8192, f"{CACHE} has_fp4_kv_cache"),
        (QuantMode.from_description(use_nvfp4=True), 4096, f"{STATIC} has_any_quant has_nvfp4"),
        (
            QuantMode.from_description(use_w4a16_mxfp4=True),
            131072,
            f"{STATIC} has_any_quant has_mxfp4 has_w4a16_mxfp4",
        ),
        (QuantMode(0).set_fp8_qdq(), 256, f"{STATIC} has_any_quant has_fp8_qdq"),
        (QuantMode(0).set_fp8_rowwise(), 536, f"{PER_ROW} has_any_quant has_fp8_rowwise"),
        (
            QuantMode.from_quant_algo(QuantAlgo.FP8_BLOCK_SCALES),
            1024,
            f"{STATIC} has_any_quant has_fp8_block_scales",
        ),
    ],
)
def test_a_mode_has_its_bits_and_just_these_properties(mode, bits, true):
    assert mode == bits and isinstance(mode, QuantMode)
    assert {name for name in PREDICATES if getattr(mode, name)()} == set(true.split())


def test_a_checkpoints_two_names_make_one_mode():
    assert QuantMode.from_quant_algo("FP8", "FP8") == 256 + 128
    assert QuantMode.from_quant_algo("W8A16", "INT8") == 2 + 64
    assert not QuantMode.from_quant_algo(None, "INT8").has_any_quant(exclude_kv_cache=True)
    with pytest.raises(ArgumentError, match="unknown quant_algo 'W3A16'"):
        QuantMode.from_quant_algo("W3A16")


@pytest.mark.parametrize(
    ("algo", "bits", "weights", "inputs"),
    [
        ("W4A16", 1, "int4 per row", None),
        ("W4A16_AWQ", 33, "int4 1x128", None),
        ("W4A16_GPTQ", 33, "int4 1x128", None),
        ("W4A8_AWQ", 33, "int4 1x128", None),
        ("NVFP4", 4096, "nvfp4 1x16", None),
        ("W4A8_NVFP4_FP8", 16384, "nvfp4 1x16", None),
        ("W4A8_MXFP4_FP8", 32768, "mxfp4 1x32", None),
        ("W4A8_MXFP4_MXFP8", 65536, "mxfp4 1x32", None),
        ("W4A16_MXFP4", 131072, "mxfp4 1x32", None),
        ("W8A8_SQ_PER_TENSOR_PLUGIN", 6, "int8 per tensor", "int8 per tensor"),
        ("W8A8_SQ_PER_CHANNEL", 14, "int8 per row", "int8 per tensor"),
        ("W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN", 14, "int8 per row", "int8 per tensor"),
        ("W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN", 22, "int8 per tensor", "int8 per row"),
        ("W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", 30, "int8 per row", "int8 per row"),
    ],
)
def test_an_algo_and_its_mode_name_one_scheme(algo, bits, weights, inputs):
    assert QuantMode.from_quant_algo(QuantAlgo[algo]) == bits
    scheme = as_scheme(QuantAlgo[algo])
    assert scheme == as_scheme(QuantMode(bits))
    assert (str(scheme.weight), scheme.activation and str(scheme.activation)) == (weights, inputs)
    assert scheme.static == (inputs == "int8 per tensor")


def test_a_name_that_quantizes_inputs_too_says_that_it_runs_weight_only(caplog):
    schemes._weight_only.cache_clear()
    for name in (QuantMode.NVFP4, "NVFP4", "nvfp4_weight_only", "W4A16_MXFP4"):
        as_scheme(name)
    assert caplog.messages == [
        "NVFP4 runs weight-only, as nvfp4_weight_only: its inputs stay floats"
    ]


def test_eight_bits_in_groups_have_a_name_and_no_scheme():
    assert QuantMode.from_quant_algo(QuantAlgo.W8A16_GPTQ) == 34
    with pytest.raises(ArgumentError, match="PER_GROUP: 34> is not implemented"):
        as_scheme(QuantAlgo.W8A16_GPTQ)


@pytest.mark.parametrize("option", ["quantize_activations", "per_token", "per_channel"])
def test_a_description_that_lacks_its_basis_is_refused(option):
    with pytest.raises(ValueError, match=option):
        QuantMode.from_description(**{option: True})
