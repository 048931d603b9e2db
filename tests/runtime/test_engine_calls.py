"""What `engine(x)` promises, on every backend: tokens, strides, streams, threads and errors."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
import torch
from support.sharding import Case

import glulam
from glulam.backends.tensorrt import api, program
from glulam.errors import ArgumentError, EngineError
from glulam.kernels.matmul.tiles import size_class
from glulam.quantization.schemes import SCHEMES
from glulam.runtime import Session
from glulam.runtime.storage.plan import serialize
from glulam.runtime.tokens import MOST_TOKENS, bucket_of

CASE = Case(8, 20, dtype=torch.float16)
ON_GPU = [f"{backend}-cuda" for backend in ("torch", "triton", "tensorrt")]
INTERPRETED = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton runs on the GPU here")
everywhere = pytest.mark.parametrize(
    "place",
    [
        "torch-cpu",
        pytest.param("triton-cpu", marks=INTERPRETED),
        *(pytest.param(place, marks=pytest.mark.gpu) for place in ON_GPU),
    ],
)


def on_gpu(test):
    return pytest.mark.gpu(pytest.mark.parametrize("place", ON_GPU)(test))


@functools.cache
def built(place, case=CASE):
    """An engine for at most 8 tokens, 40 tokens on its device, and the layer's result for them."""
    backend, device = place.split("-")
    model, x = case.model(), case.tokens(40)
    return glulam.build(model, max_tokens=8, backend=backend), x.to(device), model(x)


@everywhere
def test_any_number_of_tokens_in_any_leading_shape(place):
    engine, x, y = built(place)
    for shape in [(0,), (1,), (8,), (9,), (0,), (19,), (), (2, 0), (2, 3), (2, 1, 5)]:
        count = torch.Size(shape).numel()
        CASE.check(engine(x[:count].view(*shape, 8)), y[:count].view(*shape, 8))


@everywhere
def test_any_strides(place):
    engine, x, _ = built(place)
    flat = x.flatten()
    views = [
        flat[:24].view(2, 12)[:, :8],
        flat[1:25].view(3, 8),
        flat[:48].view(3, 16)[:, ::2],
        x[:8].T,
        x[:20:2],
        x[:1].expand(3, 8),
        x[:3, :1].expand(3, 8),
        x[:6].view(2, 3, 8).transpose(0, 1),
    ]
    for view in views:
        assert torch.equal(engine(view), engine(view.clone(memory_format=torch.contiguous_format)))


@everywhere
def test_a_result_outlives_later_calls_and_the_input_is_untouched(place):
    engine, x, y = built(place)
    before = x.clone()
    results = [engine(x[start : start + 4]) for start in range(0, 12, 4)]
    CASE.check(torch.cat(results), y[:12])
    assert torch.equal(x, before)


@everywhere
def test_a_refused_call_does_no_harm(place):
    engine, x, y = built(place)
    refused = [(x.float(), "float32"), (x[:, :7], "last axis of 8"), (x[0, 0], "last axis of 8")]
    for wrong, message in [*refused, (x.tolist(), "torch tensor")]:
        with pytest.raises(ArgumentError, match=message):
            engine(wrong)
        CASE.check(engine(x[:3]), y[:3])


@everywhere
def test_the_call_after_running_out_of_memory_works(place):
    engine, x, y = built(place)
    with pytest.raises(RuntimeError, match="memory"):
        engine(x[:1].expand(2**50, 8))
    CASE.check(engine(x[:3]), y[:3])


@everywhere
def test_autograd_modes(place):
    engine, x, y = built(place)
    with torch.inference_mode():
        CASE.check(engine(x[:2].clone()), y[:2])
    result = engine(x[:2].clone().requires_grad_())
    CASE.check(result, y[:2])
    with pytest.raises(ArgumentError, match="gradients do not flow through an engine"):
        result.sum().backward()


@everywhere
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_one_tokens_nan_stays_in_that_token(place, scheme):
    engine, x, _ = built(place, CASE._replace(scheme=scheme))
    clean = engine(x[:3])
    for poison in (torch.inf, torch.nan):
        spoiled = x[:4].clone()
        spoiled[3, 5] = poison
        assert torch.equal(engine(spoiled)[:3], engine(x[:4])[:3])
    assert engine(spoiled)[3].isnan().all()
    assert torch.equal(engine(x[:3]), clean)  # whose graph has a row left over from the NaN


@pytest.mark.parametrize("scheme", [None, *SCHEMES])
def test_sizes_that_nothing_divides(scheme):
    for hidden, ffn in ((8, 20), (24, 3420)):
        case = Case(hidden, ffn, scheme=scheme)
        engine, x, y = built("torch-cpu", case)
        case.check(engine(x[:1]), y[:1])


