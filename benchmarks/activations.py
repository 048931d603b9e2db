"""Times glulam.ops against a plain elementwise pass, torch.compile and Liger, on one GPU.

    python benchmarks/activations.py

Data is bfloat16 and F is 12288. Workers compile a row each, and then take the GPU in turn.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, relu, silu

from glulam import ops
from glulam.bench.timing import Replay, time_in_turns
from glulam.errors import installed
from glulam.ops.compute import FORMATS

DEVICE, F, MANY, FEW = "cuda", 12288, 8192, 16
LEAST_AGAINST_PEERS = 0.97

PLAIN = {
    "gelu": partial(gelu, approximate="tanh"),
    "silu": silu,
    "relu": relu,
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "srelu": lambda x: relu(x).square(),
}
GATES = {"glu": torch.sigmoid, "swiglu": silu, "geglu": PLAIN["gelu"], "reglu": relu}
GATES |= {"sreglu": PLAIN["srelu"], "qgeglu": PLAIN["qgelu"]}
NAMES = [*PLAIN, *GATES, "clamped_swiglu"]


def activation(name, x):
    if name in PLAIN:
        return PLAIN[name](x)
    g, u = x.chunk(2, -1)
    if name in GATES:
        return GATES[name](g) * u
    return PLAIN["qgelu"](g.clamp(max=7)) * (u.clamp(-7, 7) + 1)


def gradient(name, x, dy):
    return torch.func.vjp(partial(activation, name), x)[1](dy)[0]


def to_format(format, y, static=None):
    target = FORMATS[format]
    blocks = y.float().unflatten(-1, (-1, target.columns or y.shape[-1]))
    scale = target.scale_from(blocks.abs().amax(-1, keepdim=True)) if static is None else static
    scaled = (blocks / target.multipliers(scale)).clamp(-target.largest, target.largest)
    codes = (scaled.round() if format == "int8" else scaled).to(target.dtype).flatten(-2)
    return (codes, scale) if static is None else codes


def quantized(name, format, x, static=None):
    return to_format(format, activation(name, x.float()), static)


def dequantized(x, tokens, channels):
    return x.float() * channels * tokens


def fused(name, format, x, static=None):
    result = ops.activate_and_quantize(x, name, format, scale=static)
    return (result.codes, result.scale) if static is None else result.codes


def int8_chain(x, tokens, channels):
    result = ops.activate_and_quantize(x, "swiglu", "int8", input_scales=(channels, tokens))
    return result.codes, result.scale


class Case(NamedTuple):
    """`least` is the share of a plain pass's bandwidth to reach. `inputs` are keys of `data`."""

    least: float
    inputs: tuple[str, ...]
    ours: Callable
    peer: Callable | None


def cases():
    found = {}
    for name in NAMES:
        x = "plain" if name in PLAIN else "packed"
        found[f"{name}_fwd"] = Case(0.95, (x,), ops.ACTIVATION_FWD[name], partial(activation, name))
        found[f"{name}_bwd"] = Case(
            0.95, (x, "dy"), ops.ACTIVATION_BWD[name], partial(gradient, name)
        )
        for format in FORMATS:
            # Compiling is slow, so only the usual gated and the costliest plain one have a peer.
            peer = partial(quantized, name, format) if name in ("swiglu", "gelu") else None
            inputs = (x, "static") if format == "fp8" else (x,)
            found[f"{name}, {format}"] = Case(0.88, inputs, partial(fused, name, format), peer)
    scaled = ("counts", "tokens", "channels")
    oai = partial(ops.swiglu_oai_mxfp8_quant, alpha=1.702, beta=1.0, limit=7.0)
    return found | {
        "swiglu_oai_mxfp8_quant": Case(
            0.88, ("packed",), oai, partial(quantized, "clamped_swiglu", "mxfp8")
        ),
        "symmetric_quantization_per_token": Case(
            0.88, ("plain",), ops.symmetric_quantization_per_token, partial(to_format, "int8")
        ),
        "dequant_dynamic": Case(0.88, scaled, ops.dequant_dynamic, dequantized),
        "int32, swiglu, int8": Case(
            0.88, scaled, int8_chain, lambda *x: quantized("swiglu", "int8", dequantized(*x))
        ),
    }


@cache
def data(tokens):
    def normal(width):
        return 2 * torch.randn(tokens, width, device=DEVICE, dtype=torch.bfloat16)

    return {
        "plain": normal(F),
        "dy": normal(F),
        "packed": normal(2 * F),
        "counts": (normal(2 * F) * 4096).int(),
        "tokens": (torch.rand(tokens, 1, device=DEVICE) + 0.5) / 64,
        "channels": (torch.rand(2 * F, device=DEVICE) + 0.5) / 64,
        "static": torch.tensor([0.1], device=DEVICE),
    }


def liger_calls(label, x, dy=None):
    """Its bare launchers. Those for separate parts get copies, which their backward overwrites."""
    if label[:-4] not in ("swiglu", "geglu", "srelu") or not installed("liger_kernel"):
        return {}
    from liger_kernel.ops import geglu, relu_squared, swiglu

    direction, rest = ("forward", ()) if dy is None else ("backward", (dy,))
    if label.startswith("srelu"):
        return {"Liger": partial(getattr(relu_squared, f"relu_squared_{direction}"), x, *rest)}
    name, parts = label[:-4], [part.contiguous() for part in x.chunk(2, -1)]
    apart = getattr(swiglu if name == "swiglu" else geglu, f"{name}_{direction}")
    calls = {"Liger": partial(apart, *parts, *rest)}
    if name == "swiglu":
        calls["Liger packed"] = partial(
            getattr(swiglu, f"swiglu_fused_gate_up_{direction}"), x, *rest
        )
    return calls


