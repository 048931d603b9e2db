"""Blocks of experts: routing, every scheme, every backend, and each way to divide them."""

import copy
import logging
import math

import pytest
import torch
from support import oracle
from support.backends import EIGHT_BIT, GPU, HERE, can_run, engine_for, quantized, runs
from support.cases import assert_same
from support.experts import block, choose, reference
from support.oracle import relative_error
from support.ranks import on_shared_ranks

import glulam
from glulam import Mapping
from glulam.backends.tensorrt.lowerings.experts import products_in_turns, route_by_topk
from glulam.errors import ArgumentError
from glulam.functional.experts import route
from glulam.graph.ops import OPS
from glulam.layers import MOE, MoeConfig, Routing, SharedMoE
from glulam.quantization.schemes import SCHEMES

MODES = MoeConfig.ExpertScaleNormalizationMode
DEEPSEEK = Routing(
    score="sigmoid",
    corrected=True,
    groups=4,
    kept_groups=2,
    best_in_group=2,
    renormalize=True,
    factor=2.5,
)
ROUTINGS = [
    Routing(),
    Routing(renormalize=True),
    Routing(groups=2, factor=16.0),
    Routing(score="sigmoid", scales_input=True),
    DEEPSEEK,
]


def tokens(*shape, dtype=torch.float32):
    return torch.randn(*shape, 48, generator=torch.Generator().manual_seed(1)).to(dtype)


@pytest.mark.parametrize(
    ("mode", "shares"), [(MODES.NONE, [0.4, 0.3]), (MODES.RENORMALIZE, [4 / 7, 3 / 7])]
)
def test_shares_are_renormalized_only_if_asked(mode, shares):
    routing = MoeConfig(4, 0, 2, mode).as_routing()
    found, experts = route(torch.tensor([1.0, 2, 3, 4]).log(), 2, routing)
    assert experts.tolist() == [3, 2]
    assert found.tolist() == pytest.approx(shares)


def test_renormalizing_cancels_the_factor_of_tensorrt_llms_last_mode():
    plain, renormalized = (MoeConfig(8, 0, 2, mode, 0.01, 0, 4, 2, 3.0) for mode in (3, 4))
    assert plain.as_routing() == Routing(groups=4, kept_groups=2, factor=3.0)
    assert renormalized.as_routing() == Routing(groups=4, kept_groups=2, renormalize=True)


def test_a_group_that_is_out_loses_even_to_negative_scores():
    routing = Routing(score="sigmoid", corrected=True, groups=2, best_in_group=2)
    correction = torch.tensor([-0.1, -0.2, -0.5, -0.6]) - 0.5
    assert route(torch.zeros(4), 2, routing, correction)[1].tolist() == [0, 1]


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_factor_counts_once_and_not_for_the_shared_expert(top_k):
    routing = Routing(renormalize=True, factor=2.5)
    moe = block(3, top_k, 1, 1, "identity", 1, routing, bias=False)
    for linear, value in (
        (moe.fc, 2),
        (moe.proj, 1),
        *((x, 1) for x in moe.shared_expert.children()),
    ):
        linear.weight.fill_(value)
    assert moe(torch.ones(1)).item() == pytest.approx(6)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_is_that_of_one_token_at_a_time(routing):
    logits = torch.randn(50, 12, generator=torch.Generator().manual_seed(0))
    correction = logits[0] / 4 if routing.corrected else None
    for own, shares, experts in zip(logits, *route(logits, 3, routing, correction), strict=True):
        wanted = choose(own.double(), 3, routing, correction)
        assert experts.tolist() == list(wanted)
        assert shares.tolist() == pytest.approx(list(map(float, wanted.values())), rel=1e-5)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("shape", [(), (9,), (2, 5)])
def test_a_block_is_the_weighted_sum_of_its_experts(routing, shape):
    moe, x = block(8, 3, shared=24, routing=routing, use_shared_gate=True), tokens(*shape)
    assert relative_error(moe(x), reference(moe, x)) < 1e-6


