"""A decoder as an engine: its logits through the cache, its folder, and what it refuses."""

import copy
import functools
import json

import pytest
import torch
from support.backends import GPU, HERE
from support.decoders import decoder, greedy, prompts_of, tokens_of
from support.families import VARIANTS, family_model, their_logits, token_ids
from support.launches import kernels_of

import glulam
from glulam.errors import ArgumentError, EngineError
from glulam.functional import arange, shape
from glulam.layers import Cache, KeyValueCacheParams
from glulam.models import LLaMAForCausalLM
from glulam.quantization import SCHEMES
from glulam.runtime import Session
from glulam.testing import check_module, run_on_ranks
from glulam.testing.compare import SAME_SCHEME, measure

DEVICE = "cuda" if GPU else "cpu"
ON_GPU = [pytest.mark.gpu] * GPU


def stepped(engine, ids, prompt):
    """The logits of each row from the end of a `prompt` of that length on, token by token."""
    device = engine.device or torch.device(DEVICE)
    rows = [engine.read(row[:prompt].tolist(), slot, device) for slot, row in enumerate(ids)]
    logits, ids = [torch.cat(rows)], ids.to(device, torch.int32)
    slots = torch.arange(len(ids), dtype=torch.int32, device=device)
    for at in range(prompt, ids.shape[1]):
        places = torch.full_like(slots, at)
        logits.append(
            engine.step(ids[:, at, None], places[:, None], places + 1, slots, slots[:, None])
        )
    return torch.stack(logits, 1).cpu()


UNLIKE = ["llama-longrope", "qwen3", "gemma2", "glm4", "gpt2", "gpt-oss"]
"""Between them, these have all that a backend must do for a family."""


@pytest.mark.parametrize(
    ("backend", "variant"),
    [
        *(("torch", variant) for variant in VARIANTS),
        *(pytest.param(b, x, marks=ON_GPU) for b in ("triton", "tensorrt") for x in UNLIKE),
    ],
)
def test_each_family_gives_transformers_logits_in_pieces_and_steps(backend, variant, tmp_path):
    theirs, ids = family_model(variant), token_ids(2 if GPU or backend == "torch" else 1, 23)
    glulam.build(glulam.load_model(theirs), 16, backend, max_batch_size=3, max_seq_len=32).save(
        tmp_path
    )
    engine, expected = glulam.load_engine(tmp_path), their_logits(theirs, ids)
    if backend == "tensorrt" and not GPU:
        assert (engine.max_batch_size, engine.max_seq_len, engine.max_tokens) == (3, 32, 16)
        return
    if "dynamic" not in variant:  # whose older keys keep their angles, as in transformers' cache
        torch.testing.assert_close(stepped(engine, ids, 20), expected[:, 19:], atol=1e-4, rtol=0)
    torch.testing.assert_close(engine(ids).cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["llama-dynamic", "phi3-longrope"])
def test_generating_past_a_scalings_limit_gives_transformers_tokens(variant):
    theirs, ids = family_model(variant), token_ids(1, 12)
    llm = glulam.LLM(theirs, max_seq_len=32, backend="torch")
    ours = llm.generate(ids[0], glulam.SamplingParams(max_tokens=12, ignore_eos=True))
    if "longrope" in variant:
        expected = greedy(lambda ids: their_logits(theirs, ids), ids[0].tolist(), 12)
    else:
        expected = theirs.generate(ids, max_new_tokens=12, eos_token_id=None)[0, 12:].tolist()
    assert ours.outputs[0].token_ids == expected


@HERE
def test_alibi_and_padding():
    model, ids = decoder(position_embedding_type="alibi"), token_ids(2, 9, 97)
    mask = torch.tensor([[0, 0, *[1] * 7], [*[1] * 5, *[0] * 4]])
    expected = model(ids, attention_mask=mask) * mask[..., None]
    for backend in ("torch", "triton", *["tensorrt"] * GPU):
        engine = glulam.build(model, glulam.BuildConfig(max_batch_size=1, max_seq_len=9), backend)
        actual = engine(ids, attention_mask=mask).cpu()
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@HERE
@pytest.mark.parametrize("backend", ["triton", "tensorrt"])
def test_glm_in_int8_matches_the_torch_backend(backend):
    model, ids = glulam.load_model(family_model("glm4-moe")), token_ids(1 + GPU, 20 if GPU else 3)
    model, limits = glulam.quantize_model(model, "int8"), {"max_batch_size": 2, "max_seq_len": 32}
    engine, plain = (glulam.build(model, 16, name, **limits) for name in (backend, "torch"))
    assert engine.backend == backend
    if backend == "triton" or GPU:
        assert measure(stepped(engine, ids, 2), stepped(plain, ids, 2)).within(SAME_SCHEME)