@everywhere
def test_a_session_refuses_what_an_engine_runs_in_pieces(place):
    engine, x, y = built(place)
    session = Session.from_serialized_engine(serialize(engine._program))
    out = torch.empty_like(x)
    with pytest.raises(ArgumentError, match=r"x \[9, 8\] is outside .*\[1..8, 8\]"):
        session.run({"x": x[:9]}, {"y": out[:9]}, 0)
    assert session.run({"x": x[:8]}, {"y": out[:8]}, 0)
    CASE.check(out[:8], y[:8])


@pytest.mark.parametrize(
    "place", ["torch-cpu", *(pytest.param(place, marks=pytest.mark.gpu) for place in ON_GPU)]
)
def test_threads_share_an_engine(place):
    engine, x, y = built.__wrapped__(place)

    def work(first):
        own = torch.cuda.Stream() if x.is_cuda and first % 2 else None
        with torch.cuda.stream(own) if own else nullcontext():
            results = [engine(x[first : first + 1 + turn % 8]) for turn in range(100)]
            return [result.cpu() for result in results]

    with ThreadPoolExecutor(4) as pool:
        for first, results in enumerate(pool.map(work, range(4))):
            for result in results:
                CASE.check(result, y[first : first + len(result)])


@on_gpu
def test_calls_follow_the_current_stream(place):
    engine, x, y = built(place)
    late = torch.zeros_like(x[:8])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        engine(late)
        torch.cuda._sleep(200_000_000)  # any other stream would read the zeros
        late.copy_(x[:8])
        CASE.check(engine(late).cpu(), y[:8])


@on_gpu
def test_the_caller_can_capture_a_call(place):
    engine, x, y = built.__wrapped__(place)
    static, graph = x[:11].clone(), torch.cuda.CUDAGraph()
    engine(static)
    with torch.cuda.graph(graph):
        result = engine(static)
    for start in (11, 22):
        CASE.check(engine(x[:5]), y[:5])
        static.copy_(x[start : start + 11])
        graph.replay()
        CASE.check(result, y[start : start + 11])


@on_gpu
def test_running_out_of_memory_inside_a_call_does_no_harm(place):
    case = Case(64, 16384, dtype=torch.float16)
    model, x = case.model(), case.tokens(1024)
    engine = glulam.build(model, max_tokens=1024, backend=place.split("-")[0])
    expected, x = model.float()(x[:4].float()).half(), x.cuda()
    engine(x[:4])
    for tokens in (1024, 512):  # launched directly, and captured
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(1 / total)
        hoard = []
        try:
            with suppress(torch.OutOfMemoryError):  # takes the gaps that the allocator still has
                while len(hoard) < 1000:
                    hoard.append(x.new_empty(2**20))
            with pytest.raises(torch.OutOfMemoryError):
                engine(x[:tokens])
        finally:
            hoard.clear()
            torch.cuda.set_per_process_memory_fraction(1.0)
        case.check(engine(x[:tokens])[:4], expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_tensorrt_engine_loads_with_no_gpu_and_fails_when_called(tmp_path):
    glulam.build(CASE.model(), backend="tensorrt").save(tmp_path)
    engine = glulam.runtime.load_engine(tmp_path)
    assert "TensorRT matmul" in engine.explain()
    with pytest.raises(EngineError, match="runs on a CUDA GPU"):
        engine(CASE.tokens(1))


def test_buckets_are_few_and_waste_under_half_of_many_tokens():
    buckets = {tokens: bucket_of(tokens) for tokens in range(1, 8193)}
    assert len(set(buckets.values())) < program._SPECIALIZED_SHAPES
    assert all(n <= size < (2 if n <= 64 else 1.5) * n for n, size in buckets.items())


def test_a_replayed_call_warms_up_the_kernels_that_the_callers_capture_takes():
    assert all(size_class(bucket_of(n)) == size_class(n) for n in range(1, MOST_TOKENS + 1))


@pytest.mark.gpu
def test_tensorrt_rtx_compiles_for_buckets_and_then_falls_back(monkeypatch, caplog):
    if not api.is_rtx():
        pytest.skip("only TensorRT-RTX compiles for each shape")
    monkeypatch.setattr(program, "_SPECIALIZED_SHAPES", 2)
    model, x = CASE.model(), CASE.tokens(1100)
    engine, y = glulam.build(model, len(x), "tensorrt"), model(x)
    for tokens in (513, 600, 768, 5, 8):
        CASE.check(engine(x[:tokens].cuda()), y[:tokens])
    assert "generic kernels" not in caplog.text
    for tokens in (1100, 800, 600, 1, 5):
        CASE.check(engine(x[:tokens].cuda()), y[:tokens])
    assert caplog.text.count("generic kernels") == 1
