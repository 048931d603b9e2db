"""`glulam bench` on blocks: its contenders and checks anywhere, and a small run on a GPU."""

import json
import os
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from glulam.bench.cases import EXPERTS, FLOAT, SUITES, Case, make_block
from glulam.bench.contenders import UNQUANTIZED, absence, contenders_in, functions_of
from glulam.bench.experts import make_experts
from glulam.bench.measure import checked_error, measure
from glulam.bench.rehearsal import Trial, rehearse, trials_for
from glulam.bench.timing import Card, time_in_turns
from glulam.cli import main
from glulam.errors import EngineError

CPU = torch.device("cpu")


@pytest.mark.parametrize("scheme", [FLOAT, "int8", "mxfp8", "int8_weight_only", "int4_weight_only"])
def test_a_peer_passes_the_check_and_a_wrong_result_does_not(scheme):
    case = Case(scheme, ffn=128, hidden=128, tokens=(3,))
    block = make_block(case, CPU)
    with torch.compiler.set_stance("force_eager"):
        y = functions_of(UNQUANTIZED if "4" in scheme else "eager", block)[0](block.x)
    assert checked_error(case, y, block.reference(block.x)) > 0
    for wrong in (1.1 * y, y * torch.nan):
        with pytest.raises(EngineError, match="wrong by"):
            checked_error(case, wrong, block.reference(block.x))


@pytest.mark.parametrize("scheme", [FLOAT, "fp8_block"])
def test_experts_and_their_peer_pass_the_check_on_the_last_routing_alone(scheme):
    case = Case(scheme, 128, 128, (9,), experts=6, top_k=2)
    block = make_experts(case, CPU)
    expected = block.reference(block.x)
    with torch.compiler.set_stance("force_eager"):
        peer = functions_of("eager" if scheme == FLOAT else UNQUANTIZED, block)
        *_, other, last = (function(block.x) for function in peer)
    for y in (last, block.layer(block.x, block.routings[-1])):
        assert checked_error(case, y, expected) > 0
    with pytest.raises(EngineError, match="2 of 6 experts"):
        checked_error(case, other, expected)


@pytest.mark.parametrize(("skewed", "share"), [(False, 0.1), (True, 0.5)])
def test_a_tenth_of_skewed_experts_gets_half_of_the_tokens(skewed, share):
    block = make_experts(Case(FLOAT, 8, 8, (4000,), 100, 1, skewed), CPU)
    assert (block.routings[0].argmax(-1) < 10).float().mean() == pytest.approx(share, abs=0.03)
    assert (block.experts_used(1), block.experts_used(4000)) == (1, 100)


def test_each_case_has_its_peers_and_a_skip_takes_a_whole_family():
    uniform, fp8, skewed = EXPERTS[::3]
    in_torch, sglang = ["triton", "eager", "torch.compile"], ["SGLang", "SGLang tuned"]
    assert list(contenders_in(uniform)) == [*in_torch, "triton_kernels", *sglang, "SGLang fused"]
    assert list(contenders_in(fp8)) == ["triton", UNQUANTIZED, *sglang]
    assert list(contenders_in(skewed)) == in_torch
    assert list(contenders_in(fp8, ["SGLang", "torch.compile"])) == ["triton"]
    int4, nvfp4, _ = (contenders_in(case).keys() for case in SUITES["four-bit"])
    assert int4 - nvfp4 == {"Marlin", "Humming", "MSLK", "tinygemm"}


def test_a_peer_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setattr("glulam.bench.contenders.installed", lambda package: package == "torch")
    block = make_block(Case("int4_weight_only", 128, 128, (1,)), CPU)
    assert absence("Marlin", block) == "sglang is not installed"
    assert absence("tinygemm", block) is None


def test_cells_with_the_same_kernels_are_compiled_once_and_each_family_starts_early(monkeypatch):
    monkeypatch.setattr("glulam.bench.rehearsal.installed", lambda _: True)
    trials = trials_for(EXPERTS, ())
    assert len(trials) == 3 * 5 * (6 + 3)
    assert {x.name for x in trials[:4]} == {"triton", "torch.compile", "triton_kernels", "SGLang"}
    for case in EXPERTS:
        assert {Trial.of(case, name, 16) for name in contenders_in(case, ["eager"])} < set(trials)


