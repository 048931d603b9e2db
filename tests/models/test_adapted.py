"""Models with an adapter: quantized, divided among ranks, built, saved and generating."""

import copy
from pathlib import Path

import pytest
import torch
from support.adapters import save_adapter, write_adapter
from support.backends import HERE, runs
from support.decoders import decoder, greedy, prompts_of, tokens_of
from support.families import family_model, token_ids
from support.launches import kernels_of
from support.oracle import relative_error
from support.ranks import on_shared_ranks
from support.sm90 import compile_launches

import glulam
from glulam.errors import ArgumentError
from glulam.layers import ColumnLinear, GatedMLP, RowLinear
from glulam.testing import assert_close

IDS = token_ids(length=12)
LIMITS = {"max_batch_size": 2, "max_seq_len": 32}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def on_a_grid(variant):
    """A model whose weights `int8_weight_only` holds exactly, so PEFT's logits are the goal."""
    theirs = family_model(variant)
    for name, weight in theirs.named_parameters():
        if weight.dim() > 1 and ("layers." in name or ".h." in name):
            axis = -2 if variant == "gpt2" or (variant == "gpt-oss" and weight.dim() == 3) else -1
            step = weight.abs().amax(axis, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)
    return theirs


def quantized(model, scheme="int8_weight_only", **options):
    return glulam.quantize_model(model, scheme, [IDS], report=False, **options)


def branches(model):
    return [x for x in model.modules() if type(x).__name__ == "LoraBranch"]


CASES = {
    "llama": ("llama", {}),
    "some of each input": ("llama", {"target_modules": ["k_proj", "up_proj"]}),
    "biases": ("llama-biases", {"lora_bias": True, "bias": "all", "rank_pattern": {"v_proj": 9}}),
    "new biases": ("llama", {"lora_bias": True}),
    "replaced": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["mlp", "o_proj"]}),
    "ends": ("llama-tied", {"target_modules": ["embed_tokens", "lm_head", "down_proj"]}),
    "tokens": ("llama-tied", {"trainable_token_indices": [3, 99]}),
    **{x: (x, {}) for x in ("gemma", "phi3", "gpt2", "olmo2", "mixtral", "qwen2-moe")},
    **{x: (x, EXPERTS) for x in ("granite-moe-shared", "gpt-oss")},
}


@pytest.mark.parametrize("name", CASES)
def test_a_branch_beside_quantized_weights_gives_pefts_logits(name, tmp_path):
    variant, options = CASES[name]
    trained = save_adapter(theirs := on_a_grid(variant), tmp_path, **options)
    plain = quantized(glulam.load_model(theirs))
    model, expected = glulam.apply_lora(plain, tmp_path), trained(input_ids=IDS).logits
    assert branches(model)
    assert not branches(plain)
    close(model(IDS), expected)
    close(glulam.build(model, backend="torch", **LIMITS)(IDS), expected)


def _divided(cases):
    """Each case's logits, by the order of the steps and the division of the experts."""
    size, rank, found = glulam.mpi_world_size(), glulam.mpi_rank(), {}
    torch.set_grad_enabled(False)
    for name, (folder, has_experts, can_branch) in cases.items():
        model, adapter = folder / "model", folder / "adapter"
        for by_expert in (1, size)[: 1 + has_experts]:
            mapping = glulam.Mapping(size, rank, tp_size=size, moe_ep_size=by_expert)
            parts = {"loaded": glulam.load_model(model, mapping=mapping, adapter=adapter)}
            if can_branch:
                whole = quantized(glulam.load_model(model))
                parts["then divided"] = glulam.shard(glulam.apply_lora(whole, adapter), mapping)
                parts["divided first"] = glulam.apply_lora(glulam.shard(whole, mapping), adapter)
                parts["built"] = glulam.build(parts["then divided"], backend="torch", **LIMITS)
            found |= {(name, by_expert, way): part(IDS) for way, part in parts.items()}
    return found


@pytest.mark.mpi
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_give_pefts_logits(size, tmp_path):
    every = CASES | {"dora": ("llama-tied", {"use_dora": True})}
    every["resized"] = "llama-tied", {"saving": {"save_embedding_layers": True}}
    cases, expected = {}, {}
    for name in every if size == 2 else ("biases", "phi3", "gpt-oss", "resized"):
        variant, options = every[name]
        (theirs := on_a_grid(variant)).save_pretrained(tmp_path / name / "model")
        if name == "resized":
            theirs.resize_token_embeddings(107, mean_resizing=False)
        trained = save_adapter(theirs, tmp_path / name / "adapter", **options)
        cases[name] = tmp_path / name, hasattr(theirs.config, "num_experts_per_tok"), name != "dora"
        expected[name] = trained(input_ids=IDS).logits
    for found in on_shared_ranks(_divided, size, cases):
        assert {key[0] for key in found} == expected.keys()
        for key, logits in found.items():
            assert (logits - expected[key[0]]).abs().max() < 1e-4, key