@HERE
def test_a_minimax_m3_block_in_mxfp8_agrees_on_every_backend():
    block, x = glulam.load_mlp(family_model("minimax-m3"), 1, "bfloat16"), torch.randn(70, 64)
    assert block.hidden_act == "clamped_swiglu"
    results = check_module(glulam.quantize_model(block, "mxfp8"), x.bfloat16(), block)
    assert len(results) == (3 if GPU else 1)


SMOLLM2 = {
    "dtype": "bfloat16",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "rotary_base": 100000.0,
    "tie_word_embeddings": True,
}
"""Its config, but for the number of layers."""


def errors_on_a_rank(backend, schemes, folder):
    """The RMS error of each step's logits against the torch backend's, and that one's own."""
    rank, ranks, found = glulam.mpi_rank(), glulam.mpi_world_size(), {}
    model, ids = decoder(**SMOLLM2), token_ids(2, 20, 49152)
    unquantized = decoder(**SMOLLM2).float()(ids)[:, 14:]
    for scheme in schemes:
        part = glulam.quantize_model(model, scheme, [ids], report=False) if scheme else model
        is_packed = scheme and SCHEMES[scheme].is_packed  # whose own error would hide a kernel's
        exact = copy.deepcopy(part).float()(ids)[:, 14:] if is_packed else unquantized
        part = glulam.shard(part, glulam.Mapping(ranks, rank, tp_size=ranks))
        build = functools.partial(glulam.build, part, 16, max_batch_size=2, max_seq_len=32)
        build(backend).save(folder)
        llm = glulam.LLM(folder)
        expected, actual = stepped(build("torch"), ids, 15), stepped(llm.engine, ids, 15)
        first = llm.generate(ids[:, :15], glulam.SamplingParams(max_tokens=4))
        generated = torch.cat([ids[:, :15], torch.tensor(tokens_of(first))], 1)
        again = stepped(llm.engine, generated, 15)[:, :4]
        torch.testing.assert_close(
            again.gather(2, generated[:, 15:, None])[..., 0], again.amax(2), rtol=2**-6, atol=0
        )
        pairs = zip(actual.unbind(1), expected.unbind(1), strict=True)
        found[scheme] = max(measure(*pair).rms for pair in pairs), measure(expected, exact).rms
    return found


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.mpi)])
@pytest.mark.parametrize("third", range(3))
@pytest.mark.parametrize("backend", ["triton", "tensorrt"])
def test_each_scheme_generates_from_a_folder(backend, third, ranks, tmp_path):
    """Two roundings of one model differ by at most the sum of their errors."""
    given = backend, [None, *SCHEMES][third::3], tmp_path
    for found in (
        run_on_ranks(errors_on_a_rank, 2, *given) if ranks > 1 else [errors_on_a_rank(*given)]
    ):
        assert all(gap < 2 * rounding < 0.3 for gap, rounding in found.values()), found


@HERE
def test_a_layer_of_a_step_is_seven_kernels():
    def count(layers):
        model = decoder(
            num_hidden_layers=layers, dtype="float16", hidden_size=96, intermediate_size=128
        )
        engine = glulam.build(model, backend="triton", max_batch_size=1)
        zero = torch.zeros(1, 1, dtype=torch.int32, device=engine.device)

        def step(ids):
            return engine.step(ids, zero, zero[0], zero[0], zero)

        step.device = engine.device
        step(zero)
        return len(kernels_of(step, zero))

    assert count(2) - count(1) == 7


def test_a_folder_holds_the_tokenizer_that_was_saved_with_it(tmp_path):
    model = decoder(eos_token_id=[2, 7])
    model.tokenizer_files = {"tokenizer.json": b"first", "chat_template.jinja": b"chat"}
    glulam.build(model, backend="torch").save(tmp_path)
    language = glulam.load_engine(tmp_path).language
    assert (language.end_ids, language.tokenizer_files) == ((2, 7), model.tokenizer_files)
    (tmp_path / "notes.txt").touch()
    model.tokenizer_files = {"tokenizer.json": b"second"}
    glulam.build(model, backend="torch").save(tmp_path)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"config.json", "rank0.engine", "tokenizer.json", "notes.txt"}
    assert json.loads((tmp_path / "config.json").read_text())["language"]["end_ids"] == [2, 7]
    (tmp_path / "tokenizer.json").write_text("edited")
    with pytest.raises(EngineError, match=r"tokenizer\.json is missing or was changed"):
        glulam.load_engine(tmp_path)


