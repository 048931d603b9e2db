"""BERT-base in float16: our engines, against transformers under torch.compile with CUDA graphs.

    python benchmarks/bert.py [--profile]

Each contender has a process for each shape, so all compile at once and a crash ends only one. All
get the same seeded weights and padded inputs, and must give transformers' float32 result. They are
then timed in turns: on the GPU alone, with the calls queued ahead, and as Python calls them.
"""

import argparse
import collections
import json
import math
import multiprocessing
import os
import runpy
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace

import torch

from glulam.bench.timing import time_in_turns
from glulam.testing.compare import Error, measure

PEER = "torch.compile"
CONTENDERS = [PEER, "triton", "tensorrt"]
LIMIT = Error(rms=5e-3, maximum=2e-2)
"""Some four times what twelve layers lose in float16."""

HOLD_CYCLES = 50_000_000
"""Some 30 ms, in which the GPU waits and Python queues all the calls of a round."""


def prepare(name, shape, sizes, device):
    """A contender's call, warm and checked, and its error."""
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.BertConfig(attn_implementation="sdpa", **sizes)
        theirs = transformers.BertModel(config).eval().half().float()
        (batch, length), ids = shape, torch.randint(config.vocab_size, shape)
        padding = torch.arange(1, batch + 1)[:, None] * length // (2 * batch + 2)
        mask = (torch.arange(length) < length - padding).long()
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    expected = theirs(**inputs)
    if name == PEER:
        model = torch.compile(theirs.half(), mode="reduce-overhead", dynamic=False)
    else:
        bert = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "bert.py"))
        model = bert["build"](bert["from_hugging_face"](theirs.cpu(), "float16"), name, shape)
    for _ in range(3):  # to compile and to capture, so that the result below is a replay's
        model(**inputs)
    actual = model(**inputs)
    error = Error(*map(max, *(measure(actual[index], expected[index]) for index in (0, 1))))
    if not error.within(LIMIT):
        raise AssertionError(f"the result is wrong: {error}, beyond {LIMIT}")
    remark = f"RMS error {error.rms:.1e}, maximum {error.maximum:.1e}"
    if name == PEER:
        counters = torch._dynamo.utils.counters
        remark += f", {sum(counters['graph_break'].values())} graph breaks"
        remark += f", {counters['inductor']['cudagraph_skips']} graphs not captured"
    return lambda: model(**inputs), remark


def microseconds(call, repeats, queued):
    """The time of one call. An untimed one first fills the queue."""
    if not torch.cuda.is_available():
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e6
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if queued:
        torch.cuda._sleep(HOLD_CYCLES)
    call()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / repeats


def profile(call, repeats=3):
    """Each kernel's share of a call, and then the last kernels in order, which show one block."""
    kind = "CUDA" if torch.cuda.is_available() else "CPU"
    activities = {getattr(torch.profiler.ProfilerActivity, name) for name in ("CPU", kind)}
    with torch.profiler.profile(activities=activities) as recording:
        for _ in range(repeats):
            call()
        if kind == "CUDA":
            torch.cuda.synchronize()
    events = [event for event in recording.events() if event.device_type.name == kind]
    events.sort(key=lambda event: event.time_range.start)
    times = collections.defaultdict(list)
    for event in events:
        times[event.name[:90]].append(event.time_range.elapsed_us())
    total, lines = sum(map(sum, times.values())), ["   share  us a call  launches  kernel"]
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        share, taken = sum(each) / total, sum(each) / repeats
        lines.append(f"{share:8.1%} {taken:10.1f} {len(each) / repeats:9.0f}  {name}")
    lines.append("  The last kernels, in us. One that starts early counts its wait.")
    lines += [f"{e.time_range.elapsed_us():19.1f}  {e.name[:90]}" for e in events[-16:]]
    return "\n".join(lines)


def serve(pipe, name, shape, sizes):
    """A contender's process. It reports once, and then answers each request."""
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    call, remark = prepare(name, shape, sizes, "cuda" if torch.cuda.is_available() else "cpu")
    repeats = 8 if math.prod(shape) <= 1024 else 3
    pipe.send(f"{remark}; about {microseconds(call, repeats, True):.0f} us, as others compile")
    while request := pipe.recv():
        queued = request == "queued"
        pipe.send(profile(call) if request == "profile" else microseconds(call, repeats, queued))


class Contender:
    def __init__(self, name, shape, sizes):
        context = multiprocessing.get_context("spawn")
        self.name, self.shape, self.ready = name, shape, False
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=serve, args=(other_end, name, shape, sizes))
        self.process.start()
        other_end.close()

    def answer(self, request=None):
        """What the process says next, or None if it has failed."""
        try:
            if request:
                self.pipe.send(request)
            if self.pipe.poll(30):
                return self.pipe.recv()
        except (EOFError, OSError):
            pass
        self.stop("failed")
        return None

    def timer(self, way):
        return SimpleNamespace(time=lambda: (self.ready and self.answer(way)) or math.nan)

    def stop(self, reason):
        print(f"{self}: {reason}")
        self.ready = False
        self.process.kill()

    def __str__(self):
        return f"{self.name} at {self.shape[0]} x {self.shape[1]}"


def await_all(contenders, patience):
    started, waiting = time.monotonic(), {contender.pipe: contender for contender in contenders}
    while waiting and (pipes := wait(waiting, max(0, started + patience - time.monotonic()))):
        for contender in map(waiting.pop, pipes):
            if remark := contender.answer():
                contender.ready = True
                print(f"{contender}: ready at {time.monotonic() - started:.0f} s, {remark}")
    for contender in waiting.values():
        contender.stop(f"not ready after {patience} s")


def race(contenders):
    ways = "queued", "called"
    times = time_in_turns({(c, way): c.timer(way) for c in contenders for way in ways}, rounds=11)
    times = {(c.name, way): t if c.ready else math.nan for (c, way), t in times.items()}
    title = "{} x {} tokens".format(*contenders[0].shape)
    print(f"\n{title:18} GPU alone, us  speed-up   with Python, us  speed-up")
    for name in (contender.name for contender in contenders):
        cells = [(times[name, w], times.get((PEER, w), math.nan) / times[name, w]) for w in ways]
        print("{:18}{:14.1f}{:10.2f}{:18.1f}{:10.2f}".format(name, *cells[0], *cells[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--profile", action="store_true", help="show our Triton engine's kernels")
    parser.add_argument("--shapes", nargs="+", default=["1x128", "32x512"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--sizes", type=json.loads, default={}, help="BertConfig's keys, as JSON")
    parser.add_argument("--patience", type=int, default=150, help="seconds to wait for a contender")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # the processes share the cores
    shapes = [tuple(map(int, shape.split("x"))) for shape in options.shapes]
    everyone = [Contender(n, s, options.sizes) for n in options.contenders for s in shapes]
    try:
        card = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
        print(f"BERT in float16 on {card}, with torch {torch.__version__}")
        await_all(everyone, options.patience)
        for shape in shapes:
            race([contender for contender in everyone if contender.shape == shape])
        for contender in everyone:
            if options.profile and contender.name == "triton" and contender.ready:
                print(f"\n{contender}\n{contender.answer('profile')}")
    finally:
        for contender in everyone:
            contender.process.kill()
    return 0 if all(contender.ready for contender in everyone) else 1


if __name__ == "__main__":
    sys.exit(main())