def _in_blocks(theirs, adapter):
    mapping = glulam.Mapping(2, glulam.mpi_rank(), tp_size=2)
    torch.set_grad_enabled(False)
    model = glulam.load_model(theirs, mapping=mapping)
    model = glulam.apply_lora(quantized(model, exclude=["dense", "proj", "gate"]), adapter)
    model = quantized(model, "fp8_block", exclude=["qkv", "fc"])
    llm = glulam.LLM(theirs, adapter=adapter, tensor_parallel_size=2, backend="torch", **LIMITS)
    return model(IDS), tokens_of(llm.generate(IDS, glulam.SamplingParams(max_tokens=4)))


@pytest.mark.mpi
def test_a_branch_follows_channels_that_a_later_scheme_moves(tmp_path):
    (theirs := family_model()).save_pretrained(tmp_path / "model")
    trained = save_adapter(theirs, adapter := tmp_path / "adapter")
    model = quantized(glulam.load_model(theirs), exclude=["dense", "proj", "gate"])
    model = quantized(glulam.apply_lora(model, adapter), "fp8_block", exclude=["qkv", "fc"])
    tokens = trained.generate(input_ids=IDS, max_new_tokens=4, do_sample=False)[:, 12:].tolist()
    for logits, generated in on_shared_ranks(_in_blocks, 2, tmp_path / "model", adapter):
        close(logits, model(IDS))
        assert generated == tokens


@pytest.mark.parametrize("scheme", [None, "int8_weight_only"])
@pytest.mark.parametrize("kind", [ColumnLinear, RowLinear])
def test_each_rank_adds_its_part(kind, scheme, tmp_path):
    factors = {
        "0.lora_A.weight": torch.ones(1, 2),
        "0.lora_B.weight": torch.arange(1.0, 5)[:, None],
    }
    write_adapter(tmp_path, factors, r=1, lora_alpha=1)
    linear, x, added = kind(2, 4, bias=False), torch.tensor([[1.0, 2.0]]), []
    linear = glulam.quantize_model(linear, scheme) if scheme else linear
    for rank in range(2):
        plain = torch.nn.Sequential(glulam.shard(linear, glulam.Mapping(2, rank, tp_size=2)))
        model, own = glulam.apply_lora(plain, tmp_path), x.chunk(2, 1)[rank]
        plain[0].tp_group = model[0].tp_group = None  # so that each gives its part alone
        added.append(model(own) - plain(own) if kind is RowLinear else model(x) - plain(x))
    close(sum(added) if kind is RowLinear else torch.cat(added, 1), torch.tensor([[3.0, 6, 9, 12]]))


@pytest.mark.parametrize(("use_rslora", "scaling"), [(True, 8), (False, 2)])
def test_the_scaling(use_rslora, scaling, tmp_path):
    factors = {"0.lora_A.weight": torch.eye(16), "0.lora_B.weight": torch.eye(16)}
    write_adapter(tmp_path, factors, r=16, lora_alpha=32, use_rslora=use_rslora)
    plain = torch.nn.Sequential(ColumnLinear(16, 16))
    close(glulam.apply_lora(plain, tmp_path)[0].weight - plain[0].weight, scaling * torch.eye(16))


