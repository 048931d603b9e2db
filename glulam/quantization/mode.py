"""TensorRT-LLM's two ways to name a quantization: `QuantAlgo` and the `QuantMode` flags."""

from __future__ import annotations

from enum import IntFlag, StrEnum

from glulam.errors import ArgumentError, unknown

__all__ = ["QuantAlgo", "QuantMode"]


class QuantAlgo(StrEnum):
    """The `quant_algo` names of TensorRT-LLM checkpoints. INT8 names a KV cache only."""

    NO_QUANT = "NO_QUANT"
    FP8 = "FP8"
    FP8_PER_CHANNEL_PER_TOKEN = "FP8_PER_CHANNEL_PER_TOKEN"
    FP8_BLOCK_SCALES = "FP8_BLOCK_SCALES"
    W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"
    W8A8_SQ_PER_CHANNEL = "W8A8_SQ_PER_CHANNEL"
    W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN = "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN"
    W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN = "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN"
    W8A8_SQ_PER_TENSOR_PLUGIN = "W8A8_SQ_PER_TENSOR_PLUGIN"
    W8A16 = "W8A16"
    W8A16_GPTQ = "W8A16_GPTQ"
    W4A16 = "W4A16"
    W4A16_AWQ = "W4A16_AWQ"
    W4A16_GPTQ = "W4A16_GPTQ"
    W4A8_AWQ = "W4A8_AWQ"
    NVFP4 = "NVFP4"
    W4A8_NVFP4_FP8 = "W4A8_NVFP4_FP8"
    W4A8_MXFP4_FP8 = "W4A8_MXFP4_FP8"
    W4A8_MXFP4_MXFP8 = "W4A8_MXFP4_MXFP8"
    W4A16_MXFP4 = "W4A16_MXFP4"
    INT8 = "INT8"


