"""The manual's shell commands: glulam's run on a tiny model, and the others name what exists."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import typer.main
from support.backends import HERE
from support.letters import save_tokenizer
from support.models import small_model

import glulam
from glulam import cli
from glulam.distributed.launch import local_launch

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```bash\n(.*?)^```$", re.MULTILINE | re.DOTALL)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def commands(page):
    lines = "".join(BLOCK.findall(page.read_text())).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@HERE
@pytest.mark.mpi
def test_the_command_lines_page_runs_from_top_to_bottom(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    model = small_model(num_hidden_layers=4)
    model.save_pretrained(MODEL)  # a folder of this name is taken before the hub's model
    save_tokenizer(MODEL)
    glulam.save_checkpoint(MODEL, "checkpoint", tp_size=2)
    np.save("x.npy", np.ones((3, model.config.hidden_size), np.float32))
    lines = commands(ROOT / "docs" / "command-line.md")
    assert {words[1] for words in lines} >= set(cli.COMMANDS)
    for words in lines:
        arguments = words[words.index("glulam") + 1 :]
        if words[0] == "mpirun":
            line, env = local_launch(int(words[2]), [sys.executable, "-m", "glulam", *arguments])
            job = subprocess.run(line, env=env, input="", capture_output=True, text=True)
            assert job.returncode == 0, job.stderr
        else:
            assert cli.main(arguments) == 0, (words, capsys.readouterr().err)


def test_every_command_names_options_targets_extras_and_scripts_that_exist():
    ours = typer.main.get_command(cli.application()).commands
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for words in commands(page):
            match words[3:] if words[0] == "mpirun" else words:
                case ["glulam", command, *arguments]:
                    ours[command].make_context(command, arguments)  # raises unless they parse
                case ["make", target, *_]:
                    assert f"\n{target}:" in (ROOT / "Makefile").read_text()
                case ["pip", "install", package]:
                    assert set(re.findall(r"[\w-]+", package)) <= set(extras)
                case ["python" | "pytest", script, *_]:
                    assert (ROOT / script).exists()
                case _:
                    pytest.fail(f"nothing checks {shlex.join(words)!r} in {page.name}")