def test_a_second_adapter_adds_to_the_first(tmp_path):
    theirs, folders = on_a_grid("qwen2-moe"), [tmp_path / x for x in "abc"]
    save_adapter(theirs, folders[0])
    save_adapter(theirs, folders[1], 1, target_modules=["v_proj", "mlp.gate_proj", "mlp.up_proj"])
    save_adapter(theirs, folders[2], 2, r=3)
    merged = glulam.load_model(theirs)
    model = quantized(merged)
    for folder in folders:
        merged, model = (glulam.apply_lora(x, folder) for x in (merged, model))
        close(model(IDS), merged(IDS))
    assert model.transformer.layers[0].mlp.fc.lora is model.transformer.layers[0].mlp.gate.lora


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A float model, and an adapter of rank 16 for each of its linears."""
    theirs, folder = family_model(num_hidden_layers=1), tmp_path_factory.mktemp("adapter")
    save_adapter(theirs, folder, r=16, lora_alpha=32)
    return glulam.load_model(theirs), folder


@pytest.mark.parametrize("scheme", ["fp8", "fp8_rowwise", "fp8_block", "mxfp8", "int8"])
def test_each_scheme_takes_a_branch(scheme, pair):
    plain, folder = pair
    expected, model = glulam.apply_lora(plain, folder), quantized(plain, scheme)
    assert relative_error(model(IDS), expected(IDS)) > 0.4
    assert relative_error(glulam.apply_lora(model, folder)(IDS), expected(IDS)) < 0.15
    assert relative_error(quantized(expected, scheme)(IDS), expected(IDS)) < 0.15


def test_nothing_drops_a_branch(pair, tmp_path):
    model = glulam.apply_lora(quantized(pair[0]), pair[1])
    expected, mlp = model(IDS), model.transformer.layers[0].mlp
    with pytest.raises(ArgumentError, match="already in int8_weight_only"):
        quantized(model, "int8")
    for adapted in (model, mlp):
        with pytest.raises(ArgumentError, match="cannot hold an adapter"):
            glulam.save_checkpoint(adapted, tmp_path)
    assert not list(tmp_path.iterdir())
    head = quantized(model, exclude=["transformer"], include=["lm_head"])
    assert relative_error(head(IDS), expected) < 0.02
    assert relative_error(copy.deepcopy(model).half()(IDS), expected) < 0.01
    with torch.autocast("cpu", torch.bfloat16):
        assert relative_error(model(IDS).float(), expected) < 0.05
    torch.save(model, tmp_path / "model")
    assert torch.equal(torch.load(tmp_path / "model", weights_only=False)(IDS), expected)


def test_what_needs_whole_float_weights_says_so(tmp_path):
    theirs = family_model()
    plain = glulam.load_model(theirs)
    save_adapter(theirs, tmp_path / "dora", use_dora=True)
    save_adapter(theirs, tmp_path / "part", target_modules=["q_proj"], modules_to_save=["k_proj"])
    with pytest.raises(ArgumentError, match=r"use_dora.*int8_weight_only"):
        glulam.apply_lora(quantized(plain), tmp_path / "dora")
    with pytest.raises(ArgumentError, match=r"use_dora.*before shard"):
        glulam.apply_lora(glulam.shard(plain, glulam.Mapping(2, 0, tp_size=2)), tmp_path / "dora")
    with pytest.raises(ArgumentError, match=r"k_proj\.weight replaces only some rows"):
        glulam.apply_lora(quantized(plain), tmp_path / "part")


def test_layers_that_cannot_take_an_adapter(tmp_path):
    class Own(ColumnLinear):
        def forward(self, x):
            return x @ (self.weight * self.weights_scaling_factor).T

    factors = {"0.lora_A.weight": torch.ones(8, 4), "0.lora_B.weight": torch.full((4, 8), 1e5)}
    write_adapter(tmp_path, factors)
    first, narrow = ColumnLinear(4, 4), ColumnLinear(4, 4, dtype="float16")
    for layers, words in (
        ([first, ColumnLinear(4, 4, share_weight=first.weight)], "0.weight is also 1.weight"),
        ([glulam.quantize_model(Own(4, 4, bias=False), "int8")], "forward of its own"),
        ([narrow], "not finite in float16"),
        ([glulam.quantize_model(narrow, "int8")], "not finite in float16"),
    ):
        with pytest.raises(ArgumentError, match=words):
            glulam.apply_lora(torch.nn.Sequential(*layers), tmp_path)


def test_a_decoder_of_no_family_has_llamas_names(tmp_path):
    """Its packed `fc` has the activated half second."""
    plain, a, b = decoder(hidden_act="swiglu"), torch.randn(8, 48), torch.randn(80, 8)
    path = "model.layers.1.mlp.gate_proj"
    write_adapter(tmp_path, {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b})
    old, new = (x.transformer.layers[1].mlp for x in (plain, glulam.apply_lora(plain, tmp_path)))
    close(old.gate_layout.part((new.fc.weight - old.fc.weight).T, gate=True), (b @ a).T)
    assert not old.gate_layout.part((new.fc.weight - old.fc.weight).T, gate=False).any()


@pytest.mark.parametrize("variant", ["llama", "phi3", "qwen2-moe"])
@pytest.mark.parametrize(("backend", "dtype"), runs(("float32",)))
def test_an_engine_with_branches_is_saved_and_generates(backend, dtype, variant, tmp_path):
    theirs = family_model(variant, num_hidden_layers=1 + (variant == "qwen2-moe"))
    save_adapter(theirs, tmp_path / "adapter")
    model = glulam.apply_lora(quantized(glulam.load_model(theirs, dtype)), tmp_path / "adapter")
    glulam.build(model, backend=backend, **LIMITS).save(tmp_path / "engine")
    llm, (prompt,) = glulam.LLM(tmp_path / "engine"), prompts_of(5)
    assert_close(llm.engine(IDS[:1].to(llm.engine.device or "cpu")).cpu(), model(IDS[:1]))
    result = llm.generate([prompt], glulam.SamplingParams(max_tokens=3, ignore_eos=True))
    assert tokens_of(result) == [greedy(model, prompt, 3)]


@pytest.mark.parametrize("variant", ["llama", "mixtral"])
def test_tensorrt_builds_a_ranks_branches(variant, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    save_adapter(theirs := family_model(variant, num_hidden_layers=1), tmp_path / "adapter")
    model = glulam.apply_lora(quantized(glulam.load_model(theirs)), tmp_path / "adapter").half()
    part = glulam.shard(model, glulam.Mapping(2, 1, tp_size=2))
    for each in (model, part):
        assert ".lora" in glulam.build(each, backend="tensorrt", **LIMITS).explain()


def test_llm_takes_an_adapter_for_a_model_and_not_for_an_engine(pair):
    plain, folder = pair
    params, prompts = glulam.SamplingParams(max_tokens=6, ignore_eos=True), prompts_of(5)
    merged = glulam.apply_lora(plain, folder)
    for model, scheme, expected in (
        (plain, None, merged),
        (plain, "int8_weight_only", quantized(merged)),
        (quantized(plain), None, glulam.apply_lora(quantized(plain), folder)),
    ):
        llm = glulam.LLM(model, adapter=folder, quantization=scheme, backend="torch", **LIMITS)
        tokens = tokens_of(llm.generate(prompts, params))
        assert tokens == [greedy(expected, prompts[0], 6)] != [greedy(plain, prompts[0], 6)]
    with pytest.raises(ArgumentError, match="give adapter to the build"):
        glulam.LLM(llm.engine, adapter=folder)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("scheme", "more"), [("int8_weight_only", 4), ("int8", 4), ("fp8_rowwise", 4), ("fp8", 5)]
)
def test_a_branch_is_one_step_for_each_input(scheme, more, size, pair):
    """In `fp8`, the gate's kernel can no longer store only codes."""

    def count(model):
        part = glulam.shard(model.half(), glulam.Mapping(size, 0, tp_size=size))
        return glulam.build(part, backend="triton", **LIMITS).explain().count("Triton ")

    plain = quantized(pair[0], scheme)
    assert count(glulam.apply_lora(plain, pair[1])) == count(plain) + more


