"""A model in `torch.nn` alone, Whisper's encoder: built, quantized and sharded."""

import pytest
import torch
import torch.nn.functional as F
from support.launches import Function
from support.ranks import on_shared_ranks
from support.sharding import my_mapping
from torch import nn

import glulam
from glulam.errors import ArgumentError
from glulam.layers import ColumnLinear
from glulam.testing import assert_close

transformers = pytest.importorskip("transformers")


class SelfAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.q_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(3))
        self.k_proj = nn.Linear(width, width, bias=False)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (
            linear(x).view(batch, length, self.heads, -1).transpose(1, 2)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        y = F.scaled_dot_product_attention(q, k, v)
        return self.out_proj(y.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, width, heads, inner):
        super().__init__()
        self.self_attn = SelfAttention(width, heads)
        self.self_attn_layer_norm, self.final_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.activation, self.dropout = nn.GELU(), nn.Dropout(0.1)

    def forward(self, x):
        x = x + self.dropout(self.self_attn(self.self_attn_layer_norm(x)))
        return x + self.dropout(self.fc2(self.activation(self.fc1(self.final_layer_norm(x)))))


class Encoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.d_model
        sizes = width, config.encoder_attention_heads, config.encoder_ffn_dim
        self.conv1 = nn.Conv1d(config.num_mel_bins, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(config.max_source_positions, width)
        self.layers = nn.Sequential(*(Block(*sizes) for _ in range(config.encoder_layers)))
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, mels):
        x = F.gelu(self.conv2(F.gelu(self.conv1(mels)))).permute(0, 2, 1)
        return self.layer_norm(self.layers(x + self.embed_positions.weight[: x.size(1)]))


def seeded():
    """transformers' encoder in whisper-tiny's sizes, with weights that float16 holds."""
    torch.manual_seed(0)
    config = transformers.WhisperConfig(d_model=384, encoder_layers=4, encoder_attention_heads=6)
    theirs = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    for x in theirs.parameters():
        x.data += torch.randn_like(x) / 20 * (x.dim() == 1)
    return theirs.eval().half().float()


def ours_like(theirs):
    encoder = Encoder(theirs.config).eval()
    encoder.load_state_dict(theirs.state_dict())
    return encoder


def mels(batch, frames):
    return torch.randn(batch, 80, frames, generator=torch.Generator().manual_seed(1)).half().float()


def expected(theirs, x):
    """transformers takes as many frames as it has positions for, so it is made with fewer."""
    positions, state = x.shape[-1] // 2, theirs.state_dict()
    config = type(theirs.config)(**theirs.config.to_dict() | {"max_source_positions": positions})
    shorter = type(theirs)(config).eval()
    state["embed_positions.weight"] = state["embed_positions.weight"][:positions]
    shorter.load_state_dict(state)
    with torch.no_grad():
        return shorter(x).last_hidden_state


def engine_of(encoder, backend):
    dims = {0: torch.export.Dim("batch", max=4), 2: torch.export.Dim("frames", max=3000)}
    x = mels(2, 40).to(encoder.conv1.weight.dtype)
    return glulam.build(encoder, backend=backend, example=(x,), dynamic_shapes=(dims,))


@pytest.mark.hub
def test_whisper_tiny_gives_transformers_result_for_any_batch_and_length():
    theirs = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    engine = engine_of(ours_like(theirs), "torch")
    for x in (mels(1, 3000), mels(3, 250), mels(2, 2)):
        torch.testing.assert_close(engine(x), expected(theirs, x), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "fp8_rowwise"])
@pytest.mark.parametrize("backend", ["triton", "tensorrt"])
def test_it_does_so_in_float16_on_a_gpu(backend, scheme):
    encoder = ours_like(theirs := seeded()).half()
    engine = engine_of(glulam.quantize_model(encoder, scheme) if scheme else encoder, backend)
    for x in (mels(1, 3000), mels(3, 250), mels(3, 250)):
        assert_close(engine(x.cuda().half()), expected(theirs, x), scheme=scheme)


