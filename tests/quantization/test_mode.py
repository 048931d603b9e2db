"""QuantMode's bit values, predicates and constructors are TensorRT-LLM's."""

import pytest

from glulam.errors import ArgumentError
from glulam.quantization import QuantAlgo, QuantMode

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
    with pytest.raises(ArgumentError, match="unknown quant_algo 'W4A16_AWQ'"):
        QuantMode.from_quant_algo("W4A16_AWQ")


@pytest.mark.parametrize("option", ["quantize_activations", "per_token", "per_channel"])
def test_a_description_that_lacks_its_basis_is_refused(option):
    with pytest.raises(ValueError, match=option):
        QuantMode.from_description(**{option: True})
