"""The manual's shell commands run, on tiny models and cases. Each must have a test."""

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import small_bench
from support.backends import GPU, HERE
from support.families import family_model
from support.letters import save_tokenizer
from support.models import compress_and_save, small_model

import glulam
from glulam import cli
from glulam.bench.contenders import FAMILIES, OURS
from glulam.distributed.launch import local_launch
from glulam.quantization import SCHEMES

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
COMMAND_LINE = ROOT / "docs" / "command-line.md"
BLOCK = re.compile(r"^```bash\n(.*?)^```$", re.MULTILINE | re.DOTALL)
WITHOUT_PYTHON = ("CONTRIBUTING.md", "command-line.md", "performance.md")  # for test_manual.py
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def commands(page):
    lines = "".join(BLOCK.findall(page.read_text())).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


LINES = {shlex.join(words) for page in PAGES if page != COMMAND_LINE for words in commands(page)}
TAKEN = set()


def each(pattern):
    """Runs a test on the `words` of each command that matches, outside the command line's page."""
    lines = sorted(line for line in LINES if re.fullmatch(pattern, line))
    assert lines, f"no command in the manual matches {pattern}"
    TAKEN.update(lines)
    return pytest.mark.parametrize("words", list(map(shlex.split, lines)), ids=lines)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def save(model, name):
    """A folder of a model's name is taken before the hub's model."""
    model.save_pretrained(name)
    save_tokenizer(name)


def output_of(*words):
    job = subprocess.run(words, input="", capture_output=True, text=True)
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout + job.stderr


def test_no_command_is_without_a_test():
    assert not LINES - TAKEN


def test_no_block_is_of_a_kind_that_nothing_runs():
    others = [
        (page.name, fence)
        for page in PAGES
        for fence in re.findall(r"^[ >]*(?:```|~~~).*", page.read_text(), re.MULTILINE)[::2]
        if fence != "```bash" and (fence != "```python" or page.name in WITHOUT_PYTHON)
    ]
    assert others == [
        ("architecture.md", "```text"),  # a diagram
        ("quantization.md", "```py"),  # in test_llm_compressor.py
        ("testing.md", "```text"),  # an output, which test_manual.py compares
    ]


@HERE
@pytest.mark.mpi
def test_the_command_lines_page_runs_from_top_to_bottom(capsys):
    model = small_model(num_hidden_layers=4)
    save(model, MODEL)
    glulam.save_checkpoint(MODEL, "checkpoint", tp_size=2)
    np.save("x.npy", np.ones((3, model.config.hidden_size), np.float32))
    lines = commands(COMMAND_LINE)
    assert {words[1] for words in lines} >= set(cli.COMMANDS)
    for words in lines:
        arguments = words[words.index("glulam") + 1 :]
        if words[0] == "mpirun":
            line, env = local_launch(int(words[2]), [sys.executable, "-m", "glulam", *arguments])
            job = subprocess.run(line, env=env, input="", capture_output=True, text=True)
            assert job.returncode == 0, job.stderr
        else:
            assert cli.main(arguments) == 0, (words, capsys.readouterr().err)


@HERE
@each("glulam generate smollm2-w4a16 .*")
def test_a_folder_in_llm_compressors_format_generates(words, capsys):
    """It is written by compressed-tensors, as llm-compressor's is, but with no GPTQ."""
    groups = {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 64}}}
    model = small_model(hidden_size=64, head_dim=32, intermediate_size=128, vocab_size=27)
    compress_and_save(model, words[2], groups)
    save_tokenizer(words[2])
    assert cli.main([*words[1:], "--max-tokens", "4"]) == 0
    out, err = capsys.readouterr()
    assert re.fullmatch(r"[a-z? ]+\n", out) and "4 tokens" in err


@HERE
@each("glulam bench (?!--suite decode).*")
def test_a_benchmark_of_blocks_reports_each_case(words, monkeypatch, capsys):
    if "--chart" in words:
        pytest.importorskip("matplotlib")
    small_bench.shrink_blocks(monkeypatch)
    more = ["--ffn", "256"] * ("--ffn" in words)
    if GPU:  # where the workers and the peers would compile for minutes
        more += ["--workers=0", *(f"--skip={x}" for x in FAMILIES if x not in (*OURS, "eager"))]
    else:
        small_bench.time_blocks_on_a_cpu(monkeypatch)
    Path("docs").mkdir()
    with torch.compiler.set_stance("force_eager"):
        assert cli.main([*words[1:], *more]) == 0, capsys.readouterr().err
    out, err = capsys.readouterr()
    timed = re.findall(r"^(.*), 3 tokens: [\d.]+ us$", err, re.MULTILINE)
    tables = re.findall(r"^(.*): geometric mean .*\ntokens +triton .*\n3 +\d", out, re.MULTILINE)
    assert timed and tables == timed
    if "--chart" in words:
        assert Path(words[words.index("--chart") + 1]).read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(GPU, reason="its workers are forked, which CUDA does not allow")
