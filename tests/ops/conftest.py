import pytest
import torch

from glulam.functional import ACT2FN
from glulam.kernels import target
from glulam.ops import compute


class Path:
    """Where `glulam.ops` computes: in torch, in Triton's interpreter, or on a GPU."""

    def __init__(self, name):
        self.device = torch.device("cuda" if name == "cuda" else "cpu")
        self.interpreted = name == "interpreter"

    def needs(self, what):
        if self.interpreted:
            pytest.skip(f"Triton's interpreter rounds {what} wrongly")

    def randn(self, *shape, dtype=torch.float32, size=1.0):
        if dtype == torch.bfloat16:
            self.needs("bfloat16")
        return (torch.randn(shape) * size).to(self.device, dtype)

    def tensor(self, values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype, device=self.device)


@pytest.fixture(params=["torch", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def path(request, monkeypatch):
    if request.param == "interpreter":
        if not target.runs_on_cpu():
            pytest.skip("Triton compiles for the GPU in this process")
        monkeypatch.setattr(compute, "_has_kernel", lambda _, *dtypes: torch.float64 not in dtypes)
    return Path(request.param)


@pytest.fixture
def registry():
    """Forgets the activations that the test registers."""
    before = dict(ACT2FN)
    yield
    ACT2FN.clear()
    ACT2FN.update(before)
