"""The attention kernels, against the ops that they stand for."""

import pytest
import torch
from support.backends import GPU, HERE
from support.cases import assert_same
from support.sm90 import compile_launches

from glulam.graph.ops import OPS
from glulam.kernels.recall import Recall

DEVICE = "cuda" if GPU else "cpu"
PLAIN = {"scale": 0.2, "window": None, "cap": None}
CASES = {
    "llama": (4, 64, 32, False, PLAIN),
    "three to a group": (3, 24, 6, True, PLAIN | {"window": 300}),
    "capped, with ALiBi": (1, 16, 0, False, PLAIN | {"window": 5, "cap": 3.0}),
    "with sinks": (8, 16, 8, False, PLAIN | {"window": 600}),
}
"""The queries to a KV head, the size of a head, its turned pairs, how they lie, and the options."""


def operands(group, size, pairs, starts, length, dtype, device="cpu", sunk=False):
    """Views of one packed tensor, and a cache with NaN wherever no row has written."""
    slots, batch = [2, 0, 3][: len(starts)], len(starts)
    packed = torch.randn(batch, length, 2 * group + 4, size).to(device, dtype)
    q, k, v = packed.transpose(1, 2).split([2 * group, 2, 2], 1)
    cache = torch.full((4, 4, max(starts) + length + 3, size), torch.nan)
    for slot, start in zip(slots, starts, strict=True):
        cache[slot, :, :start].normal_()
    angles = 3 * torch.randn(batch, length, pairs, device=device)
    turning = [angles.cos(), angles.sin()] if pairs else []
    slopes = None if pairs else torch.rand(2 * group, device=device)
    sinks = torch.linspace(-9, 9, 2 * group, device=device) if sunk else None
    rows = (torch.tensor(x, dtype=torch.int32, device=device) for x in (starts, slots))
    return [q, cache.to(device, dtype), *rows, slopes, sinks, k, v, *turning]


def expected(given, interleaved, options):
    given = [x if x is None else x.cpu() for x in given]
    q, cache, starts, slots, slopes, sinks, k, v, *angles = given
    if angles:
        q, k = (OPS["rotary"].compute(x, *angles, interleaved=interleaved) for x in (q, k))
    cache = OPS["write"].compute(cache.clone(), torch.cat([k, v], 1), starts, slots)
    return OPS["recall"].compute(q, cache, starts, slots, slopes, sinks, **options), cache


@HERE
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16 if GPU else torch.float16])
@pytest.mark.parametrize("case", CASES)
def test_steps_and_pieces_give_the_ops_results_and_cache(case, dtype):
    *shape, interleaved, options = CASES[case]
    kernel = Recall(**options, interleaved=interleaved)
    steps = [([0, 256, 257], 1), ([700, 3, 513], 1), *[([5000, 4095], 1)] * 3 * GPU]
    for starts, length in [*steps, ([0, 310], 37), ([9], 2)]:
        given = operands(*shape, starts, length, dtype, DEVICE, "sinks" in case)
        y, cache = expected(given, interleaved, options)
        assert_same(kernel(*given), y)
        assert torch.equal(given[1].isnan().cpu(), cache.isnan())
        assert_same(given[1].nan_to_num(), cache.nan_to_num())


@HERE
def test_a_start_or_a_slot_out_of_range_is_moved_into_it():
    given = operands(2, 16, 8, [6, 0], 1, torch.float32, DEVICE)
    given[1].normal_()
    given[2:4] = (given[2].new_tensor(x) for x in ([9, 0], [3, 0]))
    y, _ = expected(given, False, PLAIN)
    given[2:4] = (given[2].new_tensor(x) for x in ([2**31 - 1, -5], [99, -1]))
    assert_same(Recall(**PLAIN)(*given), y)


def launch_each_kind():
    for size, dtype in ((64, torch.bfloat16), (128, torch.float16), (256, torch.float32)):
        for length in (1, 40):
            Recall(**PLAIN)(*operands(4, size, size // 2, [5], length, dtype))
    for *shape, interleaved, options in list(CASES.values())[1:3]:
        Recall(**options, interleaved=interleaved)(*operands(*shape, [5], 1, torch.bfloat16))
    for length in (1, 40):
        Recall(**PLAIN)(*operands(8, 64, 32, [5], length, torch.bfloat16, sunk=True))


@pytest.mark.parametrize(("sm", "shared_memory"), [(89, 99 << 10), (90, 227 << 10)])
def test_the_kernels_compile_and_fit(sm, shared_memory):
    kernels = compile_launches(launch_each_kind, sm=sm)
    assert len(kernels) == 14
    assert max(kernel["shared"] for kernel in kernels) <= shared_memory