@pytest.mark.parametrize("act", oracle.ACTIVATIONS)
def test_experts_take_any_activation(act):
    moe, x = block(act=act, router_bias=True), tokens(7)
    assert relative_error(moe(x), reference(moe, x)) < 1e-6


def test_the_parameters_are_tensorrt_llms():
    mapping = Mapping(8, 5, tp_size=8, moe_tp_size=2, moe_ep_size=4)
    moe = SharedMoE(
        MoeConfig(8, 32, 2), 16, 24, "swiglu", mapping, False, "float16", list(range(8)), 8
    )
    assert {name: list(x.shape) for name, x in moe.named_parameters()} == {
        "router.weight": [8, 16],
        "fc.weight": [2, 24, 16],
        "proj.weight": [2, 16, 12],
        "shared_expert.fc.weight": [8, 16],
        "shared_expert.proj.weight": [16, 4],
    }
    assert moe.bfloat16().router.weight.dtype == torch.float32 != moe.dtype
    assert (mapping.moe_tp_rank, mapping.moe_ep_rank, mapping.ep_experts(8)) == (1, 1, [2, 3])
    assert mapping.moe_ep_groups == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert mapping.moe_tp_groups == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert (mapping.moe_tp_group, mapping.moe_ep_group) == ([1, 5], [4, 5, 6, 7])


ROWS = [("float32", None), ("float16", None), ("bfloat16", None)]
ROWS += [(dtype, scheme) for scheme in SCHEMES for dtype in ("float32", "bfloat16")]
MOST_ERROR = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_is_fake_quantization_of_each_expert(scheme):
    moe, x = block(hidden=48, inner=136, shared=24), tokens(40)
    moe.fc.weight[1] *= 30
    coded = glulam.quantize_model(moe, scheme, [x])
    assert coded.fc.weight.itemsize == 1 and coded.router.weight.dtype == torch.float32
    assert relative_error(coded(x), reference(moe, x, coded)) < 2e-3
    assert torch.equal(copy.deepcopy(coded)(x), coded(x))


@pytest.mark.parametrize(("backend", "dtype", "scheme"), runs(*ROWS))
def test_each_backend_gives_the_layers_result(backend, dtype, scheme):
    """One stage of 8-bit rounding may fall either way, which the bound for schemes allows."""
    x = tokens(70, dtype=getattr(torch, dtype))
    moe = quantized(block(8, 3, inner=136, shared=24, routing=DEEPSEEK, dtype=dtype), scheme, x)
    x = x[: 70 if GPU or backend == "torch" else 4]  # Triton's interpreter is slow
    run, bound = engine_for(moe, backend), max(MOST_ERROR[dtype], 3e-2 if scheme else 0)
    for batch in (x, x[:1], x[:1].expand_as(x), x):  # the third leaves most experts idle
        assert relative_error(run(batch), moe(batch)) < bound
    assert torch.equal(run(x), run(x))
    assert run(x[:0]).shape == (0, 48)


@pytest.mark.parametrize(("backend", "dtype"), runs(("float32",)))
@pytest.mark.parametrize("routing", ROUTINGS[1::3])
def test_a_token_of_nan_or_of_zeros_changes_no_other(backend, dtype, routing):
    moe, x = block(8, 3, routing=routing), tokens(8)
    spoiled = x.clone()
    spoiled[3], spoiled[4] = math.nan, 0
    y = engine_for(moe, backend)(spoiled)
    assert y[3].isnan().all() and y[4].isfinite().all()
    assert relative_error(y[5:], moe(x)[5:]) < 1e-5


@pytest.mark.parametrize("scheme", [None, *EIGHT_BIT])
def test_a_tensorrt_plan_keeps_the_codes_in_eight_bits(scheme, tmp_path):
    moe = block(8, 2, 768, 768, dtype="bfloat16", bias=False)
    moe = quantized(moe, scheme, torch.randn(256, 768, dtype=torch.bfloat16))
    glulam.build(moe, backend="tensorrt").save(tmp_path)
    weights = moe.fc.weight.nbytes + moe.proj.weight.nbytes
    assert weights < sum(file.stat().st_size for file in tmp_path.iterdir()) < 1.25 * weights


