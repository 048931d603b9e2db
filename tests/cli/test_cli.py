"""The `glulam` command, on small checkpoints in folders."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.letters import save_tokenizer
from support.models import HIDDEN, small_model, write_llama
from support.networks import needs_tensorrt

import glulam
from glulam.checkpoint import save_checkpoint
from glulam.cli import main, output
from glulam.distributed.launch import local_launch
from glulam.runtime.storage.config import digest
from glulam.testing import assert_close

GPU = torch.cuda.is_available()
without_gpu = pytest.mark.skipif(GPU, reason="needs a machine with no GPU")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line that must end with `status`, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(glulam.__file__).parents[1]), prepend=os.pathsep)

    def run(line, status=0):
        ended, printed = main(shlex.split(line)), capsys.readouterr()
        assert ended == status, printed.err
        return printed

    return run


@pytest.fixture
def case(tmp_path):
    """A checkpoint in ./llama, an input in ./x.npy, and layer 1's result in float64."""
    tensors, x = write_llama(tmp_path / "llama"), torch.randn(2, 9, HIDDEN)
    np.save(tmp_path / "x.npy", x.numpy())
    fc, gate, proj = (
        tensors[f"model.layers.1.mlp.{name}_proj.weight"].double()
        for name in ("gate", "up", "down")
    )
    return (torch.nn.functional.silu(x.double() @ fc.T) * (x.double() @ gate.T)) @ proj.T


def mpirun(line):
    command, environment = local_launch(2, [sys.executable, "-m", "glulam", *line.split()])
    return subprocess.run(command, env=environment, input="", capture_output=True, text=True)


@pytest.mark.mpi
def test_the_whole_job_on_text_and_two_ranks(cli, device):
    if GPU and device.type == "cpu":
        pytest.skip("the command takes the GPU")
    small_model().save_pretrained("model")
    save_tokenizer("model")
    report = json.loads(cli("run model --layer 1 --quant fp8 --tp 2 --tokens 40 --json").out)
    assert report["backend"] == ("tensorrt" if GPU else "torch")
    assert (report["ranks"], report["tokens"], report["scheme"]) == (2, 40, "fp8")
    assert 0.02 < report["error"]["rms"] < 0.09 and report["seconds"] > 0
    assert len(report["engine_bytes"]) == 2
    assert GPU or len(report["tensorrt_engine_bytes"]) == 2


def test_the_reported_error_is_that_of_the_saved_output(cli, case):
    line = "run llama --layer 1 --quant int8 --backend torch --input x.npy --output y.npy --json"
    report = json.loads(cli(line).out)
    error = (torch.from_numpy(np.load("y.npy")) - case).norm() / case.norm()
    assert report["error"]["rms"] == pytest.approx(error.item()) and 0.003 < error < 0.03
    assert report["tensorrt_engine_bytes"] is None


@needs_tensorrt
@without_gpu
def test_with_no_network_the_fallback_says_so_and_only_if_asked(cli, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    line = "run HuggingFaceTB/SmolLM2-135M-Instruct --layer 3 --tokens 4 --repeat 1"
    assert "the hub cannot be reached" in cli(line, status=1).err
    out, err = cli(f"{line} --offline-fallback")
    assert "no network" in err and "seeded Llama-shaped block" in out
    assert "built but not run: with no GPU, the torch backend ran" in out


@pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("tensorrt", "triton"))]
)
@pytest.mark.mpi
def test_build_then_run_under_mpirun(cli, case, backend):
    options = "--max_num_tokens 8 --opt_num_tokens 4 --workers 2 --tp 2 --layer 1"
    built = cli(f"build --checkpoint_dir llama --output_dir engine {options} --backend {backend}")
    assert "mpirun -n 2 glulam run engine" in built.out
    assert "mpirun -n 2" in cli("run engine", status=1).err
    job = mpirun("run engine --input x.npy --output y.safetensors")
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("input    float32 [2, 9, 32], from x.npy") == 1
    assert_close(load_file("y.safetensors")["y"], case)


@pytest.mark.mpi
def test_the_whole_job_under_the_users_own_mpirun(cli, case):
    job = mpirun("run llama --layer 1 --input x.npy --backend torch --json")
    assert job.returncode == 0, job.stderr
    report = json.loads(job.stdout)
    assert report["ranks"] == len(report["engine_bytes"]) == 2 and report["error"]["rms"] < 1e-5


@pytest.mark.mpi
def test_a_mistake_that_all_ranks_make_is_printed_once(cli):
    job = mpirun("run . --quant fp9")
    assert job.returncode and job.stderr.count("fp9") == 1 and "Traceback" not in job.stderr


