"""`glulam bench`: its checks and its report anywhere, and a small run on a GPU."""

import json

import pytest
import torch

from glulam.bench.cases import FLOAT, Case, make_block
from glulam.bench.experts import make_experts
from glulam.bench.measure import Cell, checked_error
from glulam.bench.peers import peer_weights, peers_for
from glulam.bench.report import Run
from glulam.bench.timing import Card
from glulam.cli import main
from glulam.errors import EngineError


@pytest.mark.parametrize("scheme", [FLOAT, "int8", "mxfp8", "int8_weight_only", "int4_weight_only"])
def test_a_peer_passes_the_check_and_a_wrong_result_does_not(scheme):
    case = Case(scheme, ffn=128, hidden=128, tokens=(3,))
    block = make_block(case, torch.device("cpu"))
    y = peers_for(scheme)["eager"](block.x, *peer_weights(case, block))
    assert checked_error(case, y, block.reference(block.x)) > 0
    for wrong in (1.1 * y, y * torch.nan):
        with pytest.raises(EngineError, match="wrong by"):
            checked_error(case, wrong, block.reference(block.x))


@pytest.mark.parametrize("scheme", [FLOAT, "fp8_block"])
def test_experts_and_their_peer_pass_the_check_on_the_last_routing_alone(scheme):
    case = Case(scheme, 128, 128, (9,), experts=6, top_k=2)
    block = make_experts(case, torch.device("cpu"))
    expected, peer = block.reference(block.x), block.contenders(["torch.compile"])["eager"]
    for y in (peer[-1](block.x), block.layer(block.x, block.routings[-1])):
        assert checked_error(case, y, expected) > 0
    with pytest.raises(EngineError, match="2 of 6 experts"):
        checked_error(case, peer[-2](block.x), expected)


@pytest.mark.parametrize(("skewed", "share"), [(False, 0.1), (True, 0.5)])
def test_a_tenth_of_skewed_experts_gets_half_of_the_tokens(skewed, share):
    block = make_experts(Case(FLOAT, 8, 8, (4000,), 100, 1, skewed), torch.device("cpu"))
    assert (block.routings[0].argmax(-1) < 10).float().mean() == pytest.approx(share, abs=0.03)
    assert (block.experts_used(1), block.experts_used(4000)) == (1, 100)


def test_a_saved_run_is_shown_against_its_best_peer_and_drawn(tmp_path, capsys):
    def cell(tokens, **times):
        return Cell("fp8", 64, 128, tokens, 5.0, times, dict.fromkeys(times, 0.05))

    cells = [cell(1, triton=10, tensorrt=1, eager=40, Liger=20), cell(16, triton=10, eager=80)]
    saved, chart = tmp_path / "run.json", tmp_path / "chart.png"
    saved.write_text(json.dumps(Run({"GPU": "none"}, Card(1, 1, 1), cells).to_json()))
    assert main(["bench", "--show", str(saved), "--chart", str(chart)]) == 0
    assert "fp8 H=64 F=128: geometric mean 4.00" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_file_that_is_no_run_is_refused(tmp_path, capsys):
    (tmp_path / "run.json").write_text("[" * 100_000)
    assert main(["bench", "--show", str(tmp_path / "run.json")]) == 1
    assert "is not what `glulam bench --output` writes" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--scheme", "--suite", "--skip"])
def test_an_unknown_name_is_refused(option, capsys):
    assert main(["bench", option, "fp4"]) == 1
    assert "'fp4'; choose from" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cases", "count"),
    [
        ("--scheme fp8 --ffn 8192", 1),
        ("--suite experts --scheme fp8_block --hidden 512 --ffn 256", 2),
    ],
)
def test_a_small_run(cases, count, capsys):
    arguments = f"bench {cases} --tokens 16 --skip torch.compile --skip tensorrt --json"
    assert main(arguments.split()) == 0
    cells = json.loads(capsys.readouterr().out)["cells"]
    assert [(*cell["times"], *cell["errors"]) for cell in cells] == [
        ("triton", "eager") * 2
    ] * count