def with_embedding(change):
    model = decoder()
    model.transformer.vocab_embedding.register_forward_hook(lambda layer, args, y: change(y))
    return model


def test_a_model_that_would_forget_its_earlier_tokens_is_refused():
    counting = with_embedding(lambda y: y + arange(0, shape(y, 1), "float32").view([-1, 1]))
    forgetful, caching = decoder(), decoder()
    forgetful.transformer.layers[1].register_forward_pre_hook(
        lambda layer, args, keywords: (args, keywords | {"attention_params": None}),
        with_kwargs=True,
    )
    caching.cache = Cache(1, 1, 64, 48)
    caching.transformer.ln_f.register_forward_hook(
        lambda layer, args, y: y + caching.cache(y[:, None], torch.zeros(1).int()).sum()
    )
    for model, message in (
        (counting, "vocab_embedding computes arange over the tokens"),
        (with_embedding(lambda y: y.cumsum(1)), "computes cumsum"),
        (with_embedding(lambda y: y.transpose(1, 2).reshape(y.shape)), "computes view"),
        (forgetful, "layers.1.attention computes .* hand attention_params on"),
        (caching, "no Cache of its own"),
    ):
        with pytest.raises(ArgumentError, match=message):
            glulam.build(model, backend="torch")


def test_limits_that_cannot_hold_are_refused():
    with pytest.raises(ArgumentError, match="max_seq_len is 65, and the model has 64 positions"):
        glulam.build(decoder(position_embedding_type="learned_absolute"), max_seq_len=65)
    with pytest.raises(ArgumentError, match="no beam search"):
        glulam.build(decoder(), glulam.BuildConfig(max_beam_width=2))
    with pytest.raises(ArgumentError, match="are for a DecoderModelForCausalLM"):
        glulam.build(decoder().lm_head, max_batch_size=2)


def test_the_head_stays_in_floats_unless_it_is_included():
    model = decoder(tie_word_embeddings=True)
    usual, whole = (glulam.quantize_model(model, "int8", include=x) for x in ([], ["lm_head"]))
    assert usual.lm_head.weight is usual.transformer.vocab_embedding.weight
    assert (usual.lm_head.scheme, usual.config.quantization.exclude_modules) == (None, ["lm_head"])
    assert whole.lm_head.scheme.name == whole.config.quantization.scheme.name == "int8"
    assert torch.equal(whole.transformer.vocab_embedding.weight, model.lm_head.weight)
    assert model.config.quantization.scheme is None


def test_the_growing_cache_in_eager_mode_and_through_builder_and_session():
    model, ids = decoder(), torch.tensor(prompts_of(6, 6), dtype=torch.int32)
    expected, (_, presents) = model(ids)[:, -1], model(ids[:, :5], use_cache=True)
    eager = model(ids[:, 5:], kv_cache_params=KeyValueCacheParams(presents))
    torch.testing.assert_close(eager[:, 0], expected)
    builder = glulam.Builder()
    with glulam.net_guard(builder.create_network()) as network:
        model(**model.prepare_inputs(max_batch_size=2, max_input_len=8, max_seq_len=16))
    plan = builder.build_engine(network, builder.create_builder_config(backend="torch"))
    ones = torch.ones_like(ids)
    inputs = {"input_ids": ids[:, 5:], "position_ids": 5 * ones[:, :1], "attention_mask": ones}
    inputs |= {f"past_key_value_{index}": past for index, past in enumerate(presents)}
    outputs = Session.from_serialized_engine(plan)._debug_run(
        inputs | {"last_token_ids": ones[:, 0]}
    )
    torch.testing.assert_close(outputs["logits"], expected)
    assert outputs["present_key_value_1"].shape == (2, 2, 1, 6, 16)


def test_a_model_may_keep_its_mapping_and_quant_mode_as_tensorrt_llms_do(tmp_path):
    class Keeping(LLaMAForCausalLM):
        def __init__(self, config):
            self.mapping, self.quant_mode = config.mapping, config.quant_mode
            super().__init__(config)

    model, rank = (
        glulam.quantize_model(Keeping(decoder().config), "int8"),
        glulam.Mapping(2, 1, tp_size=2),
    )
    assert glulam.build(glulam.shard(model, rank), backend="torch").mapping == rank
    model.save_checkpoint(tmp_path)
    ids = token_ids(vocabulary=97)
    assert torch.equal(Keeping.from_checkpoint(tmp_path)(ids), model(ids))
