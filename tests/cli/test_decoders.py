"""The `glulam` command on whole decoders: generate, build, inspect and check."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support.adapters import save_adapter
from support.decoders import greedy
from support.families import VOCABULARY, family_model
from support.networks import needs_tensorrt

import glulam
from glulam.cli import main
from glulam.distributed.launch import local_launch

LETTERS = "?<>:abcdefghijklmnopqrstuvwxyz \n\t"
LETTERS += "".join(map(chr, range(0x410, 0x410 + VOCABULARY - len(LETTERS))))
GLULAM = [sys.executable, "-m", "glulam"]


def save(folder, model, letters=LETTERS):
    """With one token for each letter, and a chat template that puts a prompt in brackets."""
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    ids = {letter: index for index, letter in enumerate(letters)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [], unk_token="?"))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    tokenizer.chat_template = "<{{ messages[0].content }}>"
    for part in (tokenizer, model):
        part.save_pretrained(folder)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It is in ./model, and has no end token."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(glulam.__file__).parents[1]), prepend=os.pathsep)
    save("model", made := family_model(eos_token_id=[]))
    return made


@pytest.fixture
def cli(model, capsys):
    def run(line, status=0):
        capsys.readouterr()
        ended, printed = main(shlex.split(line)), capsys.readouterr()
        assert ended == status, printed.err
        return printed

    return run


def answer(model, prompt, count=8):
    ids = greedy(lambda ids: model(ids).logits, list(map(LETTERS.index, prompt)), count)
    return "".join(LETTERS[token] for token in ids)


def test_the_answer_is_transformers_own_with_and_without_the_template(cli, model):
    out, err = cli("generate model hello --max-tokens 8")
    assert out.removesuffix("\n") == answer(model, "<hello>").removesuffix("\n")
    assert err.startswith("8 tokens, cut at the length limit; ") and err.endswith(" a second\n")
    report = json.loads(cli("generate model hello --raw --max-seq-len 13 --json").out)
    assert (report["text"], report["finish_reason"]) == (answer(model, "hello"), "length")
    assert "too few to time" in cli("generate model hello --max-tokens 2").err


@pytest.mark.mpi
def test_an_adapter_reaches_generate_and_build(cli, model):
    expected = answer(save_adapter(model, "adapter", lora_alpha=16), "<hello>")
    assert expected != answer(model, "<hello>")
    built = cli("build model --layer all --adapter adapter --backend torch -o engine")
    assert "adapter" in built.out
    for source in ("model --adapter adapter", "model --adapter adapter --tp 2", "engine"):
        report = json.loads(cli(f"generate {source} hello --max-tokens 8 --json").out)
        assert report["text"] == expected
    assert "give --adapter to" in cli("generate engine hello --adapter adapter", 1).err
    assert "for --layer all" in cli("build model --adapter adapter -o other", 1).err
    assert "adapter_config.json is missing" in cli("generate model hi --adapter model", 1).err


def test_a_seed_repeats_a_sample(cli):
    line = "generate model hello --max-tokens 12 --temperature 2 --top-k 50 --top-p 0.95 --seed"
    first, again, other = (cli(f"{line} {seed}").out for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("letter", "shown"), [("\x1b", r"\x1b"), ("\r", r"\r"), ("\t", "\t")])
def test_only_harmless_control_characters_reach_the_screen(cli, model, letter, shown):
    first = answer(model, "<hello>", 1)
    save("model", model, LETTERS.replace("\t", "!").replace(first, letter))
    assert cli("generate model hello --max-tokens 1").out == f"{shown}\n"


def test_a_model_that_gives_nan_is_a_failure(cli, model):
    model.lm_head.weight.data.fill_(torch.nan)
    save("model", model)
    assert "error: the model gave NaN" in cli("generate model hello", status=1).err


@pytest.mark.mpi
def test_it_starts_its_own_ranks_whatever_the_prompt(cli, model):
    out, err = cli("generate model : --tp 2 --max-tokens 8")
    assert out.removesuffix("\n") == answer(model, "<:>").removesuffix("\n")
    assert err.count("2 ranks") == 1
    err = cli("generate model hello --tp 2 --max-seq-len 4", status=1).err
    assert "a prompt has 7 tokens" in err and err.count("\n") == 1


@pytest.mark.mpi
def test_an_engine_of_two_ranks_runs_as_printed_and_under_the_users_mpirun(cli, model):
    built = cli("build model --layer all --tp 2 --backend torch --max_seq_len 24 -o engine").out
    line = built.partition("run it")[2].strip().removeprefix("glulam")
    report = json.loads(cli(f"{line} --json").out)
    assert (report["text"], report["ranks"]) == (answer(model, "<?our prompt>", 11), 2)
    command, environment = local_launch(2, [*GLULAM, *shlex.split(line), "--json"])
    job = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout)["text"] == report["text"]


@pytest.mark.mpi
def test_ranks_stream_and_end_with_the_command(model):
    line = "generate model hello --tp 2 --backend torch --max-tokens 99999 --max-seq-len 99999"
    with subprocess.Popen([*GLULAM, *line.split()], stdout=subprocess.PIPE) as command:
        try:
            assert command.stdout.read(1)
            started = descendants(command.pid)
        finally:
            command.terminate()
        command.communicate()
    assert command.returncode == 128 + signal.SIGTERM and len(started) >= 3
    assert not any(map(is_running, started))


def descendants(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return children + [x for child in children for x in descendants(child)]


def is_running(pid):
    with suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    return False


@needs_tensorrt
def test_tensorrt_engines_are_built_on_the_way_and_inspected(cli):
    line = "generate model hello --quant fp8 --max-tokens 3 --max-seq-len 32 --tensorrt-dir engine"
    assert "TensorRT engines are in engine" in cli(line).err
    shown = " ".join(cli("inspect engine").out.split())
    for words in ("backend tensorrt", "1 sequence of 32 tokens, 16.4 kB", "101 tokens", "fp8 per"):
        assert words in shown
    assert "tokenizer.json" in shown and shown.count(".mlp.proj") == 1


def test_build_takes_tensorrt_llms_spellings(cli):
    limits = "--max_batch_size 3 --max_seq_len 40 --max_num_tokens 16"
    line = f"build model --layer all --quant int8 --backend torch {limits} -o engine --json"
    assert json.loads(cli(line).out)["scheme"] == "int8"
    engine = glulam.load_engine("engine")
    assert (engine.max_batch_size, engine.max_seq_len, engine.max_tokens) == (3, 40, 16)


def test_the_group_size_reaches_every_command(cli):
    quant = "--quant int4_weight_only"
    for layer in ("0", "all"):
        cli(f"build model --layer {layer} {quant} --group-size 32 --backend torch -o engine")
        assert "int4 1x32" in cli("inspect engine").out
    for line, key in (
        ("run model --tokens 4 --backend torch", "error"),
        ("check model --tokens 4", "errors"),
        ("generate model hello --max-tokens 8 --backend torch", "token_ids"),
    ):
        small, whole = (cli(f"{line} {quant} --group-size {n} --json").out for n in (32, -1))
        assert json.loads(small)[key] != json.loads(whole)[key]


def test_a_quantized_checkpoint_keeps_its_group_size(cli):
    name = "int4_weight_only"
    glulam.quantize_model(glulam.load_model("model"), name, group_size=32).save_checkpoint("four")
    glulam.LLM("four", quantization=name, backend="torch")
    for layer in ("0", "all"):
        line = f"build four --layer {layer} --backend torch -o engine --quant {name}"
        cli(line)
        cli(f"{line} --group-size 32")
        assert f"already in {name}" in cli(f"{line} --group-size 128", 1).err


def test_check_covers_attention_and_its_perplexity_is_transformers_own(cli, model):
    Path("text").write_text(text := "the quick brown fox jumps over the lazy dog")
    line = "check model --quant fp8 --layer all --text text --exclude layers.1.attention --json"
    results, ids = json.loads(cli(line).out), torch.tensor([list(map(LETTERS.index, text))])
    expected = math.exp(model(ids, labels=ids).loss.item())
    assert results["perplexity_before"] == pytest.approx(expected, rel=1e-3)
    assert 1e-5 < abs(results["perplexity_after"] / results["perplexity_before"] - 1) < 0.1
    errors = results["errors"]
    assert errors.pop("transformer.layers.1.attention") == 0 and len(errors) == 3
    assert all(0.02 < error < 0.15 for error in errors.values())


def test_with_no_network_a_seeded_block_runs_if_asked(cli, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    line = "generate HuggingFaceTB/SmolLM2-135M-Instruct hello --backend torch"
    assert "the hub cannot be reached" in cli(line, status=1).err
    assert "seeded Llama-shaped block" in cli(f"{line} --offline-fallback").out


@pytest.mark.hub
def test_a_real_model_answers(cli):
    question = "'What is the capital of France?' --dtype float32"
    out, _ = cli(f"generate HuggingFaceTB/SmolLM2-135M-Instruct {question}")
    assert out == "The capital of France is Paris.\n"


def test_a_mistake_gives_one_line(cli, model):
    cli("build model --layer all --backend torch -o engine")
    cli("build model --backend torch -o mlp")
    model.save_pretrained("bare")
    for line, status, message in (
        ("generate model", 2, "Missing argument"),
        ("generate model ''", 1, "prompt is empty"),
        ("generate model caf\udce9", 1, "not UTF-8"),
        ("generate model hello --top-p 2", 1, "top_p must be"),
        ("generate model hello --tp 65", 1, "at most 64 ranks"),
        ("generate model hello --revision main", 1, "a folder has none"),
        ("generate bare hello", 1, "no tokenizer"),
        ("generate mlp hello", 1, "--layer all"),
        ("generate engine hello --quant fp8", 1, "give --quant to `glulam build`"),
        ("generate engine hello --tp 2 --max-seq-len 9", 1, "--tp and --max-seq-len"),
        ("run model --quant fp8 --group-size 32", 1, "is for --quant int4_weight_only"),
        ("run model --quant int4_weight_only --group-size 5", 1, "must be 32, 64, 128"),
        ("run engine", 1, "`glulam generate engine "),
        ("run model --layer all", 1, "`glulam generate model "),
        ("run model --layer -1", 2, "--layer"),
        ("build model -o new --layer most", 2, "--layer"),
        ("build model -o new --max-seq-len 8", 1, "for --layer all"),
        ("build model -o new --layer all --calibration x.npy", 1, "takes a text"),
        ("build bare -o new --layer all --quant fp8", 1, "no tokenizer"),
        ("check model --quant int8 --layer 1", 2, "only --layer all"),
    ):
        out, err = cli(line, status)
        assert not out and err.count("\n") == 1 and message in err, line


def test_a_tensorrt_llm_checkpoint_keeps_its_ranks(cli):
    glulam.save_checkpoint(glulam.load_model("model"), "sharded", tp_size=2)
    line = "build --checkpoint_dir sharded --layer all --backend torch -o engine --json"
    assert json.loads(cli(line).out)["ranks"] == 2
