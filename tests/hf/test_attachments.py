"""What holds on to a model's modules and parameters keeps working after `accelerate`, or raises."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import save
from support import oracle
from support.models import FFN, HIDDEN, VOCABULARY, inputs_of, small_model
from support.ranks import on_shared_ranks
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import glulam
from glulam.checkpoint import accelerate, load_mlp, save_checkpoint
from glulam.errors import ArgumentError, GlulamError
from glulam.layers import MLP

IDS = torch.arange(2, 26).view(2, 12) * 7 % (VOCABULARY - 2) + 2
TARGETS = {
    "llama": ["q_proj", "up_proj", "down_proj"],
    "phi3": ["gate_up_proj"],
    "gpt2": ["c_fc", "c_proj"],
    "bert": ["dense"],
    "t5": ["wi", "wo"],
    "opt": ["fc1", "fc2"],
}
FORMS = {"float": {}, "int8": {"scheme": "int8_weight_only"}, "engine": {"backend": "torch"}}
each_family = pytest.mark.parametrize("family", TARGETS)
each_form = pytest.mark.parametrize("form", FORMS)


def run(model):
    return model(**inputs_of(model, IDS))[0]


def assert_near(actual, expected, form="float"):
    assert oracle.relative_error(actual, expected) < (0.05 if form == "int8" else 1e-5)


def first_of_ours(model):
    return next(module for module in model.modules() if isinstance(module, MLP))


def adapted(model, **settings):
    peft = pytest.importorskip("peft")
    family = model.config.model_type
    config = peft.LoraConfig(
        target_modules=TARGETS[family],
        init_lora_weights=False,
        fan_in_fan_out=family == "gpt2",
        **settings,
    )
    torch.manual_seed(1)
    return peft.get_peft_model(model, config).eval()


def loaded(model, folder):
    return pytest.importorskip("peft").PeftModel.from_pretrained(model, folder)


@each_family
def test_an_adapter_is_applied_to_floats_and_codes_and_refused_by_an_engine(family, tmp_path):
    reference = adapted(small_model(family))
    reference.save_pretrained(tmp_path, save_embedding_layers=False)
    expected = run(reference)
    assert oracle.relative_error(run(small_model(family)), expected) > 0.1
    floats, codes, engine = (accelerate(small_model(family), **form) for form in FORMS.values())
    floats, codes = loaded(floats, tmp_path), loaded(codes, tmp_path)
    assert_near(run(floats), expected)
    assert_near(run(codes), expected, "int8")
    with pytest.raises(ArgumentError, match="merge it first"):
        save_checkpoint(floats, tmp_path / "mlps")
    assert_near(run(floats.merge_and_unload()), expected)
    for act in (codes.merge_and_unload, lambda: loaded(engine, tmp_path)):
        with pytest.raises(ArgumentError, match="merge an adapter into it before"):
            act()


def test_an_adapter_that_is_made_afterwards_saves_all_that_it_trains(tmp_path):
    model = accelerate(small_model(mlp_bias=True))
    model = adapted(model, bias="lora_only", modules_to_save=["gate_proj"])
    run(model).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    for base in (small_model(mlp_bias=True), accelerate(small_model(mlp_bias=True))):
        assert_near(run(loaded(base, tmp_path)), run(model))


@pytest.mark.parametrize("saved", [["mlp"], ["gate_proj", "up_proj", "down_proj"]])
def test_an_adapter_that_holds_whole_mlps(saved, tmp_path):
    """One that names the MLP itself must be merged first, since PEFT would look for our names."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=saved)
    reference = peft.get_peft_model(small_model(), config).eval()
    for parameter in reference.parameters():
        parameter.data *= 2 if parameter.requires_grad else 1
    reference.save_pretrained(tmp_path, save_embedding_layers=False)
    if saved == ["mlp"]:
        model = accelerate(loaded(small_model(), tmp_path).merge_and_unload())
    else:
        model = loaded(accelerate(small_model()), tmp_path)
    assert_near(run(model), run(reference))


