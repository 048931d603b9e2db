"""`glulam bench`: its checks and its report anywhere, and a small run on a GPU."""

import json

import pytest
import torch

from glulam.bench.cases import FLOAT, Case, make_block
from glulam.bench.measure import Cell, checked_error
from glulam.bench.peers import peer_weights, peers_for
from glulam.bench.report import Run
from glulam.bench.timing import Card
from glulam.cli import main
from glulam.errors import EngineError


@pytest.mark.parametrize("scheme", [FLOAT, "int8", "mxfp8", "int8_weight_only"])
def test_a_peer_passes_the_check_and_a_wrong_result_does_not(scheme):
    case = Case(scheme, ffn=128, hidden=128, tokens=(3,))
    block = make_block(case, torch.device("cpu"))
    y = peers_for(scheme)["eager"](block.x, *peer_weights(case, block))
    assert checked_error(case, y, block.reference(block.x)) > 0
    for wrong in (1.1 * y, y * torch.nan):
        with pytest.raises(EngineError, match="wrong by"):
            checked_error(case, wrong, block.reference(block.x))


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
def test_a_small_run(capsys):
    arguments = "bench --scheme fp8 --ffn 8192 --tokens 16 --skip torch.compile --skip tensorrt"
    assert main([*arguments.split(), "--json"]) == 0
    (cell,) = json.loads(capsys.readouterr().out)["cells"]
    assert set(cell["times"]) == set(cell["errors"]) == {"triton", "eager"}
