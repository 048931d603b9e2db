"""`Attention` against float64 torch, which is given each row alone and without its padding."""

import math

import pytest
import torch
from support.backends import GPU
from support.launches import Function
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.mpt.modeling_mpt import build_mpt_alibi_tensor

import glulam
from glulam.errors import ArgumentError
from glulam.functional import LayerNormType
from glulam.layers import (
    Attention,
    AttentionMaskType,
    AttentionParams,
    BertAttention,
    KeyValueCacheParams,
    LoraParams,
    PositionEmbeddingType,
)
from glulam.layers.rotary import RotaryTable
from glulam.quantization import QuantMode
from glulam.testing import assert_close

HIDDEN, HEADS, SIZE = 96, 6, 16
CAUSAL = {"attention_mask_type": AttentionMaskType.causal}
ROPE = CAUSAL | {"position_embedding_type": PositionEmbeddingType.rope_gpt_neox}
VARIANTS = {
    "plain": {},
    "causal": CAUSAL | {"num_kv_heads": 1, "q_scaling": 0.5, "dense_bias": False},
    "neox": ROPE | {"num_kv_heads": 2, "rotary_embedding_base": 50.0},
    "gptj": CAUSAL | {"position_embedding_type": "rope_gptj", "rotary_embedding_percentage": 0.5},
    "alibi": CAUSAL | {"position_embedding_type": "alibi", "num_kv_heads": 3},
    "alibi both ways": {"position_embedding_type": "alibi_with_scale", "alibi_bias_max": 4},
    "norms": ROPE | {"qk_layernorm": True, "inner_layernorm": True, "clip_qkv": 1.0, "eps": 0.1},
    "rms": ROPE | {"qk_layernorm": True, "layernorm_type": LayerNormType.RmsNorm},
    "sinks": ROPE | {"sinks": True, "num_kv_heads": 2},
    "sinks both ways": {"sinks": True},
}
MASK = torch.tensor([[1, 1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 0, 1, 1]]).int()


def make(options, dtype="float32"):
    layer = Attention(HIDDEN, HEADS, dtype=dtype, **options).requires_grad_(False)
    for name, parameter in layer.named_parameters():
        if "layernorm" in name:
            parameter.data.uniform_(0.5, 1.5)
        if name == "sinks":
            parameter.data.uniform_(-2, 3)
    return layer


def turned(x, options):
    """Each pair of channels is a complex number, which its position turns."""
    kind, count = str(options.get("position_embedding_type")), SIZE // 2
    if "rope" not in kind:
        return x
    count = int(count * options.get("rotary_embedding_percentage", 1))
    pairs = torch.arange(count)
    a, b = (2 * pairs, 2 * pairs + 1) if kind == "rope_gptj" else (pairs, pairs + count)
    speeds = options.get("rotary_embedding_base", 1e4) ** (-pairs.double() / count)
    angles = torch.arange(x.shape[1])[:, None] * speeds
    z = torch.complex(x[..., a], x[..., b]) * (1j * angles).exp()
    x = x.clone()
    x[..., a], x[..., b] = z.real, z.imag
    return x


