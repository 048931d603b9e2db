import gc
import os
import sys

import hypothesis
import pytest
import torch
from support import STARTUP, interpreter

os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("POLYGRAPHY_USE_TENSORRT_RTX", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), STARTUP]))
    sys.path.append(STARTUP)  # from which ranks get their path
if os.getenv("TRITON_INTERPRET") == "1":
    interpreter.drop_idle_work()
torch.set_num_threads(1)
gc.set_threshold(10_000, 5, 5)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """What has been imported stays, so the garbage collector need not search it again."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