class Scripted(SimpleNamespace):
    __hash__, peak_bytes = object.__hash__, 0


def test_a_rehearsal_outlives_a_crash_and_a_plain_failure_is_left_to_the_timing(tmp_path):
    crash, after = Scripted(run=partial(os._exit, 3)), Scripted(run=(tmp_path / "ran").touch)
    case = Case(FLOAT, 8, 8, (1,))
    trials = [crash, Trial(case, "eager", 1), Trial(case, "nobody", 1), after]
    assert rehearse(trials, 1, 200) == {crash: "its process ended with status 3"}
    assert (tmp_path / "ran").exists()
    hang = Scripted(run=partial(time.sleep, 200))
    assert rehearse([hang], 2, 0.1) == {hang: "it gave no answer in 0.1 s"}


def test_an_outclassed_contender_has_only_three_turns():
    taken = []
    replays = {us: SimpleNamespace(time=lambda us=us: taken.append(us) or us) for us in (1, 5, 6)}
    assert time_in_turns(replays, outclassed=5) == {1: 1, 5: 5, 6: 6}
    assert [taken.count(us) for us in replays] == [15, 15, 3]


def test_a_peer_that_crashed_fails_or_is_wrong_gets_a_note_and_the_rest_are_timed(monkeypatch):
    """A CPU has no CUDA graphs, so a plain call stands in for the replay."""
    case = Case("int4_weight_only", 128, 128, (1, 2))
    block, notes = make_block(case, CPU), []

    def functions_of(name, block, copies):
        if name == "MSLK":
            raise OSError("no\nlibrary")
        return [lambda x: block.layer(x) * (len(x) if name == "Humming" else 1)]

    for name, value in {
        "functions_of": functions_of,
        "absence": lambda name, _: "gone" if name == "tensorrt" else None,
        "copies_past_l2": lambda _: 1,
        "Replay": lambda calls: SimpleNamespace(result=calls[-1](), time=lambda: 1.0),
    }.items():
        monkeypatch.setattr(f"glulam.bench.measure.{name}", value)
    fatal = {Trial.of(case, "Marlin", 2): "it crashed"}
    one, two = measure(block, Card(1, 1, 1), ["torch.compile"], fatal, notes.append)
    assert (list(one.times), list(two.times)) == (
        ["triton", "tinygemm", "Humming"],
        ["triton", "tinygemm"],
    )
    assert notes[:3] == [
        "tensorrt is left out: gone",
        f"MSLK is left out of {case}: OSError: no library",
        f"Marlin is left out of {case}: it crashed",
    ]
    assert f"Humming is left out of {case} at 2 tokens" in notes[3] and "wrong by" in notes[3]


@pytest.mark.parametrize("option", ["--scheme", "--suite", "--skip"])
def test_an_unknown_name_is_refused(option, capsys):
    assert main(["bench", option, "fp4"]) == 1
    assert "'fp4'; choose from" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
@pytest.mark.parametrize("line", ["", "--suite experts --suite decode --model tiny --workers 2"])
def test_blocks_need_a_gpu(line, capsys):
    assert main(["bench", *line.split()]) == 1
    assert "needs a CUDA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_small_run_of_three_suites(capsys):
    suites = "--suite main --suite experts --suite decode --model tiny --case prompt"
    skipped = "torch.compile tensorrt transformers Liger SGLang triton_kernels"
    line = f"bench {suites} --scheme bfloat16 --hidden 2048 --ffn 1024 --tokens 16 --json"
    assert main([*line.split(), *(f"--skip={name}" for name in skipped.split())]) == 0
    run = json.loads(capsys.readouterr().out)
    assert [(*x["times"], *x["errors"]) for x in run["cells"]] == [("triton", "eager") * 2] * 5
    assert [result["failure"] for result in run["results"]] == [None] and not run["notes"]