def adapted_mlp(folder, hidden, ffn, dtype, scheme):
    shapes = {"fc": (ffn, hidden), "gate": (ffn, hidden), "proj": (hidden, ffn)}
    factors = {f"{k}.lora_A.weight": torch.randn(16, n) * n**-0.5 for k, (_, n) in shapes.items()}
    factors |= {f"{k}.lora_B.weight": torch.randn(n, 16) / 4 for k, (n, _) in shapes.items()}
    plain = glulam.quantize_model(GatedMLP(hidden, ffn, "silu", False, dtype), scheme)
    return plain, glulam.apply_lora(plain, write_adapter(folder, factors, r=16))


@HERE
def test_the_sums_and_the_halves_cost_no_kernel(tmp_path):
    plain, mlp = adapted_mlp(tmp_path, 64, 128, "float16", "int8_weight_only")
    x = torch.randn(2, 3, 64).half()
    before, after = (glulam.build(each, backend="triton") for each in (plain, mlp))
    assert len(kernels_of(after, x)) == len(kernels_of(before, x)) + 4
    assert_close(after(x.to(after.device)).cpu(), mlp(x))


def _launch(folder):
    mlp = adapted_mlp(Path(folder), 1024, 2816, "bfloat16", "int8_weight_only")[1]
    glulam.build(mlp, backend="triton")(torch.zeros(1, 1024).bfloat16())


def test_the_factors_compile_for_hopper_as_one_kernel_each(tmp_path):
    names = [kernel["name"] for kernel in compile_launches(_launch, str(tmp_path))]
    assert names.count("_to_rank") == names.count("_from_rank") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "tensorrt"])
def test_a_branch_on_a_gpu(backend, tmp_path):
    _, mlp = adapted_mlp(tmp_path, 1024, 2816, "bfloat16", "int8_weight_only")
    engine = glulam.build(mlp, 512, backend)
    for count in (1, 16, 40, 300):
        x = torch.randn(count, 1024).bfloat16()
        assert_close(engine(x.cuda()).cpu(), mlp(x))
