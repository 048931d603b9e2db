"""What the MLPs, the linears and `Parameter` gained after TensorRT-LLM 0.6."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.cases import MODES, assert_same, check
from support.ranks import on_shared_ranks

import glulam
from glulam import functional as fn
from glulam.errors import ArgumentError
from glulam.functional.collectives import AllReduceFusionOp, AllReduceParams, reduce_scatter
from glulam.layers import MLP, FusedGatedMLP, GatedMLP, RowLinear
from glulam.quantization import SCHEMES
from glulam.testing import assert_close

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
GAIN = torch.linspace(0.5, 1.5, 8)


def part_of(model, rank):
    return glulam.shard(model, glulam.Mapping(2, rank, tp_size=2))


def with_norm(x, **more):
    fusion = AllReduceFusionOp.RESIDUAL_RMS_NORM
    return AllReduceParams(fusion_op=fusion, residual=x, norm_weight=GAIN, eps=0.1, **more)


def normed(y):
    return [F.rms_norm(y, [8], GAIN, 0.1), y]


@pytest.mark.parametrize(("mode", "dtype"), MODES)
def test_an_inner_norm_comes_before_proj_and_a_fused_one_after(mode, dtype):
    torch.manual_seed(0)
    mlp = GatedMLP(8, 16, "silu", True, dtype, None, 1, None, True, 0.5)

    def exact(x):
        def through(layer, x):
            return F.linear(x, layer.weight.float(), layer.bias.float())

        inner = F.silu(through(mlp.fc, x.float())) * through(mlp.gate, x.float())
        y = through(mlp.proj, F.layer_norm(inner, [16], eps=0.5)) + x
        return [each.to(x.dtype) for each in normed(y)]

    check(lambda x: mlp(x, None, with_norm(x)), exact, mode, dtype, ((5, 8), (3, 8)))


def test_an_mlp_with_an_inner_norm_quantizes_stays_whole_and_is_not_saved(tmp_path):
    mlp = MLP(8, 16, "gelu", inner_layernorm=True)
    assert_close(glulam.quantize_model(mlp, "int8")(X), mlp(X), scheme="int8")
    assert torch.equal(part_of(mlp, 1)(X), mlp(X))
    with pytest.raises(ArgumentError, match="cannot hold inner_layernorm"):
        glulam.save_checkpoint(mlp, tmp_path)


@pytest.mark.parametrize("ninth", [False, 1, None])
def test_only_true_in_ninth_place_is_an_inner_norm(ninth):
    assert MLP(8, 8, "relu", True, None, None, 1, None, ninth).inner_layernorm is None


def test_the_parts_of_an_expert_add_up_to_it():
    expert = GatedMLP(8, 12, "silu", is_expert=True)
    assert_same(part_of(expert, 0)(X) + part_of(expert, 1)(X), expert(X))
    assert torch.equal(part_of(torch.nn.Sequential(expert), 0)(X), expert(X))
    with pytest.raises(ArgumentError, match="all-reduce is the caller's"):
        expert(X, all_reduce_params=with_norm(X))


def test_gegelu_takes_its_limit_in_the_call():
    mlp = MLP(8, 12, "gegelu")
    assert_same(mlp(X, gegelu_limit=0.25), mlp.proj(fn.gegelu(mlp.fc(X), 0.25)))


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_fused_fc_is_gate_and_then_fc(scheme):
    source = FusedGatedMLP(32, 128, "silu")
    source.gate.weight.value = -source.fc.weight.raw_value  # so that one scale serves both
    x = X.repeat(1, 4)
    source = glulam.quantize_model(source, scheme, [x]) if scheme else source
    state = source.state_dict()
    for name in dict(source.fc.named_parameters()):
        gate, fc = state.pop(f"gate.{name}"), state.pop(f"fc.{name}")
        state[f"fused_fc.{name}"] = fc if fc.shape == (1,) else torch.cat([gate, fc])
    loaded = FusedGatedMLP(32, 128, "silu", quant_mode=scheme)
    loaded.load_state_dict(state)
    assert torch.equal(loaded(x), source(x))
    assert loaded.use_fp8_qdq == (scheme == "fp8")


def test_the_operands_of_no_fusion_go_unused():
    assert fn.allreduce(X, [0], AllReduceParams(residual=X)) is X


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: fn.allreduce(X, [0], with_norm(None)), "needs a residual"),
        (lambda: fn.allreduce(X, [0], with_norm(X, scale=GAIN)), "takes no scale"),
        (
            lambda: fn.allreduce(
                X, [0], AllReduceParams(0, 0, AllReduceFusionOp.LAST_PROCESS_FOR_UB)
            ),
            "fusion_op=LAST_PROCESS_FOR_UB is not there",
        ),
        (lambda: reduce_scatter(X, [0, 1]), "must know which of the ranks"),
        (lambda: reduce_scatter(X, [0, 1, 2], rank=1), "3 equal shares"),
    ],
)
def test_a_collective_that_cannot_be_is_refused(mistake, message):
    with pytest.raises(ArgumentError, match=message):
        mistake()


class Scatter(torch.nn.Module):
    def forward(self, x):
        return reduce_scatter(x, [1, 0])


def collectives():
    rank = glulam.mpi_rank()
    torch.manual_seed(0)
    linear = RowLinear(8, 8)
    fused = part_of(linear, rank)(X.chunk(2, 1)[rank], all_reduce_params=with_norm(X, bias=GAIN))
    assert_same(fused, normed(linear(X) + GAIN + X))
    glulam._utils.mpi_barrier()
    rows = {0: torch.export.Dim("rows", min=2, max=8)}
    engine = glulam.build(Scatter(), backend="torch", example=(X,), dynamic_shapes=(rows,))
    return [run((1 + rank) * X).tolist() for run in (Scatter(), engine)]


@pytest.mark.mpi
def test_ranks_fuse_a_norm_and_scatter_a_sum():
    expected = [[half.tolist()] * 2 for half in (3 * X[2:], 3 * X[:2])]
    assert on_shared_ranks(collectives, 2) == expected


def test_a_parameter_knows_if_it_was_set_and_gives_numpy_data():
    linear, buffer = RowLinear(2, 2, dtype="bfloat16"), glulam.Parameter(np.ones(2), is_buffer=True)
    assert buffer.is_inited() and not buffer.requires_grad and not linear.weight.is_inited()
    linear.weight._value = np.eye(2)
    assert linear.weight.is_inited() and not linear.bias.is_inited()
    assert glulam._utils.numpy_to_torch(linear.weight._value).tolist() == [[1, 0], [0, 1]]
    linear.load_state_dict({"bias": torch.ones(2)}, strict=False)
    assert linear.bias.is_inited()