class QuantMode(IntFlag):
    """What is quantized and how, with TensorRT-LLM's bit values."""

    NONE = 0
    INT4_WEIGHTS = 1
    INT8_WEIGHTS = 2
    ACTIVATIONS = 4
    PER_CHANNEL = 8
    PER_TOKEN = 16
    PER_GROUP = 32
    INT8_KV_CACHE = 64
    FP8_KV_CACHE = 128
    FP8_QDQ = 256
    FP8_ROWWISE = 512
    FP8_1x128_128x128 = 1024
    W4A8_QSERVE = 2048
    NVFP4 = 4096
    NVFP4_KV_CACHE = 8192
    W4A8_NVFP4_FP8 = 16384
    W4A8_MXFP4_FP8 = 32768
    W4A8_MXFP4_MXFP8 = 65536
    W4A16_MXFP4 = 131072

    def _integer_parts(self) -> QuantMode:
        return self & (QuantMode.INT4_WEIGHTS | QuantMode.INT8_WEIGHTS | QuantMode.ACTIVATIONS)

    def is_int8_weight_only(self) -> bool:
        return self._integer_parts() == QuantMode.INT8_WEIGHTS

    def is_int4_weight_only(self) -> bool:
        return self._integer_parts() == QuantMode.INT4_WEIGHTS

    def is_weight_only(self) -> bool:
        return self.is_int8_weight_only() or self.is_int4_weight_only()

    def is_int8_weight_only_per_group(self) -> bool:
        return self.is_int8_weight_only() and self.has_per_group_scaling()

    def is_int4_weight_only_per_group(self) -> bool:
        return self.is_int4_weight_only() and self.has_per_group_scaling()

    def has_act_and_weight_quant(self) -> bool:
        return self._integer_parts() == QuantMode.INT8_WEIGHTS | QuantMode.ACTIVATIONS

    def has_act_or_weight_quant(self) -> bool:
        return bool(self._integer_parts())

    def has_per_token_dynamic_scaling(self) -> bool:
        return QuantMode.PER_TOKEN in self

    def has_act_static_scaling(self) -> bool:
        return not (self.has_per_token_dynamic_scaling() or self.has_fp8_rowwise())

    def has_per_channel_scaling(self) -> bool:
        return QuantMode.PER_CHANNEL in self

    def has_per_group_scaling(self) -> bool:
        return QuantMode.PER_GROUP in self

    def has_int8_kv_cache(self) -> bool:
        return QuantMode.INT8_KV_CACHE in self

    def has_fp8_kv_cache(self) -> bool:
        return QuantMode.FP8_KV_CACHE in self

    def has_fp4_kv_cache(self) -> bool:
        return QuantMode.NVFP4_KV_CACHE in self

    def has_kv_cache_quant(self) -> bool:
        return self.has_int8_kv_cache() or self.has_fp8_kv_cache() or self.has_fp4_kv_cache()

    def has_fp8_qdq(self) -> bool:
        return QuantMode.FP8_QDQ in self

    def has_fp8_rowwise(self) -> bool:
        return QuantMode.FP8_ROWWISE in self

    def has_fp8_block_scales(self) -> bool:
        return QuantMode.FP8_1x128_128x128 in self

    def is_qserve_w4a8(self) -> bool:
        return QuantMode.W4A8_QSERVE in self

    def has_nvfp4(self) -> bool:
        return QuantMode.NVFP4 in self

    def has_w4a8_nvfp4_fp8(self) -> bool:
        return QuantMode.W4A8_NVFP4_FP8 in self

    def has_w4a8_mxfp4_fp8(self) -> bool:
        return QuantMode.W4A8_MXFP4_FP8 in self

    def has_w4a8_mxfp4_mxfp8(self) -> bool:
        return QuantMode.W4A8_MXFP4_MXFP8 in self

    def has_w4a16_mxfp4(self) -> bool:
        return QuantMode.W4A16_MXFP4 in self

    def has_mxfp4(self) -> bool:
        return self.has_w4a8_mxfp4_fp8() or self.has_w4a8_mxfp4_mxfp8() or self.has_w4a16_mxfp4()

    def has_weight_quant(self) -> bool:
        return bool(self & (QuantMode.INT4_WEIGHTS | QuantMode.INT8_WEIGHTS))

    def has_any_quant(self, exclude_kv_cache: bool = False) -> bool:
        fp8 = self.has_fp8_qdq() or self.has_fp8_rowwise() or self.has_fp8_block_scales()
        fp4 = self.has_nvfp4() or self.has_w4a8_nvfp4_fp8() or self.has_mxfp4()
        cache = self.has_kv_cache_quant() and not exclude_kv_cache
        return self.has_act_or_weight_quant() or self.is_qserve_w4a8() or fp8 or fp4 or cache

    def set_int8_kv_cache(self) -> QuantMode:
        return self | QuantMode.INT8_KV_CACHE

    def set_fp8_kv_cache(self) -> QuantMode:
        return self | QuantMode.FP8_KV_CACHE

    def set_fp4_kv_cache(self) -> QuantMode:
        return self | QuantMode.NVFP4_KV_CACHE

    def set_fp8_qdq(self) -> QuantMode:
        return self | QuantMode.FP8_QDQ

    def set_fp8_rowwise(self) -> QuantMode:
        return self | QuantMode.FP8_ROWWISE | QuantMode.PER_TOKEN | QuantMode.PER_CHANNEL

    @staticmethod
    def from_description(
        quantize_weights: bool = False,
        quantize_activations: bool = False,
        per_token: bool = False,
        per_channel: bool = False,
        per_group: bool = False,
        use_int4_weights: bool = False,
        use_int8_kv_cache: bool = False,
        use_fp8_kv_cache: bool = False,
        use_fp8_qdq: bool = False,
        use_fp8_block_scales: bool = False,
        use_fp8_rowwise: bool = False,
        use_nvfp4: bool = False,
        use_w4a8_nvfp4_fp8: bool = False,
        use_w4a8_qserve: bool = False,
        use_w4a8_mxfp4_fp8: bool = False,
        use_w4a8_mxfp4_mxfp8: bool = False,
        use_w4a16_mxfp4: bool = False,
    ) -> QuantMode:
        """The mode with these properties."""
        if quantize_activations and not quantize_weights:
            raise ArgumentError("quantize_activations needs quantize_weights")
        if (per_token or per_channel) and not quantize_activations:
            raise ArgumentError("per_token and per_channel need quantize_activations")
        wanted = {
            QuantMode.INT4_WEIGHTS: quantize_weights and use_int4_weights,
            QuantMode.INT8_WEIGHTS: quantize_weights and not use_int4_weights,
            QuantMode.ACTIVATIONS: quantize_activations,
            QuantMode.PER_CHANNEL: per_channel,
            QuantMode.PER_TOKEN: per_token,
            QuantMode.PER_GROUP: per_group,
            QuantMode.INT8_KV_CACHE: use_int8_kv_cache,
            QuantMode.FP8_KV_CACHE: use_fp8_kv_cache,
            QuantMode.FP8_QDQ: use_fp8_qdq,
            QuantMode.FP8_1x128_128x128: use_fp8_block_scales,
            QuantMode.NVFP4: use_nvfp4,
            QuantMode.W4A8_NVFP4_FP8: use_w4a8_nvfp4_fp8,
            QuantMode.W4A8_QSERVE: use_w4a8_qserve,
            QuantMode.W4A8_MXFP4_FP8: use_w4a8_mxfp4_fp8,
            QuantMode.W4A8_MXFP4_MXFP8: use_w4a8_mxfp4_mxfp8,
            QuantMode.W4A16_MXFP4: use_w4a16_mxfp4,
        }
        mode = QuantMode(sum(flag for flag, chosen in wanted.items() if chosen))
        return mode.set_fp8_rowwise() if use_fp8_rowwise else mode

    @staticmethod
    def use_smooth_quant(per_token: bool = False, per_channel: bool = False) -> QuantMode:
        return QuantMode.from_description(True, True, per_token, per_channel)

    @staticmethod
    def use_weight_only(use_int4_weights: bool = False, per_group: bool = False) -> QuantMode:
        return QuantMode.from_description(
            quantize_weights=True, per_group=per_group, use_int4_weights=use_int4_weights
        )

    @staticmethod
    def from_quant_algo(
        quant_algo: str | None = None, kv_cache_quant_algo: str | None = None
    ) -> QuantMode:
        """The mode for a checkpoint's `quant_algo` and `kv_cache_quant_algo`."""
        return _look_up("quant_algo", quant_algo, _LAYER_MODES) | _look_up(
            "kv_cache_quant_algo", kv_cache_quant_algo, _CACHE_MODES
        )