def watch(model):
    """What each module gives, by its name, and the hooks' handles."""
    seen, names = {}, {module: name for name, module in model.named_modules()}

    def hook(module, args, y):
        if isinstance(y, torch.Tensor):
            seen[names.get(module)] = y

    return seen, [module.register_forward_hook(hook) for module in names]


@each_form
@each_family
def test_hooks_from_before_see_what_they_saw(family, form):
    model = small_model(family)
    seen, handles = watch(model)
    result, expected = run(model), dict(seen)
    accelerate(model, **FORMS[form])
    seen.clear()
    run(model)
    assert seen.keys() == expected.keys()
    for name, y in seen.items():
        assert_near(y, expected[name], form)
    for handle in handles:
        handle.remove()
    assert_near(run(model), result, form)
    assert any(isinstance(m, MLP) for m in model.modules()) == (form != "engine")


@each_form
@each_family
def test_a_tool_may_hook_every_module_afterwards(family, form):
    model = accelerate(small_model(family), **FORMS[form])
    expected = run(model)
    seen, _ = watch(model)
    assert_near(run(model), expected)
    assert any(name.endswith(".result" if form == "engine" else ".fc") for name in seen if name)


@pytest.mark.parametrize("form", ["float", "int8"])
@pytest.mark.parametrize("family", ["llama", "bert", "t5"])
def test_a_global_hook_acts_on_the_old_linears(family, form):
    def halve(module, args, y):
        return y / 2 if isinstance(module, torch.nn.Linear) else None

    model, reference = accelerate(small_model(family), **FORMS[form]), small_model(family)
    with register_module_forward_hook(halve):
        assert_near(run(model), run(reference), form)
    assert_near(run(model), run(reference), form)


@each_form
@each_family
def test_a_tool_may_observe_with_global_hooks(family, form):
    model, seen = accelerate(small_model(family), **FORMS[form]), set()
    expected, names = run(model), {module: name for name, module in model.named_modules()}
    with (
        FlopCounterMode(display=False) as counter,
        register_module_forward_hook(lambda module, args, y: seen.add(names.get(module, ""))),
    ):
        assert_near(run(model), expected)
    assert counter.get_total_flops() > 0
    assert any(name.endswith(".result" if form == "engine" else ".fc") for name in seen)


@each_form
def test_a_later_hook_on_an_old_module_acts_or_raises(form):
    model, reference = small_model(), small_model()
    mlp, up = model.model.layers[0].mlp, model.model.layers[0].mlp.up_proj
    accelerate(model, **FORMS[form])
    for module in (mlp, reference.model.layers[0].mlp):
        module.register_forward_hook(lambda _, args, y: -y)
    assert_near(run(model), run(reference), form)
    for module in (up, reference.model.layers[0].mlp.up_proj):
        module.register_forward_pre_hook(lambda _, args: args[0].flip(-1))
    x = torch.randn(3, HIDDEN)
    if form == "engine":
        with pytest.raises(ArgumentError, match="cannot run a hook on up_proj"):
            run(model)
        with pytest.raises(ArgumentError, match="part of an engine"):
            up(x)
    else:
        assert_near(run(model), run(reference), form)
        assert_near(up(x), reference.model.layers[0].mlp.up_proj(x), form)


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("llama", "model.layers.1.mlp"),
        ("llama", "model.layers.1.mlp.up_proj"),
        ("llama", "model.layers.1.mlp.act_fn"),
        ("gpt2", "transformer.h.0.mlp.c_proj"),
        ("bert", "encoder.layer.0.intermediate"),
        ("bert", "encoder.layer.0.output.dense"),
    ],
)
def test_a_checkpoint_takes_a_hook_on_an_old_module_only_if_it_observes(family, path, tmp_path):
    model, shapes = accelerate(small_model(family)), set()
    module = next(x for name, x in model.named_modules() if name.endswith(path))
    module.register_forward_hook(lambda _, args, y: shapes.add((args[0].size(-1), y.size(-1))))
    run(model)
    save_checkpoint(model, tmp_path)
    assert len(shapes) == 1
    module.register_forward_hook(lambda _, args, y: 2 * y)
    with pytest.raises(ArgumentError, match="a hook that changes it"):
        save_checkpoint(model, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_checkpoint_does_not_skip_the_layers_that_are_engines(tmp_path):
    model = small_model()
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *args: None)
    with pytest.raises(ArgumentError, match=r"layers\.0\.mlp is an engine"):
        save_checkpoint(accelerate(model, backend="torch"), tmp_path)