@needs_tensorrt
def test_tensorrt_is_the_default_and_a_sharded_checkpoint_keeps_its_ranks(cli, case):
    save_checkpoint("llama", "sharded", tp_size=2)
    assert "--calibration" in cli("build sharded -o engine --quant fp8", status=1).err
    line = "build sharded -o engine --quant fp8 --calibration x.npy --workers 2 --json"
    report = json.loads(cli(line).out)
    assert (report["backend"], report["ranks"], report["scheme"]) == ("tensorrt", 2, "fp8")
    config = json.loads(cli("inspect engine --json").out)
    assert [rank["size"] for rank in config["ranks"]] == report["engine_bytes"]
    shown = cli("inspect engine").out
    assert all(text in shown for text in ("float32 [1..8192, 32]", "fp8 per tensor", "NCCL"))


def test_bfloat16_goes_through_both_kinds_of_file(cli, case):
    cli("build llama -o engine --layer 1 --dtype bfloat16 --backend torch")
    save_file({"hidden": torch.from_numpy(np.load("x.npy"))}, "x.safetensors")
    cli("run engine --input x.npy --output y.safetensors")
    cli("run engine --input x.safetensors --output y.npy")
    y = load_file("y.safetensors")["y"]
    assert y.dtype == torch.bfloat16 and np.array_equal(np.load("y.npy"), y.float().numpy())
    assert_close(y, case)
    assert json.loads(cli("run engine --tokens 3 --json").out)["output_shape"] == [3, HIDDEN]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("frobnicate", 2, "No such command"),
        ("run llama --tp 0", 2, "--tp"),
        ("build llama", 2, "--output-dir"),
        ("build llama -o new --gemm_plugin float16", 2, "see `glulam build --help`"),
        ("build llama -o new --max-tokens 3000000000", 2, "2147483647"),
        ("build llama -o new --opt-tokens 3000000000", 2, "2147483647"),
        ("build llama -o new --tp 1025", 2, "1024"),
        ("build llama -o new --workers 1000000000", 2, "1024"),
        ("run llama --tp 65", 1, "at most 64 ranks on this host"),
        ("run engine --tokens 2000000000", 1, "at most 1,048,576 tokens"),
        ("run engine --repeat 10000001", 2, "--repeat"),
        ("check llama --quant fp8 --tokens 3000000000", 2, "--tokens"),
        ("bench --hidden 1000000000", 2, "--hidden"),
        ("bench --tokens 1 --tokens 1000000000", 2, "--tokens"),
        ("inspect ~no-such-user/engine", 1, "no folder"),
        ("inspect 'two  spaces'", 1, "no folder two  spaces"),
        ("run llama --quant fp4", 1, "choose from fp8"),
        ("run llama --backend cuda", 1, "triton"),
        ("run llama --layer 7", 1, "no layer 7"),
        ("run ./nowhere", 1, "no such folder"),
        ("run llama --calibration x.npy", 1, "serves only --quant fp8"),
        ("run llama --input narrow.npy", 1, "last axis of 32"),
        ("run engine --tp 2", 1, "give --tp to `glulam build`"),
        ("run engine --input nothing.npy", 1, "no file nothing.npy"),
        ("run engine --input damaged.npy", 1, "not a .npy file"),
        ("run engine --input narrow.npy", 1, "last axis of 32"),
        ("run engine --input whole.npy", 1, "holds int64"),
        ("run engine --input two.safetensors", 1, 'name it "x"'),
        ("run engine --output y.txt", 1, ".npy or .safetensors"),
        ("run engine --output nowhere/y.npy", 1, "no folder nowhere"),
        ("build -o new", 1, "name one checkpoint"),
        ("build llama -o llama", 1, "nothing is saved over it"),
        ("build llama -o new --max-tokens 4 --opt-tokens 8", 1, "opt_tokens <= max_tokens"),
        ("inspect llama", 1, "not a glulam engine"),
        ("build engine -o new", 1, "engine is an engine folder"),
        ("check engine --quant fp8", 1, "engine is an engine folder"),
        ("inspect engine/rank0.engine", 1, "is a file"),
        ("inspect nowhere", 1, "no folder nowhere"),
        pytest.param("run llama --backend tensorrt", 1, "finds none", marks=without_gpu),
    ],
)
def test_a_mistake_gives_one_line(cli, case, tmp_path, line, status, message):
    glulam.build(glulam.load_mlp("llama"), backend="torch").save("engine")
    np.save("narrow.npy", np.zeros((2, 5), np.float32))
    np.save("whole.npy", np.zeros((2, HIDDEN), np.int64))
    (tmp_path / "damaged.npy").write_text("1, 2, 3")
    save_file({"a": torch.ones(1), "b": torch.ones(1)}, "two.safetensors")
    out, err = cli(line, status)
    assert not out and err.startswith("error: ") and err.count("\n") == 1 and message in err