def prepare(label, case, tokens):
    """Each contender's call, already compiled and compared, and the bytes that ours moves."""
    inputs = [data(tokens)[key] for key in case.inputs]
    calls = {"ours": partial(case.ours, *inputs)}
    if case.peer:
        compiled = torch.compile(case.peer, fullgraph=True, dynamic=False)
        calls |= {"compile": partial(compiled, *inputs), **liger_calls(label, *inputs[:2])}
    results = {name: call() for name, call in calls.items()}
    outputs = {k: y if isinstance(y, tuple) else (y,) for k, y in results.items()}
    if case.peer:
        ours, theirs = (outputs[name][0][-FEW:].float() for name in ("ours", "compile"))
        if not (ours - theirs).norm() <= 0.01 * theirs.norm():
            raise RuntimeError(f"{label} differs from torch.compile at {tokens} tokens")
    if tokens == MANY:
        calls["pass"] = data(tokens)["plain"].neg
    return calls, sum(x.nbytes for x in (*inputs, *outputs["ours"]))


def microseconds(calls, repeats):
    spare = torch.zeros(1, device=DEVICE)  # Replay wants floats back, and codes are none

    def run(call):
        call()
        return spare

    replays = {name: Replay([partial(run, call)] * repeats) for name, call in calls.items()}
    return time_in_turns(replays, rounds=5)


def measure(label, case, prepared):
    """A row of the table, and whether it meets the targets."""
    cells, met = [], True
    for tokens, (calls, moved) in prepared.items():
        times = microseconds(calls, 1 if tokens == MANY else 64)
        ours, plain = times.pop("ours"), times.pop("pass", None)
        if plain:
            share = moved / ours / (2 * data(MANY)["plain"].nbytes / plain)
            cells.append(f"{share:6.1%}")
            met &= share >= case.least
        liger = min((t for name, t in times.items() if name != "compile"), default=None)
        cells += [f"{t:8.2f}" if t else " " * 8 for t in (ours, times.get("compile"), liger)]
        met &= all(peer / ours >= LEAST_AGAINST_PEERS for peer in times.values())
    torch.cuda.empty_cache()
    return f"{label:33}{' '.join(cells)}{'' if met else '  MISSED'}".rstrip(), met


@torch.enable_grad()
def saved_for_backward(cache_quantized_input):
    """The bytes that stay allocated for backward's sake, once the caller has dropped the input."""
    leaf, before = data(MANY)["packed"].detach().requires_grad_(), torch.cuda.memory_allocated()
    y = ops.SwiGLU(cache_quantized_input=cache_quantized_input)(leaf.clone())
    return torch.cuda.memory_allocated() - before - y.nbytes


def host_microseconds(call):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(500):
        call()
    return (time.perf_counter() - start) / 500 * 1e6


def summary():
    plain, cached = saved_for_backward(False), saved_for_backward(True)
    yield f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    x = data(MANY)["plain"]
    yield f"A plain pass: {2e-6 * x.nbytes / microseconds({'pass': x.neg}, 1)['pass']:.2f} TB/s"
    yield f"Saved for backward: {plain:,} bytes, and {cached:,} ({cached / plain:.1%}) as FP8"
    calls = prepare("swiglu_fwd", cases()["swiglu_fwd"], FEW)[0]
    times = ", ".join(f"{name} {host_microseconds(call):.1f}" for name, call in calls.items())
    yield f"Microseconds of Python in a call of swiglu_fwd: {times}"


@contextmanager
def reported(label, missed):
    """A row that fails counts as missed, and does not leave the other workers waiting."""
    try:
        yield
    except Exception as error:
        with missed.get_lock():
            missed.value += 1
        print(f"{label:33}FAILED: {error!r:.500}", flush=True)


@torch.no_grad()
def work(labels, compiled, gpu, missed):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def tune_alone(*arguments, tune=CachingAutotuner.autotune_to_one_config, **keywords):
        with gpu:  # or the other workers would blur the timings by which torch.compile chooses
            return tune(*arguments, **keywords)

    CachingAutotuner.autotune_to_one_config = tune_alone
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.recompile_limit = 256
    table = cases()
    for label in labels:  # None fills up the last round
        prepared = None
        with reported(label, missed):
            if label:
                sizes = (MANY, FEW) if table[label].peer else (MANY,)
                prepared = {tokens: prepare(label, table[label], tokens) for tokens in sizes}
        compiled.wait()
        with gpu, reported(label, missed):
            if prepared:
                row, met = measure(label, table[label], prepared)
                missed.value += not met
                print(row, *(summary() if label == "swiglu_fwd" else ()), sep="\n", flush=True)
        compiled.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("match", nargs="?", default="", help="run only the rows that hold this")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count()), help="4 GB each")
    options, table = parser.parse_args(), cases()
    labels = sorted((k for k in table if options.match in k), key=lambda k: not table[k].peer)
    count, context = min(options.workers, len(labels)), multiprocessing.get_context("fork")
    shared = context.Barrier(count), context.RLock(), context.Value("i", 0)
    times = "    ours  compile    Liger"
    print(f"{'Microseconds':33}{f'{MANY} tokens':>33}{f'{FEW} tokens':>27}")
    print(f"{'':32}of pass {times} {times}", flush=True)
    rounds = labels + [None] * (-len(labels) % count)
    workers = [context.Process(target=work, args=(rounds[i::count], *shared)) for i in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print(f"{shared[2].value} of {len(labels)} rows missed a target")
    return bool(shared[2].value or any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