def test_hooks_on_our_layer_and_on_theirs_both_act():
    model, x = accelerate(small_model()), torch.randn(3, HIDDEN)
    mlp = model.model.layers[0].mlp
    expected = -6 * mlp(x)
    mlp.mlp.register_forward_hook(lambda _, args, y: -y)
    mlp.mlp.proj.register_forward_hook(lambda _, args, y: 2 * y)
    mlp.act_fn.register_forward_hook(lambda _, args, y: 3 * y)
    assert_near(mlp(x), expected)


def test_an_engine_refuses_a_part_that_is_replaced():
    model = accelerate(small_model(), backend="torch")
    model.model.layers[1].mlp.act_fn = torch.nn.GELU()
    with pytest.raises(ArgumentError, match=r"layers\.1\.mlp is an engine.*wrapper of act_fn"):
        run(model)


@each_form
@pytest.mark.parametrize("family", ["gpt2", "t5", "bert"])
def test_dropout_is_applied_in_training_mode(family, form):
    def seeded(model):
        torch.manual_seed(2)
        return run(model)

    model = accelerate(small_model(family).train(), **FORMS[form])
    assert_near(seeded(model), seeded(small_model(family).train()), form)
    assert_near(run(model.eval()), run(small_model(family)), form)


@pytest.mark.parametrize(("family", "rate"), [("gpt2", "resid_pdrop"), ("t5", "dropout_rate")])
def test_an_engine_refuses_training_mode_only_with_dropout(family, rate):
    with pytest.raises(ArgumentError, match="cannot run dropout"):
        run(accelerate(small_model(family), backend="torch").train())
    settings = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, rate: 0.0}
    model = accelerate(small_model(family, **settings), backend="torch").train()
    assert_near(run(model), run(small_model(family)))


@each_family
def test_an_optimizer_from_before_goes_on_training_the_same_parameters(family):
    def train(change):
        model = small_model(family)
        before = set(model.parameters())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for step in range(3):
            optimizer.zero_grad()
            run(change(model) if step == 1 else model).sin().mean().backward()
            optimizer.step()
        assert set(model.parameters()) == before
        return run(model)

    assert_near(train(accelerate), train(lambda model: model))