def test_what_tensorrt_is_given_computes_the_ops():
    for operands, attrs in OPS["route"].samples(lambda *shape: torch.randn(shape)):
        assert_same(
            route_by_topk(*operands, **attrs)[0], OPS["route"].compute(*operands, **attrs)[0]
        )
    weight, experts = torch.randn(11, 6, 8), torch.randn(3, 9, 14).argsort()[..., :2].int() - 1
    floats = {"x_format": None, "weight_format": None, "dtype": torch.float32, "wide": False}
    for x in (torch.randn(3, 9, 1, 8), torch.randn(3, 9, 2, 8)):
        wanted = OPS["grouped_linear"].compute(x, experts, None, weight, None, None, None, **floats)
        assert_same(products_in_turns(x, experts, lambda x, a, b: x @ weight[a:b].mT, 11), wanted)


def test_an_expert_that_calibration_missed_takes_the_widest_scale(caplog):
    moe, x = block(8, 1), tokens(3)
    busy = route(moe.router(x), 1, moe.routing)[1].flatten().long()
    with caplog.at_level(logging.WARNING, "glulam"):
        coded = glulam.quantize_model(moe, "fp8", [x])
    assert f"no token to {8 - len(busy.unique())} experts of fc" in caplog.text
    wanted = torch.full((8,), x.abs().max().item())
    wanted.scatter_reduce_(0, busy, x.abs().amax(1), "amax", include_self=False)
    assert torch.allclose(coded.fc.activation_scaling_factor.flatten() * 448, wanted)
    assert relative_error(coded(tokens(50)), moe(tokens(50))) < 0.12


@pytest.mark.parametrize(("backend", "dtype"), runs(("float32",)))
def test_a_correction_of_nan_is_not_hidden(backend, dtype):
    moe = block(8, 3, routing=DEEPSEEK)
    moe.router.correction_bias[5] = math.nan
    assert engine_for(moe, backend)(tokens(2)).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(dtype):
    moe, x = block(shared=16, dtype=dtype), tokens(50, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        y = moe(x.float())
    assert torch.equal(y, moe(x.to(dtype)))


def test_a_router_that_is_assigned_16_bits_stays_in_float32():
    moe, x = block(dtype="bfloat16"), tokens(5, dtype=torch.bfloat16)
    moe.load_state_dict({name: x.bfloat16() for name, x in moe.state_dict().items()}, assign=True)
    assert moe.bfloat16().router.weight.dtype == torch.float32
    assert relative_error(moe(x), reference(moe, x)) < MOST_ERROR["bfloat16"]


def test_gradients_reach_the_router_and_only_the_chosen_experts():
    moe, x = block(8, 2).requires_grad_(), tokens(1)
    moe(x).square().sum().backward()
    chosen = route(moe.router(x), 2, moe.routing)[1].flatten().sort().values
    assert moe.fc.weight.grad.flatten(1).any(1).nonzero().flatten().tolist() == chosen.tolist()
    assert moe.router.weight.grad.any()


def divided_every_way(backend, ep_sizes, rows):
    """Errors of a block whose 5 experts and 136 channels divide among none of the ranks."""
    size, rank, errors = glulam.mpi_world_size(), glulam.mpi_rank(), {}
    for ep_size in ep_sizes:
        mapping = Mapping(size, rank, tp_size=size, moe_ep_size=ep_size)
        for dtype, scheme in rows:
            if not can_run(backend, dtype, scheme):
                continue
            x = tokens(30, dtype=getattr(torch, dtype))
            moe = block(inner=136, shared=20, use_shared_gate=True, dtype=dtype)
            whole = quantized(moe, scheme, x)
            part = glulam.shard(whole, mapping)
            run = engine_for(part, backend)
            errors[ep_size, dtype, scheme] = max(
                relative_error(run(batch), whole(batch)) for batch in (x, x[:1])
            )
            if scheme and backend == "torch":
                late = quantized(glulam.shard(moe, mapping), scheme, x)
                errors[ep_size, dtype, f"late {scheme}"] = relative_error(late(x), part(x))
    return errors


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("backend", "size", "ep_sizes", "rows"),
    [("torch", size, {1, 2, size}, [*ROWS[:2], *ROWS[3::2]]) for size in (2, 4)]
    + [
        pytest.param(backend, 4, [2], [ROWS[1], *ROWS[2::2]][half::2], marks=pytest.mark.gpu)
        for backend in ("triton", "tensorrt")
        for half in range(2)
    ],
)
@HERE
def test_ranks_that_divide_experts_channels_or_both_give_the_whole_result(
    backend, size, ep_sizes, rows
):
    for errors in on_shared_ranks(divided_every_way, size, backend, ep_sizes, rows):
        for (_, dtype, scheme), error in errors.items():
            exact = not scheme or (scheme.startswith("late") and scheme[5:] != "fp8")
            assert error < (MOST_ERROR[dtype] if exact else 4e-2), (dtype, scheme)


