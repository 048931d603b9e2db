"""`glulam bench --suite decode`: its contenders, its check, its plan and its report."""

import json
from dataclasses import replace

import pytest
import torch

from glulam.bench.cases import FLOAT
from glulam.bench.decode import race
from glulam.bench.decode.cases import CASES, MODELS, Case
from glulam.bench.decode.contenders import PEER, contender
from glulam.bench.decode.reference import checked_shortfall
from glulam.bench.run import Run
from glulam.bench.timing import Card
from glulam.cli import main
from glulam.errors import EngineError

CPU, CARD = torch.device("cpu"), Card(3.04e6, 700e6, 1400e6)
NAMES = ["triton", PEER, "transformers", "tensorrt"]


def case_of(model, kind="step", scheme=FLOAT):
    return next(c for c in CASES if (c.model, c.kind, c.scheme) == (model, kind, scheme))


@pytest.mark.parametrize("name", ["torch", PEER, "transformers"])
def test_a_contender_passes_the_check_and_wrong_tokens_do_not(name):
    pytest.importorskip("transformers")
    case = case_of("tiny")
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        generate = contender(name, case, CPU).prepare(case)
        other, tokens = (generate(case.prompts(seed), case.new) for seed in (1, 0))
    assert checked_shortfall(case, case.prompts(), tokens, CPU) < 0.005
    with pytest.raises(EngineError, match="fall short"):
        checked_shortfall(case, case.prompts(), other, CPU)
    with pytest.raises(EngineError, match="other than 16 tokens"):
        checked_shortfall(case, case.prompts(), [row[1:] for row in tokens], CPU)


def test_the_check_sees_wrong_rotary_angles(monkeypatch):
    monkeypatch.setattr("glulam.bench.decode.contenders.ROTARY_BASE", 100.0)
    case = case_of("tiny")
    tokens = contender("torch", case, CPU).prepare(case)(case.prompts(), case.new)
    with pytest.raises(EngineError, match="fall short"):
        checked_shortfall(case, case.prompts(), tokens, CPU)


def test_sampled_tokens_must_lie_within_top_p():
    case = case_of("tiny", "top-p")
    tokens = contender("torch", case, CPU).prepare(case)(case.prompts(), case.new)
    assert checked_shortfall(case, case.prompts(), tokens, CPU) < 0.005
    for judged, given in ((replace(case, kind="step"), tokens), (case, case.prompts(1))):
        with pytest.raises(EngineError, match="fall short"):
            checked_shortfall(judged, case.prompts(), given, CPU)


def test_the_models_are_llamas_and_the_floor_counts_what_a_step_reads():
    one, eight = MODELS["1b"], MODELS["8b"]
    assert (one.weight_bytes - one.table_bytes) / 2 == pytest.approx(1.236e9, rel=1e-3)
    assert eight.weight_bytes / 2 == pytest.approx(8.03e9, rel=1e-3)
    assert case_of("1b").floor(CARD) == pytest.approx(0.815, abs=0.001)
    assert case_of("8b", scheme="fp8_rowwise").floor(CARD) == pytest.approx(2.65, abs=0.01)
    assert case_of("8b", "long").floor(CARD) == pytest.approx(4.94 + 2.87, abs=0.01)
    assert case_of("8b", "prompt").floor(CARD) == pytest.approx(42.4, abs=0.1)


def test_waves_fit_the_card_and_ours_meets_the_peer():
    jobs = race.jobs_for([case for case in CASES if case.model != "tiny"], NAMES)
    waves = race.waves_of(jobs, room := 70 * 2**30)
    assert sorted(map(str, jobs)) == sorted(str(job) for wave in waves for job in wave)
    assert all(sum(job.peak_bytes for job in wave) <= room for wave in waves)
    assert [job.name for job in waves[0]].count(PEER) == 3
    assert [job.name for job in waves[1]][:2] == ["triton", PEER]
    assert max(map(len, race.waves_of(jobs, room, workers=2))) == 2


def test_a_saved_run_is_shown_with_its_ratios_and_failures(tmp_path, capsys):
    step, fp8 = case_of("8b"), case_of("8b", scheme="fp8_rowwise")
    results = [
        race.Result(step, "triton", 5.0),
        race.Result(step, PEER, 6.0),
        race.Result(step, "tensorrt", failure="it fell over"),
        race.Result(case_of("8b", "top-p"), "triton", 5.2),
        race.Result(fp8, "triton", 3.0),
    ]
    saved = tmp_path / "run.json"
    saved.write_text(json.dumps(Run({"GPU": "none"}, CARD, [], results).to_json()))
    assert main(["bench", "--show", str(saved)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for row in ("5.000 failed 6.000 4.946 99% 1.20", "95% +4.0%", "88% 2.00", "it fell over"):
        assert row in shown
    saved.write_text(saved.read_text().replace('"8b"', '"9b"'))
    assert main(["bench", "--show", str(saved)]) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--suite decode --ffn 8", "not for decode"),
        ("--suite decode --model 70b", "choose from"),
        ("--suite decode --model 1b --case long", "no case"),
        ("--model 1b", "for --suite decode"),
    ],
)
def test_a_mistake_is_refused(line, message, capsys):
    assert main(["bench", *line.split()]) == 1
    assert message in capsys.readouterr().err


def test_one_that_fails_or_is_late_is_a_result_and_the_rest_go_on():
    case = Case("tiny", FLOAT, "prompt", 1, 8, 1)
    failed, timed = race.race([case], ["no backend", "torch"], CPU, 200, print)
    assert "unknown backend" in failed.failure and (timed.name, timed.failure) == ("torch", None)
    (late,) = race.race([case], ["torch"], CPU, 0, print)
    assert "no answer in 0 s" in late.failure


def test_a_whole_run(device, tmp_path, capsys, monkeypatch):
    if device.type == "cpu":
        if torch.cuda.is_available():
            pytest.skip("the command takes the GPU")
        monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling C++ takes minutes
    line = "bench --suite decode --model tiny --skip transformers --skip tensorrt --json --output"
    assert main([*line.split(), str(tmp_path / "run.json")]) == 0
    out, err = capsys.readouterr()
    run = json.loads(out)
    assert run == json.loads((tmp_path / "run.json").read_text())
    assert [result["failure"] for result in run["results"]] == [None] * 8 and err.count(" ms") == 8
    assert [x["case"]["kind"] for x in run["results"] if x["name"] == PEER] == ["step", "prompt"]