@pytest.mark.parametrize("scheme", [None, "fp8_rowwise"])
def test_it_does_so_in_float16_on_torch_and_builds_on_tensorrt(scheme):
    encoder, x = ours_like(theirs := seeded()).half(), mels(3, 30)
    encoder = glulam.quantize_model(encoder, scheme) if scheme else encoder
    schemes = [linear.scheme.name for linear in encoder.modules() if type(linear) is ColumnLinear]
    assert schemes == [scheme] * 24 * bool(scheme)
    assert_close(engine_of(encoder, "torch")(x.half()), expected(theirs, x), scheme=scheme)
    assert engine_of(encoder, "tensorrt").backend == "tensorrt"


def test_transformers_own_encoder_records_too():
    module, x = Function(lambda x, encoder: encoder(x)[0], theirs := seeded()), mels(1, 3000)
    engine = glulam.build(module, backend="torch", example=x.to("meta"))
    assert_close(engine(x), expected(theirs, x))


def results_on_a_rank(encoder, x):
    models = encoder, glulam.quantize_model(encoder, "fp8_rowwise")
    parts = [glulam.shard(model, my_mapping()) for model in models]
    assert parts[0].layers[0].fc1.weight.shape == (768, 384)
    return [engine_of(part, "torch")(x) for part in parts]


@pytest.mark.mpi
def test_it_does_so_on_two_ranks():
    theirs, x = seeded(), mels(3, 30)
    for floats, quantized in on_shared_ranks(results_on_a_rank, 2, ours_like(theirs), x):
        assert_close(floats, expected(theirs, x))
        assert_close(quantized, expected(theirs, x), scheme="fp8_rowwise")


def test_the_model_itself_is_left_alone():
    shared = nn.Linear(8, 8).requires_grad_(False)
    model, x = nn.Sequential(shared, nn.LayerNorm(8), shared, nn.Linear(8, 4)), torch.randn(16, 8)
    before, result = model(x), glulam.quantize_model(model, "int8", [x], exclude="3")
    assert result[0] is result[2] and result[0].scheme and not result[3].scheme
    assert_close(result(x), before, scheme="int8")
    memory = [{p.data_ptr() for p in m.parameters()} for m in (model, result)]
    assert memory[0].isdisjoint(memory[1])
    assert type(model[0]) is nn.Linear and torch.equal(model(x), before)


def test_torchs_encoder_calls_its_new_linears():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    with torch.no_grad():
        y = glulam.quantize_model(model, "int8")(x, src_key_padding_mask=x[..., 0] > 9)
        assert_close(y, model(x), scheme="int8")


def test_a_stock_linear_beside_ours_stays_as_it_is():
    model = nn.Sequential(ColumnLinear(8, 8), nn.Linear(8, 8))
    assert type(glulam.quantize_model(model, "int8")[1]) is nn.Linear
    assert type(glulam.shard(model, glulam.Mapping(2, 0, tp_size=2))[1]) is nn.Linear


def test_a_block_that_shards_itself_keeps_its_linears_and_gives_the_engine_its_rank():
    class Half(nn.Sequential):
        def shard_(self, mapping):
            self.mapping = mapping
            self[0].weight = nn.Parameter(self[0].weight.chunk(2)[mapping.tp_rank])

    mapping = glulam.Mapping(2, 1, tp_size=2)
    part = glulam.shard(Half(nn.Linear(8, 8, bias=False)), mapping)
    assert type(part[0]) is nn.Linear
    assert glulam.build(part, backend="torch", example=torch.ones(2, 8)).mapping == mapping


@pytest.mark.parametrize(
    "transform",
    [
        lambda model: glulam.quantize_model(model, "int8"),
        lambda model: glulam.shard(model, glulam.Mapping(2, 0, tp_size=2)),
    ],
)
def test_refusals(transform):
    hooked = nn.Sequential(nn.Linear(8, 8))
    hooked[0].register_forward_hook(lambda module, x, y: 2 * y)
    with pytest.raises(ArgumentError, match="0 has a hook"):
        transform(hooked)
    with pytest.raises(ArgumentError, match=r"use glulam\.accelerate"):
        transform(nn.Sequential(seeded()))
