"""The table of schemes, backends and hardware says what the code chooses."""

import re
from pathlib import Path

import pytest
import torch
from support.backends import DTYPES, quantized
from support.networks import needs_tensorrt

import glulam
from glulam.backends import choice
from glulam.builder import networks
from glulam.kernels import target
from glulam.quantization.schemes import by_algo

PAGE = (Path(__file__).parents[2] / "docs" / "hardware.md").read_text()
GPUS = {
    "Turing": [(7, 5)],
    "Ampere": [(8, 0), (8, 6)],
    "Ada": [(8, 9)],
    "Hopper": [(9, 0)],
    "Blackwell": [(10, 0), (12, 0)],
}
SCHEMES = [*DTYPES, *dict.fromkeys(scheme.name for scheme in by_algo().values())]


def table(first_heading):
    text = re.search(rf"^\| {first_heading} \|.*\n(\|.*\n)+", PAGE, re.MULTILINE)[0]
    head, _, *rows = (re.sub(r"[*`]", "", line)[2:-2].split(" | ") for line in text.splitlines())
    return [dict(zip(head, row, strict=True)) for row in rows]


def row_of(backend, scheme):
    words = {row["Word"]: row["Meaning"].split(", ") for row in table("Word")}
    (found,) = (
        row
        for row in table("Backend")
        for name in row["Scheme"].split(", ")
        if row["Backend"] == backend and scheme in words.get(name, [name])
    )
    return found


def layer(scheme):
    mlp = glulam.layers.GatedMLP(128, 128, "silu", dtype=scheme if scheme in DTYPES else "float16")
    x = torch.randn(4, 128, dtype=mlp.dtype)
    return quantized(mlp, None if scheme in DTYPES else scheme, x), x


def places_of_linears(engine):
    steps = engine._program.description.steps
    found = {step.kernel == "torch" for step in steps if "linear" in step.operation}
    return "both" if len(found) == 2 else "torch" if found.pop() else "kernels"


@pytest.mark.parametrize("scheme", SCHEMES)
def test_torch(scheme):
    row, (mlp, x) = row_of("torch", scheme), layer(scheme)
    engine = glulam.build(mlp, backend="torch")
    assert {row[column] for column in ("CPU", *GPUS)} == {places_of_linears(engine)}
    torch.testing.assert_close(engine(x), mlp(x))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_triton(scheme, monkeypatch):
    row, (mlp, _) = row_of("Triton", scheme), layer(scheme)
    assert row["CPU"] == "builds"
    for gpu, capabilities in GPUS.items():
        for capability in capabilities:
            monkeypatch.setattr(target, "target_of", lambda _, c=capability: target.Target(c, 40))
            assert places_of_linears(glulam.build(mlp, backend="triton")) == row[gpu], gpu


@needs_tensorrt
@pytest.mark.parametrize("scheme", SCHEMES)
def test_tensorrt(scheme, monkeypatch):
    row, dtypes = row_of("TensorRT", scheme), set()
    monkeypatch.setattr(
        networks, "choose_backend", lambda name, found: dtypes.update(found) or name
    )
    assert glulam.build(layer(scheme)[0], 8, "tensorrt") and row["CPU"] == "builds"
    monkeypatch.setattr(choice, "runs_here", lambda: True)
    monkeypatch.setattr(choice, "rank_device", lambda: None)
    for gpu, capabilities in GPUS.items():
        for capability in capabilities:
            monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, c=capability: c)
            assert row[gpu] == ("plan" if choice.tensorrt_runs(dtypes) else "no"), gpu
