"""A saved run of `glulam bench`, as tables, as Markdown and as a chart."""

import json

import pytest

from glulam.bench.contenders import UNQUANTIZED
from glulam.bench.decode.cases import CASES
from glulam.bench.decode.race import Result
from glulam.bench.measure import Cell
from glulam.bench.run import Run
from glulam.bench.timing import Card
from glulam.cli import main


def cell(tokens, times, ffn=128, **routing):
    return Cell("fp8", 64, ffn, tokens, 5.0, times, dict.fromkeys(times, 0.05), **routing)


@pytest.fixture
def show(tmp_path, capsys):
    def show(data, *options):
        (tmp_path / "run.json").write_text(json.dumps(data))
        assert main(["bench", "--show", str(tmp_path / "run.json"), *options]) == 0
        return capsys.readouterr().out

    return show


def test_a_file_of_the_first_release_is_shown_against_its_best_peer_and_drawn(show, tmp_path):
    sizes = {"scheme": "fp8", "hidden": 64, "ffn": 128, "floor": 5.0}
    each = {1: {"triton": 10, "tensorrt": 1, "eager": 40, "Liger": 20}}
    each[16] = {"triton": 10, "eager": 80}
    cells = [
        sizes | {"tokens": tokens, "times": times, "errors": dict.fromkeys(times, 0.05)}
        for tokens, times in each.items()
    ]
    card = {"bandwidth": 3e6, "rate_16_bit": 7e8, "rate_8_bit": 14e8}
    data = {"versions": {"GPU": "none"}, "card": card, "cells": cells}
    shown = " ".join(show(data, "--chart", str(tmp_path / "chart.png")).split())
    assert "3.00 TB/s matrix rate 700 TFLOP/s in bfloat16, 1400 in 8 bits" in shown
    assert "fp8 H=64 F=128: geometric mean 4.00" in shown
    assert "1 10.0 1.0 40.0 20.0 2.00 50% 1.00" in shown
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_one_run_holds_mlps_experts_decoding_and_notes(show):
    cells = [
        cell(1, {"triton": 10}),
        cell(1, {"triton": 10, UNQUANTIZED: 5, "SGLang": 30, "SGLang tuned": 20}, experts=8),
        cell(1, {"triton": 10, UNQUANTIZED: 5}, ffn=256, experts=8),
    ]
    results = [Result(CASES[0], "triton", 1.0), Result(CASES[0], "tensorrt", failure="a | b")]
    run = Run({"GPU": "none"}, Card(3e6, 7e8, 14e8), cells, results, ["Marlin is left out"])
    assert Run.from_json(json.loads(show(run.to_json(), "--json"))) == run
    assert "Marlin is left out" in show(run.to_json())
    lines = show(run.to_json(), "--markdown").splitlines()
    start = lines.index("fp8 H=64 F=128, 1 of 8 experts: geometric mean 2.00")
    assert lines[start + 1 : start + 5] == [
        "",
        "| tokens | ours | best peer | its name | peer / ours |",
        "| --- | --- | --- | --- | --- |",
        "| 1 | 10.0 | 20.0 | SGLang tuned | 2.00 |",
    ]
    assert {
        "| 1 | 10.0 |  |  |  |",
        f"| 1 | 10.0 | 5.0 | {UNQUANTIZED} | 0.50 |",
        "| fp8 | uniform | 1.000 | 0.50 |",
        "| bfloat16 | a step at batch 1 | 1.000 | failed | 0.826 | 83% |  |  |",
        "| Marlin is left out |",
        rf"| tensorrt failed in {CASES[0]}: a \| b |",
    } <= set(lines)


@pytest.mark.parametrize(
    "text", ["[" * 100_000, "[]", "{}", '{"versions": 1, "card": null}'], ids=len
)
def test_a_file_that_is_no_run_is_refused(text, tmp_path, capsys):
    (tmp_path / "run.json").write_text(text)
    assert main(["bench", "--show", str(tmp_path / "run.json")]) == 1
    assert "is not what `glulam bench --output` writes" in capsys.readouterr().err