@each("glulam bench --suite decode .*")
def test_a_benchmark_of_decoding_reports_each_case(words, monkeypatch, capsys):
    small_bench.shrink_decoding(monkeypatch)
    small_bench.allow_a_cpu(monkeypatch)
    with torch.compiler.set_stance("force_eager"):
        assert cli.main(words[1:]) == 0, capsys.readouterr().err
    out = capsys.readouterr().out
    assert f"{words[words.index('--model') + 1]}, in milliseconds" in out and "failed" not in out
    assert re.search(r"^bfloat16 +a prompt of 8 +[\d.]+ +[\d.]+ ", out, re.MULTILINE)
    assert ("transformers" in out) == ("transformers" not in words)


@each("python benchmarks/perplexity.py.*")
def test_the_perplexity_of_each_scheme_is_near_that_of_fake_quantization(
    words, monkeypatch, capsys
):
    name = words[2] if words[2:] else MODEL
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    save(family_model("granite-moe" if "granite" in name else "llama", **sizes), name)
    monkeypatch.setattr("glulam.cli.source.CALIBRATION_TOKENS", 128)
    monkeypatch.setattr("gc.collect", lambda: 0)  # which would take most of the time
    monkeypatch.setattr(sys, "argv", [*words[1:], "--tokens", "128"])
    runpy.run_path(str(ROOT / words[1]), run_name="__main__")
    out = capsys.readouterr().out
    rows = re.findall(r"^\| `(\w+)`.* \| (\S+)% \| (\S+)% \|$", out, re.MULTILINE)
    assert {scheme for scheme, *_ in rows} == set(SCHEMES)
    for scheme, ours, plain in rows:
        if not SCHEMES[scheme].is_packed:  # whose clipping only glulam searches for
            assert float(ours) == pytest.approx(float(plain), abs=0.1), scheme


@HERE
@each("python benchmarks/activations.py")
def test_the_benchmark_of_activations_times_a_row(words, monkeypatch, capfd):
    """Whether the row meets its target depends on the machine, and so does the exit status."""
    row = "qgeglu, int8" if GPU else "qgeglu_fwd"
    if GPU:
        subprocess.run([sys.executable, ROOT / words[1], row])
    else:
        spec = importlib.util.spec_from_file_location("activations", ROOT / words[1])
        spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
        vars(script).update(DEVICE="cpu", F=128, MANY=32, Replay=small_bench.TimedCall)
        monkeypatch.setattr(sys, "argv", [words[1], row])
        with torch.compiler.set_stance("force_eager"):
            script.main()
    out, err = capfd.readouterr()
    assert re.search(rf"^{row} +[\d.]+% +[\d.]+", out, re.MULTILINE), out + err
    assert "of 1 rows missed a target" in out


def make(*words):
    """With the environment of these tests as the one that is ready, so nothing is installed."""
    if not shutil.which("make") or not Path(sys.prefix, "bin", "glulam").exists():
        pytest.skip("needs make, and glulam installed in this environment")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, name)
    Path(".venv").symlink_to(sys.prefix)
    outer = ("MAKEFLAGS", "VENV", "MODEL", "PYTEST_ADDOPTS")  # from a make that runs these tests
    return output_of("env", *(f"-u{name}" for name in outer), *words, "--assume-old=.venv/ready")


@pytest.mark.mpi
@each("make run")
def test_make_run_answers_on_two_ranks_and_leaves_engines(words, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the README says that it needs no GPU
    save(small_model(num_hidden_layers=1, max_position_embeddings=64), MODEL)
    shown = make(*words)
    assert "2 ranks" in shown and "TensorRT engines are in build/engine" in shown


@each("make test ARGS=.*")
def test_make_test_runs_only_the_folder_that_it_is_given(words, monkeypatch):
    """In a checkout with two tests, one of which is elsewhere and would fail."""
    folder = Path(words[2].removeprefix("ARGS="))
    assert list((ROOT / folder).glob("test_*.py"))
    folder.mkdir(parents=True)
    (folder / "test_inside.py").write_text("def test(): assert True")
    Path("tests", "test_outside.py").write_text("def test(): assert False")
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "1")
    assert "1 passed" in make(*words)


@each("make (test|lint)")
def test_ci_runs_the_command_itself(words):
    assert shlex.join(words) in (ROOT / ".ci" / "run").read_text().splitlines()


@each("make docs")
def test_make_docs_writes_the_reference(words):
    """Without pdoc the recipe would install it, so then it is only expanded."""
    if Path(sys.prefix, "bin", "pdoc").exists():
        make(*words)
        assert "GatedMLP" in Path("build/docs/glulam/layers.html").read_text()
    else:
        assert "pdoc --output-directory build/docs glulam" in make(*words, "--dry-run")


@each("pip install .*")
def test_pip_finds_the_package_and_its_extras(words):
    """It builds the metadata and resolves it against what is installed, but installs nothing."""
    pytest.importorskip("tensorrt_rtx")
    for name in ("pyproject.toml", "README.md", "LICENSE"):  # as pip writes into the checkout
        shutil.copy(ROOT / name, name)
    shutil.copytree(ROOT / "glulam", "glulam", ignore=shutil.ignore_patterns("__pycache__"))
    offline = "--dry-run", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
    shown = output_of(sys.executable, "-m", *words, *offline)
    assert f"Would install glulam-{glulam.__version__}" in shown
    assert "does not provide the extra" not in shown