def test_a_rank_holds_only_its_experts_and_sums_once():
    moe = block(8, shared=16)
    part = glulam.shard(moe, Mapping(4, 3, tp_size=4, moe_ep_size=2))
    assert torch.equal(part.proj.weight, moe.proj.weight[4:, :, 20:])
    assert part.shared_expert.proj.weight.shape == (48, 4)
    assert glulam.build(part, backend="torch").explain().count("allreduce") == 1


def test_a_hook_on_the_experts_stops_their_division():
    moe = block()
    moe.proj.register_forward_hook(lambda layer, args, y: y.relu())
    with pytest.raises(ArgumentError, match="hook"):
        glulam.shard(moe, Mapping(2, 0, tp_size=2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MoeConfig(4).validate(), "both be set"),
        (lambda: MoeConfig(4, 0, 5).validate(), "5 of 4 experts"),
        (lambda: MoeConfig(4, 0, 2, MODES.SPARSE_MIXER).validate(), "SPARSE_MIXER"),
        (lambda: MoeConfig(6, 0, 2, routing={"groups": 4}).validate(), "2 of 6 experts"),
        (lambda: MoeConfig(6, 0, 2, routing={"group": 2}).validate(), "'group'"),
        (lambda: MoeConfig(4, 0, 2, "NONE").validate(), r"0 \(NONE\)"),
        (lambda: MoeConfig(4, 0, 2, MODES.DEVICE_LIMITED).validate(), "device_limited_n_group"),
        (lambda: MoeConfig.from_dict({"experts": 2}), "'experts'"),
        (lambda: Routing(score="tanh"), "tanh"),
        (lambda: Routing(factor=math.nan), "factor"),
        (lambda: MOE(MoeConfig(), 8, 8, "silu"), "has experts"),
        (lambda: block(tp_group=[0, 1], tp_size=2), "pass the mapping"),
        (lambda: block(static_routing=True), "static_routing"),
        (lambda: block(group_size=128), "group_size"),
        (lambda: SharedMoE(MoeConfig(4, 0, 2), 8, 8, "silu"), "shared_expert_intermediate_size"),
        (lambda: block()(torch.zeros(3, 47)), "last axis of 48"),
        (lambda: block()(tokens(3).half()), "float16"),
        (lambda: block()(tokens(3), last_local_layer_residual=tokens(3)), "last_local"),
        (
            lambda: glulam.shard(block(use_all_reduce=False), Mapping(2, tp_size=2)),
            "use_all_reduce",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


def test_a_shared_expert_is_given_only_the_options_of_an_mlp():
    moe = SharedMoE(MoeConfig(4, 8, 2), 8, 8, "swiglu", static_routing=False, layout="gate_first")
    assert moe.shared_expert.gate_layout.gate_first


def test_a_config_is_json_data_that_tensorrt_llm_would_take():
    assert "routing" not in MoeConfig(8, 0, 2).to_dict()
    config = MoeConfig(8, 0, 2, routing=DEEPSEEK)
    assert MoeConfig.from_dict(copy.deepcopy(config.to_dict())).as_routing() == DEEPSEEK