_LAYER_MODES: dict[str, QuantMode] = {
    QuantAlgo.NO_QUANT: QuantMode.NONE,
    QuantAlgo.FP8: QuantMode.FP8_QDQ,
    QuantAlgo.FP8_PER_CHANNEL_PER_TOKEN: QuantMode.NONE.set_fp8_rowwise(),
    QuantAlgo.FP8_BLOCK_SCALES: QuantMode.FP8_1x128_128x128,
    QuantAlgo.W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN: QuantMode.use_smooth_quant(True, True),
    QuantAlgo.W8A8_SQ_PER_CHANNEL: QuantMode.use_smooth_quant(per_channel=True),
    QuantAlgo.W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN: QuantMode.use_smooth_quant(per_channel=True),
    QuantAlgo.W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN: QuantMode.use_smooth_quant(per_token=True),
    QuantAlgo.W8A8_SQ_PER_TENSOR_PLUGIN: QuantMode.use_smooth_quant(),
    QuantAlgo.W8A16: QuantMode.use_weight_only(),
    QuantAlgo.W8A16_GPTQ: QuantMode.use_weight_only(per_group=True),
    QuantAlgo.W4A16: QuantMode.use_weight_only(True),
    QuantAlgo.W4A16_AWQ: QuantMode.use_weight_only(True, per_group=True),
    QuantAlgo.W4A16_GPTQ: QuantMode.use_weight_only(True, per_group=True),
    QuantAlgo.W4A8_AWQ: QuantMode.use_weight_only(True, per_group=True),
    QuantAlgo.NVFP4: QuantMode.NVFP4,
    QuantAlgo.W4A8_NVFP4_FP8: QuantMode.W4A8_NVFP4_FP8,
    QuantAlgo.W4A8_MXFP4_FP8: QuantMode.W4A8_MXFP4_FP8,
    QuantAlgo.W4A8_MXFP4_MXFP8: QuantMode.W4A8_MXFP4_MXFP8,
    QuantAlgo.W4A16_MXFP4: QuantMode.W4A16_MXFP4,
}
_CACHE_MODES: dict[str, QuantMode] = {
    QuantAlgo.INT8: QuantMode.INT8_KV_CACHE,
    QuantAlgo.FP8: QuantMode.FP8_KV_CACHE,
    QuantAlgo.NVFP4: QuantMode.NVFP4_KV_CACHE,
}


def _look_up(kind: str, algo: str | None, modes: dict[str, QuantMode]) -> QuantMode:
    if algo is None:
        return QuantMode.NONE
    if algo not in modes:
        raise unknown(kind, str(algo), modes)
    return modes[algo]
