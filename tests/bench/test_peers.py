"""The operands that the benchmark gives its peers, and SGLang's kernels without their server."""

import subprocess
import sys

import pytest
import torch

from glulam.bench.cases import FLOAT, Case, make_block
from glulam.bench.experts import make_experts
from glulam.bench.measure import checked_error
from glulam.bench.peers import int4

CPU = torch.device("cpu")


def test_int4_peers_get_our_codes_as_gptq_packs_them():
    def gptq(codes, scales):
        nibbles = int4._as_gptq(codes)[:, None] >> torch.arange(0, 32, 4)[:, None] & 15
        weight = (nibbles.flatten(0, 1) - 8) * scales.repeat_interleave(128, 0)
        return lambda x: x @ weight

    case = Case("int4_weight_only", 384, 256, (3,))
    block = make_block(case, CPU)
    with torch.compiler.set_stance("force_eager"):
        assert checked_error(case, int4.mlp(gptq, block)(block.x), block.reference(block.x)) > 0


@pytest.mark.gpu
def test_tinygemm_is_right():
    case = Case("int4_weight_only", 512, 256, (3,))
    block = make_block(case, torch.device("cuda"))
    with torch.compiler.set_stance("force_eager"):
        y = int4.mlp(int4.tinygemm, block)(block.x)
    assert checked_error(case, y, block.reference(block.x)) > 0


def test_peers_of_experts_get_the_gate_first():
    block = make_experts(Case(FLOAT, 4, 8, (1,), experts=3), CPU)
    linear, gate = block.exact.fc.weight.data.chunk(2, 1)
    assert torch.equal(block.gate_first(interleaved=False), torch.cat([gate, linear], 1))
    pairs = block.gate_first(interleaved=True)
    assert torch.equal(pairs[:, ::2], gate) and torch.equal(pairs[:, 1::2], linear)


def test_sglangs_kernels_are_imported_and_its_server_is_not(tmp_path):
    needs_server = "raise ImportError('the server')"
    for name, text in {
        "__init__": needs_server,
        "_logging_once": "def install_logging_once(): pass",
        "srt/utils": needs_server,
        "srt/environ": "envs = 'real'",
        "kernels/__init__": "",
        "kernels/ops/__init__": needs_server,
        "kernels/ops/kernel": (
            "from sglang.srt.environ import envs\n"
            "from sglang.srt.utils import is_cuda, is_hip\n"
            "from sglang.srt.utils.custom_op import register_custom_op\n"
            "@register_custom_op(mutates_args=[])\n"
            "def facts(): return envs, is_cuda(), bool(is_hip())"
        ),
    }.items():
        (path := tmp_path / "sglang" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "from glulam.bench.peers.sglang_alone import sglang_module\n"
        "print(*sglang_module('sglang.kernels.ops.kernel').facts())"
    )
    assert subprocess.check_output([sys.executable, "-c", program]) == b"real True False\n"


def test_each_sorted_pair_gets_its_token_and_its_share():
    from glulam.bench.peers.openai_experts import _look_up

    device = "cuda" if torch.cuda.is_available() else "cpu"
    pairs, shares = torch.randperm(21, device=device).int(), torch.rand(7, 3, device=device)
    rows, in_order = pairs.new_zeros(32), shares.new_zeros(32)
    _look_up[(2,)](pairs, shares, rows, in_order, 21, 3, 16)
    assert rows.tolist() == (pairs // 3).tolist() + [0] * 11
    assert in_order.tolist() == shares.flatten()[pairs].tolist() + [0] * 11