def reference(layer, options, x, source=None):
    """The result for one sequence [length, hidden], whose keys come from `source`."""
    p = {name: value.double() for name, value in layer.named_parameters()}
    kv_heads, limit = options.get("num_kv_heads", HEADS), options.get("clip_qkv", math.inf)

    def linear(name, x):
        return torch.nn.functional.linear(x.double(), p[f"{name}.weight"], p.get(f"{name}.bias"))

    def norm(name, x):
        weight, bias = p.get(f"{name}.weight"), p.get(f"{name}.bias")
        if weight is None:
            return x
        if bias is None:
            return torch.rms_norm(x, weight.shape, weight, options.get("eps", 1e-5))
        return torch.layer_norm(x, weight.shape, weight, bias, options.get("eps", 1e-5))

    def heads(x):
        packed = linear("qkv", x).clamp(-limit, limit).unflatten(1, (-1, SIZE)).transpose(0, 1)
        return packed.split([HEADS, kv_heads, kv_heads])

    q, (k, v) = heads(x)[0], heads(x if source is None else source)[1:]
    q, k = turned(norm("q_layernorm", q), options), turned(norm("k_layernorm", k), options)
    k, v = (each.repeat_interleave(HEADS // kv_heads, 0) for each in (k, v))
    scores = q @ k.mT / (options.get("q_scaling", 1) * math.sqrt(SIZE))
    if "alibi" in (kind := str(options.get("position_embedding_type"))):
        biases = build_mpt_alibi_tensor(HEADS, len(x), options.get("alibi_bias_max", 8))
        scores += biases / (math.sqrt(SIZE) if kind == "alibi_with_scale" else 1)
    if "attention_mask_type" in options and source is None:
        scores += torch.full_like(scores, -math.inf).triu(1)
    drained = p["sinks"].exp()[:, None, None] if "sinks" in p else 0
    context = (scores.exp() / (scores.exp().sum(-1, True) + drained) @ v).transpose(0, 1).flatten(1)
    return linear("dense", norm("inner_layernorm", context))


def expected_for(layer, options, x, mask):
    """The results for the tokens that `mask` shows, one row after another."""
    return torch.cat([reference(layer, options, a[b > 0]) for a, b in zip(x, mask, strict=True)])


def step(x, mask, past, layer):
    return layer(x, mask, True, KeyValueCacheParams([past]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_padding_on_either_side_changes_nothing(variant):
    options, x = VARIANTS[variant], torch.randn(3, 7, HIDDEN)
    layer = make(options)
    assert_close(layer(x, MASK)[MASK > 0], expected_for(layer, options, x, MASK))
    assert_close(layer(x)[1], reference(layer, options, x[1]))
    assert layer(x, MASK).isfinite().all()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("variant", [v for v in VARIANTS if "attention_mask_type" in VARIANTS[v]])
def test_pieces_with_a_cache_give_the_result_of_the_whole(variant, masked):
    options, x = VARIANTS[variant], torch.randn(3, 7, HIDDEN)
    layer, mask, ys = make(options), MASK if masked else torch.ones_like(MASK), []
    past = torch.empty(3, 2, layer.num_attention_kv_heads, 0, SIZE)
    for start, end in ((0, 4), (4, 6), (6, 7)):
        y, past = step(x[:, start:end], mask[:, :end] if masked else None, past, layer)
        ys.append(y)
    assert_close(torch.cat(ys, 1)[mask > 0], expected_for(layer, options, x, mask))
    assert_close(past, layer(x, mask, use_cache=True)[1])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["neox", "alibi", "sinks"])
def test_eager_mode_follows_its_input_to_a_gpu(variant):
    options, x = VARIANTS[variant], torch.randn(3, 7, HIDDEN)
    layer = make(options)
    expected, alone = expected_for(layer, options, x, MASK), reference(layer, options, x[1])
    assert_close(layer.cuda()(x.cuda(), MASK.cuda()).cpu()[MASK > 0], expected)
    assert_close(layer(x.cuda())[1], alone)


BACKENDS = [
    "torch",
    *(pytest.param(name, marks=[pytest.mark.gpu] * GPU) for name in ("triton", "tensorrt")),
]


def engine_of(module, backend, example, dims):
    """A function of CPU tensors. With no GPU a TensorRT engine is built, and there is none."""
    engine = glulam.build(module, backend=backend, example=example, dynamic_shapes=dims)
    assert engine.backend == backend
    if backend != "tensorrt" or GPU:
        return lambda *inputs: engine(*(x.to(engine.device or "cpu") for x in inputs))
    return None


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", ["neox", "gptj", "alibi", "norms", "sinks"])
def test_an_engine_continues_from_a_cache(variant, backend):
    options, x = VARIANTS[variant], torch.randn(3, 7, HIDDEN).half()
    layer = make(options, "float16")
    pasts = {n: layer(x[:, :n], MASK[:, :n], use_cache=True)[1] for n in (4, 6, 7)}
    batch, length, past = (torch.export.Dim(name, max=8) for name in ("batch", "length", "past"))
    keys = torch.export.Dim("keys", min=2, max=16)
    dims = {0: batch, 1: length}, {0: batch, 1: keys}, {0: batch, 3: past}
    run = engine_of(Function(step, layer), backend, (x[:, 4:], MASK, pasts[4]), dims)
    for rows, start in ((3, 4), (2, 6)) if run else ():
        y, present = run(x[:rows, start:], MASK[:rows], pasts[start][:rows])
        shown = MASK[:rows] > 0
        new = (shown & (torch.arange(7) >= start))[shown]
        expected = expected_for(layer, options, x[:rows], shown)[new]
        assert_close(y.cpu()[shown[:, start:]], expected)
        assert_close(present, pasts[7][:rows])


def test_an_engine_refuses_a_mask_that_leaves_out_the_cache():
    inputs = torch.randn(3, 1, HIDDEN), MASK, torch.randn(3, 2, HEADS, 6, SIZE)
    dims = None, {1: torch.export.Dim("keys", max=8)}, None
    run = engine_of(Function(step, make(CAUSAL)), "torch", inputs, dims)
    with pytest.raises(ArgumentError, match="must cover the keys in the cache"):
        run(inputs[0], MASK[:, :1], inputs[2])


@pytest.mark.parametrize("backend", BACKENDS)
def test_cross_attention_sees_all_of_the_encoders_tokens(backend):
    options = CAUSAL | {"cross_attention": True, "num_kv_heads": 2}
    layer = make(options, "float16")
    x, encoded = torch.randn(3, 9, HIDDEN).half().split([2, 7], 1)
    rows = zip(x, encoded, MASK, strict=True)
    expected = torch.stack([reference(layer, options, a, b[shown > 0]) for a, b, shown in rows])

    def twice(x, mask, encoded, layer):
        y, cache = layer(x, mask, True, encoder_output=encoded)
        return y, step(x, mask, cache, layer)[0]

    length, keys = torch.export.Dim("length", max=8), torch.export.Dim("keys", max=8)
    dims = {1: length}, {1: keys}, {1: keys}
    run = engine_of(Function(twice, layer), backend, (x, MASK, encoded), dims)
    for y in (*twice(x, MASK, encoded, layer), *(run(x, MASK, encoded) if run else ())):
        assert_close(y, expected)


def test_alibi_stays_exact_in_float16_far_from_the_start():
    options, x = VARIANTS["alibi"], torch.randn(1, 600, HIDDEN).half()
    layer = make(options, "float16")
    assert_close(layer(x)[0, -8:], reference(layer, options, x[0])[-8:])


def test_bert_attention_takes_lengths_in_place_of_a_mask():
    layer, x = BertAttention(HIDDEN, HEADS, 512, 1, SIZE, 2, 2.0), torch.randn(2, 5, HIDDEN)
    lengths, options = torch.tensor([5, 2]).int(), {"num_kv_heads": 2, "q_scaling": 2.0}
    mask = torch.arange(5) < lengths[:, None]
    module = Function(lambda x, n, layer: layer(x, input_lengths=n), layer)
    run = engine_of(module, "torch", (x, lengths), ({1: torch.export.Dim("length")}, None))
    for y in (layer(x, mask), module(x, lengths), run(x, lengths)):
        assert_close(y[mask], expected_for(layer, options, x, mask))


def test_the_cache_holds_keys_first_and_already_rotated():
    layer, x = make(VARIANTS["neox"]), torch.randn(1, 5, HIDDEN)
    k, v = layer.qkv(x[0]).double().unflatten(1, (-1, SIZE)).transpose(0, 1)[HEADS:].chunk(2)
    expected = torch.stack([turned(k, VARIANTS["neox"]), v])[None]
    assert_close(layer(x, use_cache=True)[1], expected)


YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 64}
SCALINGS = [
    {"rope_type": "default"},
    {"type": "linear", "factor": 4.0},
    YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    YARN,
    YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.5},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
]


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_rotary_scaling_gives_the_angles_of_transformers(scaling):
    rope = scaling | {"rope_theta": 500.0}
    config = LlamaConfig(head_dim=SIZE, rope_parameters=rope, max_position_embeddings=2560)
    positions = torch.arange(40).view(2, 20)
    layer = make(ROPE | {"rotary_embedding_base": 500.0, "rotary_embedding_scaling": scaling})
    expected = LlamaRotaryEmbedding(config)(torch.ones(1), positions)
    for ours, theirs in zip(layer.half().rotary_table(positions), expected, strict=True):
        assert_close(ours, theirs[..., : SIZE // 2])


def test_yarn_makes_the_scores_grow():
    cos, _ = RotaryTable(SIZE, 1e4, YARN)(torch.zeros(1, 1))
    assert cos.square().flatten().tolist() == pytest.approx([1.8739] * 8, abs=1e-4)


def test_what_only_plugins_read_is_accepted():
    layer = Attention(local_layer_idx=3, hidden_size=HIDDEN, num_attention_heads=HEADS, later=None)
    x, cache = torch.randn(3, 7, HIDDEN), KeyValueCacheParams(None, MASK, None, [None], MASK)
    cache.fill_none_tensor_list(2)
    assert cache.past_key_value == cache.host_max_kv_cache_lengths == (None, None)
    lengths = AttentionParams(context_lengths=MASK.sum(1))
    y = layer(x, MASK, False, cache, lengths, None, None, None, True, LoraParams([None]))
    assert torch.equal(y, layer(x, MASK, mrope_params=None, lora_layer_params=None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relative_attention": True}, "relative_attention"),
        ({"use_int8_kv_cache": True}, "use_int8_kv_cache"),
        ({"quant_mode": QuantMode.FP8_KV_CACHE}, "quant_mode .* 8-bit cache"),
        ({"cp_size": 2}, "cp_size"),
        ({"max_attn_value": -30.0}, "max_attn_value"),
        ({"apply_query_key_layer_scaling": True, "num_layers": 2}, "apply_query_key_layer_scaling"),
        ({"qk_layernorm": True, "layernorm_share": False}, "layernorm_share"),
        ({"qk_layernorm": True, "layernorm_type": LayerNormType.GroupNorm}, "GroupNorm"),
        ({"inner_layernorm": True, "tp_size": 2}, "inner_layernorm"),
        ({"enable_qkv": False}, "enable_qkv"),
        ({"attention_mask_type": AttentionMaskType.bidirectional}, "bidirectional is not"),
        ({"position_embedding_type": PositionEmbeddingType.long_rope}, "long_rope is not"),
        ({"num_kv_heads": 4}, "num_kv_heads=4"),
        ({"q_scaling": 0}, "q_scaling"),
        ({"tp_size": 2, "tp_rank": 2}, "tp_rank"),
        (ROPE | {"cross_attention": True}, "cross_attention"),
        (ROPE | {"rotary_embedding_percentage": 0.2}, "pairs of channels"),
        (ROPE | {"rotary_embedding_percentage": 2}, "rotary_embedding_percentage"),
        (ROPE | {"rotary_embedding_scaling": {"type": "mrope"}}, "mrope"),
        (ROPE | {"rotary_embedding_scaling": {"type": "linear"}}, "factor"),
        (ROPE | {"rotary_embedding_scaling": {"type": "linear", "factor": 0}}, "positive"),
        (ROPE | {"rotary_embedding_scaling": {"factor": 2.0}}, "factor"),
        (ROPE | {"rotary_embedding_scaling": YARN | {"rope_theta": 5e5}}, "rope_theta"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(options, message):
    with pytest.raises(ArgumentError, match=message):
        make(options)


X, PAST = torch.ones(3, 7, HIDDEN), torch.ones(3, 2, HEADS, 1, SIZE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(X[0]), r"^Attention: attention takes \[batch, length, hidden\]"),
        (lambda f: f(X, MASK.float()), "integers or bools"),
        (lambda f: step(X, MASK, PAST, f), r"of \[3, 8\]"),
        (lambda f: step(X, None, PAST.half(), f), r"cache is float32 \[3, 2, 6, past, 16\]"),
        (lambda f: step(X, None, PAST[:, :, :2], f), "cache is"),
        (lambda f: f(X, kv_cache_params=KeyValueCacheParams(PAST)), "list of caches"),
        (lambda f: f(X, None, None, True), "kv_cache_params"),
        (lambda f: f(X, encoder_output=X), "cross_attention=True"),
        (lambda f: make({"cross_attention": True})(X), "needs encoder_output"),
        (lambda f: f(X, attention_params=AttentionParams(MASK[:, 0])), "sequence_length"),
        (lambda f: f(X, position_embedding=X), "position_embedding"),
        (lambda f: f(X, lora_layer_params=object()), "lora_layer_params"),
        (lambda f: f(X, skip_attn=MASK), "skip_attn"),
        (lambda f: LoraParams([MASK]), "lora_ranks"),
        (lambda f: LoraParams(lora_weights_pointers=[{}]), "lora_weights_pointers"),
        (lambda f: KeyValueCacheParams(kv_cache_block_pointers=[MASK]), "kv_cache_block_pointers"),
        (lambda f: KeyValueCacheParams(host_sink_token_length=MASK), "host_sink_token_length"),
    ],
)
def test_a_call_that_cannot_be_honoured_is_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(make({}))
