"""Times candidate tiles for each matmul of an MLP, to fit `glulam/kernels/matmul/costs.py`.

    python benchmarks/tune_tiles.py fp8:14336:16 bfloat16:1792:128

Each argument is scheme:F:tokens. One matmul's tile varies at a time and the whole block is timed,
since each kernel starts while the one before it ends.
"""

import functools
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch
from triton.errors import TritonError

import glulam
from glulam.bench.cases import Case, make_block
from glulam.bench.measure import checked_error
from glulam.bench.timing import Replay, copies_past_l2, time_in_turns
from glulam.kernels.matmul import tiles
from glulam.kernels.matmul.problem import Tile
from glulam.kernels.target import target_of

TABLE = tiles.choose_tile


def candidates(problem, tokens):
    """The tiles that `choose_tile` ranks, or for few tokens those near its choice."""
    tile = TABLE(problem, tokens, target_of(torch.device("cuda")))
    if problem.group_size and tokens <= 16:
        options = itertools.product((256, 512), (1, 2, 4), (1, 2, 4))
        near = (
            tiles._hopper_widening(problem, max(tokens, 8 // n), d, s, n) for d, s, n in options
        )
        return [
            t for t in near if t.tokens * t.fold <= 64 and t.count(problem, 1) in range(96, 500)
        ]
    if tile.kernel != "streaming" and (tokens > 32 or tile.widens or problem.interleave > 8):
        others = [Tile("cublas")] * problem.suits_cublas
        others += [Tile("ungated")] * (problem.interleave > 8)
        others += [Tile("widened")] * (problem.widen and not problem.group_size)
        return [*tiles._candidates(problem), *others]
    depths = {tile.depth} if problem.block == 128 else {tile.depth // 2, tile.depth, tile.depth * 2}
    options = itertools.product(depths, {2, 3, 4, tile.stages}, {1, tile.splits, 2 * tile.splits})
    near = (replace(tile, depth=depth, stages=stages, splits=n) for depth, stages, n in options)
    return [t for t in near if t.splits == 1 or t.kernel == "streaming"]


@functools.lru_cache(maxsize=1)
def engines_for(case, copies):
    block = make_block(case, torch.device("cuda"))
    return block, [glulam.build(block.layer, 8192, "triton") for _ in range(copies)]


def use(choices):
    tiles.choose_tile = lambda problem, *rest: choices.get(problem) or TABLE(problem, *rest)


def compiles(job):
    case, choices = job
    block, (engine,) = engines_for(case, 1)
    use(choices)
    try:
        engine._run([block.x])[0]
    except (TritonError, RuntimeError) as error:
        print(f"left out: {case} {list(choices.values())}: {str(error)[:200]}")
        return False
    return True


def replay_of(case, choices):
    block, engines = engines_for(case, copies_past_l2(case.weight_bytes))
    use(choices)
    replay = Replay([lambda engine=engine: engine._run([block.x])[0] for engine in engines])
    checked_error(case, replay.result[-16:], block.reference(block.x[-16:]))
    return replay


def problems_of(case):
    calls = engines_for(case, 1)[1][0]._program._calls
    return [call.function.problem for call in calls if hasattr(call.function, "problem")]


def name_of(choices):
    steps = (("fc" if p.interleave else "proj", *vars(t).values()) for p, t in choices.items() if t)
    return " ".join(map(str, itertools.chain(*steps))) or "the table's"


def tune(jobs):
    """Print the time of each (case, tiles by problem), fastest first."""
    with ProcessPoolExecutor(min(16, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        jobs = list(itertools.compress(jobs, pool.map(compiles, jobs, chunksize=3)))
    for case, group in itertools.groupby(jobs, lambda job: job[0]):
        print(f"\n{case} tokens={case.tokens[0]}")
        replays = {
            name_of(choices): replay_of(case, choices) for _, choices in [(case, {}), *group]
        }
        times = time_in_turns(replays, rounds=5)
        for name in sorted(times, key=times.get):
            print(f"{times[name]:8.1f}  {name}", flush=True)
        del replays
        torch.cuda.empty_cache()


if __name__ == "__main__":
    specs = (argument.split(":") for argument in sys.argv[1:])
    cases = [Case(scheme, int(ffn), tokens=(int(tokens),)) for scheme, ffn, tokens in specs]
    tune(
        [
            (case, {problem: tile})
            for case in cases
            for problem in problems_of(case)
            for tile in candidates(problem, tiles.size_class(case.tokens[0]))
        ]
    )
