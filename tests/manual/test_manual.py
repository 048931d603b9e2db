"""The examples and the manual's Python code run: today's, and those of commit 8d316cb."""

import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from glulam.backends.tensorrt.lowerings import LOWERINGS
from glulam.checkpoint import HubUnreachableError
from glulam.distributed.launch import local_launch
from glulam.functional import ACT2FN
from glulam.graph.ops import OPS
from glulam.quantization import SCHEMES

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"-?[\d.]+")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = ROOT / "tests" / "fixtures" / "8d316cb" / "manual.tar.xz"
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
    before = [(registry, dict(registry)) for registry in (ACT2FN, SCHEMES, OPS, LOWERINGS)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.fixture
def path(request, tmp_path):
    """A file of this checkout, or one of the release's if its name starts with that commit."""
    shutil.unpack_archive(RELEASED, tmp_path / "8d316cb", filter="data")
    return (tmp_path if request.param.startswith("8d316cb") else ROOT) / request.param


def files(pattern, marks=()):
    """Runs a test on each of today's files that matches, and on each of the release's."""
    with tarfile.open(RELEASED) as archive:
        old = [f"8d316cb/{name}" for name in archive.getnames()]
    new = [str(path.relative_to(ROOT)) for path in [*PAGES, *sorted(ROOT.glob("examples/*"))]]
    names = [name for name in new + old if re.search(pattern, name)]
    params = [pytest.param(name, marks=marks) for name in names]
    return pytest.mark.parametrize("path", params, indirect=True)


@files(r"(?<!command-line)(?<!performance)\.md$", [pytest.mark.hub, pytest.mark.mpi])
def test_the_code_in_a_page_runs(path, tmp_path, capsys):
    script = tmp_path / f"{path.stem}_md.py"
    script.write_text(script_of(path))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except HubUnreachableError as error:
        pytest.skip(str(error))
    if path == ROOT / "docs" / "testing.md":  # which shows its output, whose digits vary by CPU
        shown = re.search(r"```text\n(.*?)```", path.read_text(), re.DOTALL)[1]
        assert NUMBER.sub("", shown) in NUMBER.sub("", capsys.readouterr().out)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_the_links_in_a_page_lead_to_files_and_headings(page):
    for name, anchor in re.findall(
        r"\]\(([^)#:\s]*)#?([^):\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]


@files(r"(?<!/bert)\.py$", [pytest.mark.mpi, *HERE])  # BERT needs the hub, and has its own tests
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