def test_a_number_that_the_dtype_cannot_hold_is_refused(cli, case):
    x = np.load("x.npy")
    x[1, 2, 3] = -1e5
    np.save("large.npy", x)
    np.save("vast.npy", x.astype(np.float64) * 1e35)
    model = "llama --backend torch --dtype float16"
    cli(f"build {model} -o engine")
    for line in (
        "run engine --input large.npy --output y.npy",
        f"run {model} --input large.npy --output y.npy",
        f"build {model} -o new --quant fp8 --calibration large.npy",
    ):
        assert "large.npy holds -100000, and float16 ends at 65504" in cli(line, status=1).err
    assert "holds -1e+40" in cli("run llama --input vast.npy --backend torch", status=1).err
    assert not Path("y.npy").exists() and not Path("new").exists()


def test_a_models_own_inputs_that_float16_cannot_hold_are_refused(cli):
    model = small_model()
    model.model.layers[0].post_attention_layernorm.weight.data.fill_(1e6)
    model.save_pretrained("model")
    save_tokenizer("model")
    assert "float16 ends at 65504" in cli("run model --dtype float16 --backend torch", 1).err


def test_a_result_that_overflows_gets_a_remark(cli, case):
    np.save("large.npy", np.sign(np.load("x.npy")) * 6e4)
    line = "run llama --backend torch --dtype float16 --input"
    assert "infinities or NaNs; float16" in cli(f"{line} large.npy").err
    assert not cli(f"{line} x.npy").err


def test_escape_codes_from_a_file_stay_text(cli, case):
    code, shown = "\x1b]0;title\x07\x9b2J\u202e", r"\x1b]0;title\x07\x9b2J\u202e"
    cli("build llama -o engine --backend torch")
    config = json.loads(Path("engine/config.json").read_text())
    del config["checksum"]
    config["glulam_version"] = config["ranks"][0]["steps"][0][0] = code
    Path("engine/config.json").write_text(json.dumps(config | {"checksum": digest(config)}))
    assert cli("inspect engine").out.count(shown) == 2
    assert cli("inspect engine --json").out.strip().isprintable()
    Path("engine/config.json").write_text(json.dumps(config | {"format_version": 99}))
    assert shown in cli("inspect engine", status=1).err


@pytest.mark.parametrize("folder", ["my engine", "it's; $HOME", "-engine"])
def test_the_printed_command_runs_as_it_is(cli, case, folder):
    built = cli(f"build llama --output-dir={shlex.quote(folder)} --backend torch").out
    assert folder in cli(built.partition("run it")[2].strip().removeprefix("glulam")).out


def test_a_tilde_is_the_home_folder_in_every_path(cli, case, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("build ~/llama -o ~/engine --layer 1 --backend torch")
    cli("build --checkpoint_dir=~/llama -o ~/fp8 --quant fp8 --calibration ~/x.npy --backend torch")
    assert "checksums match" in cli("inspect ~/engine").out
    assert "is an engine folder" in cli("check ~/engine --quant fp8", status=1).err
    cli("run ~/engine --input=~/x.npy --output=~/y.npy")
    assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), case)
    assert not list(Path().iterdir())


@pytest.mark.mpi
def test_doctor_finds_what_the_tests_run_on(cli, device):
    found = {name: part["found"] for name, part in json.loads(cli("doctor --json").out).items()}
    assert found["torch"] == torch.__version__ and bool(found["GPU"]) == GPU
    assert "MPI" in found["MPI"] and "tensorrt" in found["TensorRT"]
    assert found["auto backend"] == ("tensorrt" if GPU else "torch")


def test_help_and_version(cli):
    assert all(command in cli("").out for command in ("run", "build", "inspect", "doctor"))
    assert "ENGINE_DIR" in cli("inspect -h").out
    assert cli("--version").out == f"glulam {glulam.__version__}\n"


def test_figures_are_printed_in_their_own_unit(capsys):
    times = [output.duration(seconds) for seconds in (2.5, 0.1234, 0.9999, 5e-5, 1234)]
    assert times == ["2.5 s", "123 ms", "1 s", "50 us", "1230 s"]
    output.print_json({"error": float("nan")})
    assert capsys.readouterr().out == '{"error": null}\n'


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_do_not_import_torch(option):
    check = f"import sys, glulam.cli as c; c.main([{option!r}]); sys.exit('torch' in sys.modules)"
    assert "glulam" in subprocess.check_output([sys.executable, "-c", check], text=True)