@pytest.mark.parametrize("form", ["int8", "engine"])
def test_a_replaced_parameter_can_be_read_but_not_changed(form):
    model = small_model()
    linear = model.model.layers[0].mlp.up_proj
    weight, values = linear.weight, linear.weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters())
    accelerate(model, **FORMS[form])
    for act in (
        optimizer.step,
        lambda: weight.data[0].zero_(),
        lambda: torch.nn.init.normal_(weight),
        lambda: setattr(weight, "data", values),
        lambda: linear.weight.data.zero_(),
        lambda: setattr(linear, "weight", torch.nn.Parameter(values)),
        lambda: linear.load_state_dict({"weight": values}),
    ):
        with pytest.raises(ArgumentError, match="has replaced this weight"):
            act()
    for read in (weight, copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert torch.equal(read, values)


def test_an_optimizer_may_hold_replaced_parameters_that_are_frozen():
    model = small_model()
    model.model.requires_grad_(False)
    optimizer, before = torch.optim.SGD(model.parameters()), model.lm_head.weight.clone()
    run(accelerate(model, "int8")).sum().backward()
    optimizer.step()
    assert not torch.equal(model.lm_head.weight, before)


@pytest.mark.parametrize("scheme", [None, "fp8_rowwise"])
@each_family
def test_an_accelerated_model_is_copied_stored_and_cast_as_before(family, scheme, tmp_path):
    model = accelerate(small_model(family), scheme)
    expected, state, file = run(model), model.state_dict(), io.BytesIO()
    assert save({name: x for name, x in state.items() if ".mlp." in name})
    assert not [name for name in state if name.endswith(("up_proj.weight", "c_fc.weight"))]
    assert {name.replace("transposed_", "") for name, _ in model.named_parameters()} <= set(state)
    assert "Engine(" in repr(accelerate(small_model(family), scheme, backend="torch"))
    torch.save(model, file)
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        first_of_ours(other).proj.weight.value = torch.zeros(first_of_ours(other).proj.weight.shape)
        assert not torch.equal(run(other), expected)
        other.load_state_dict(state)
        watch(other)
        assert_near(run(other), expected)
    save_checkpoint(model, tmp_path)
    x = torch.randn(3, HIDDEN)
    assert_near(load_mlp(tmp_path, 0)(x), first_of_ours(model)(x))
    assert first_of_ours(model.bfloat16()).fc.weight.itemsize == (1 if scheme else 2)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_functional_call_leaves_the_parameters_in_place(family):
    model = accelerate(small_model(family))
    parameters, expected = dict(model.named_parameters()), run(model)
    zeros = {name: torch.zeros_like(x) for name, x in parameters.items() if "mlp" in name}
    assert not torch.equal(torch.func.functional_call(model, zeros, IDS)[0], expected)
    assert set(model.parameters()) == set(parameters.values())
    assert torch.equal(run(model), expected)


def test_a_linear_takes_another_weight_but_no_parametrization():
    model, reference = small_model("gpt2"), small_model("gpt2")
    linears = [m.transformer.h[0].mlp.c_fc for m in (model, reference)]
    accelerate(model)
    for linear in linears:
        linear.weight = torch.nn.Parameter(-linear.weight.detach())
    assert_near(run(model), run(reference))
    for change in (
        lambda x: parametrize.register_parametrization(x, "weight", torch.nn.Tanh()),
        lambda x: prune.identity(x, "weight"),
    ):
        with pytest.raises(ArgumentError, match="has replaced this weight"):
            change(linears[0])


def test_gpt2s_layers_are_ours_in_every_way():
    model = accelerate(small_model("gpt2", n_inner=FFN))
    assert model.state_dict()["transformer.h.0.mlp.mlp.fc.weight"].shape == (FFN, HIDDEN)
    expected = run(accelerate(small_model("gpt2", n_inner=FFN), "int8"))
    assert_near(run(glulam.quantize_model(model, "int8")), expected)
    mlp, x = first_of_ours(model), torch.randn(3, HIDDEN)
    for same in (glulam.shard(mlp, glulam.Mapping()), glulam.build(mlp, backend="torch")):
        assert_near(same(x), mlp(x))


def test_a_model_whose_engine_cannot_be_built_is_left_as_it_was():
    model = small_model()
    kinds = [type(x) for x in (*model.modules(), *model.parameters())]
    with pytest.raises(GlulamError, match=r"engine runs on|needs tensorrt"):
        accelerate(model, backend="tensorrt")
    assert [type(x) for x in (*model.modules(), *model.parameters())] == kinds


def hook_and_wrap_a_shard():
    model = accelerate(small_model("phi3"), mapping=glulam.Mapping(2, glulam.mpi_rank(), tp_size=2))
    seen, _ = watch(model)
    result, mlp = run(model).detach(), model.model.layers[0].mlp
    mlp.down_proj = torch.nn.Sequential(mlp.down_proj)
    with pytest.raises(ArgumentError, match="divided among ranks"):
        run(model)
    return result, seen["model.layers.0.mlp.activation_fn"].shape[-1]


@pytest.mark.mpi
def test_a_shard_runs_hooks_on_its_channels_and_refuses_a_wrapper():
    for result, channels in on_shared_ranks(hook_and_wrap_a_shard, 2):
        assert_near(result, run(small_model("phi3")))
        assert channels == FFN // 2
