"""Every example runs, and so does the Python code in the README and the docs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from glulam.checkpoint import HubUnreachableError
from glulam.distributed.launch import local_launch
from glulam.functional import ACT2FN
from glulam.quantization import SCHEMES

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HERE = [pytest.mark.gpu] if torch.cuda.is_available() else []  # examples take a GPU if they can


def script_of(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """An empty folder to work in, and registries that are as before at the end."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["python"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    before = [(registry, dict(registry)) for registry in (ACT2FN, SCHEMES)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_the_code_in_a_page_runs(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except HubUnreachableError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_in_a_page_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:\s]+)[)#]", BLOCK.sub("", page.read_text()))
    assert not [target for target in targets if not (page.parent / target).exists()]


@pytest.mark.parametrize(
    "path", [pytest.param(p, marks=HERE, id=p.name) for p in sorted(ROOT.glob("examples/*.py"))]
)
def test_an_example_runs(path):
    command, environment = [sys.executable, path], None
    if path.name.startswith("test_"):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    elif re.search(r"^\s*mpirun ", path.read_text(), re.MULTILINE):
        command, environment = local_launch(2, command)
    else:  # which spares a new process its imports
        runpy.run_path(str(path), run_name="__main__")
        return
    job = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
    assert job.returncode == 0, job.stdout + job.stderr
