"""Choosing tokens: the kernels and their torch reference, against float64 and transformers."""

import math
import re

import pytest
import torch
from support.sm90 import compile_launches

from glulam.errors import ArgumentError
from glulam.generation import choice
from glulam.kernels import choose as kernels

INF = math.inf
LAST_DRAW = 1 - 2**-24
CHUNK = kernels.CHUNK.value
DTYPES = {"top_k": torch.int32}
FILTERS = [(), ("top_k",), ("top_p",), ("top_k", "top_p")]
SIZES = [
    ("cpu", 1),
    ("cpu", CHUNK + 77),
    *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (1, 1000, 50257, 128256, 270001)),
]


@pytest.fixture(params=[choice.choose, kernels.choose], ids=["torch", "triton"])
def choose(request):
    return request.param


@pytest.fixture
def run(choose, device):
    if choose is kernels.choose and device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off")
    return lambda logits, **settings: tokens_of(choose, logits.to(device), **settings)


def on_device(settings, rows, device):
    """A number stands for every row. Each tensor is a slice that is not aligned."""
    tensors = {}
    for name, value in settings.items():
        tensors[name] = torch.empty(rows + 1, dtype=DTYPES.get(name), device=device)[1:]
        tensors[name].copy_(torch.as_tensor(value))
    return tensors


def tokens_of(choose, logits, **settings):
    """One row of logits stands for as many as there are draws."""
    if logits.dim() == 1:
        logits = logits.expand(len(settings["draws"]), -1)
    out = torch.full((len(logits) + 2,), -7, dtype=torch.int32, device=logits.device)
    before = logits.clone()
    choose(logits, out[1:-1], **on_device(settings, len(logits), logits.device))
    assert torch.equal(logits.view(torch.int32), before.view(torch.int32))
    first, *tokens, last = out.tolist()
    assert first == last == -7
    return tokens


def probabilities(row, temperature, top_k=0, top_p=1.0):
    """The rules, in float64."""
    values, inverse, counts = row.double().unique(return_inverse=True, return_counts=True)
    weights = ((values - values[-1]) / temperature).exp()
    if top_k:
        weights[counts.sum() - counts.cumsum(0) >= top_k] = 0
    if top_p < 1:
        masses = (weights * counts).cumsum(0)
        weights[1 - masses / masses[-1] >= top_p] = 0
    return weights[inverse] / weights[inverse].sum()


def aim(shares):
    """A likely token, and the draw in the middle of its share, where rounding does not matter."""
    token = int(torch.multinomial(shares * (shares > shares.max() / 20), 1))
    return token, float(shares[: token + 1].sum() - shares[token] / 2)


def spread(values, width=CHUNK + 40):
    """A row of -inf with `values` in both of its chunks, and the tokens that have them."""
    tokens = torch.linspace(3, width - 3, len(values)).long()
    return torch.full((width,), -INF).index_put((tokens,), torch.tensor(values)), tokens.tolist()


def mixed_settings(rows, filters):
    cycles = {
        "temperature": [0.7, 1.0, 0.0, 1.3, 0.5],
        "top_k": [50, 0, 3, 2000, 10**6, 1, 400],
        "top_p": [0.9, 0.5, 0.8, 1.0],
    }
    return {name: (cycles[name] * rows)[:rows] for name in ("temperature", *filters)}


@pytest.mark.parametrize("filters", FILTERS, ids="+".join)
@pytest.mark.parametrize(("device", "width"), SIZES, indirect=["device"])
def test_a_draw_falls_on_its_token(run, device, width, filters):
    rows = 5 if device.type == "cpu" else 16
    logits = 4 * torch.randn(rows, width)
    logits[1] = logits[1].bfloat16()  # many ties
    logits[3] -= 100
    logits[4, 1::3] = -INF
    settings, aims = mixed_settings(rows, filters), []
    for index, row in enumerate(logits):
        own = {name: values[index] for name, values in settings.items()}
        aims.append(aim(probabilities(row, **own)) if own["temperature"] else (row.argmax(), 0.5))
    tokens, draws = zip(*aims, strict=True)
    padded = torch.nn.functional.pad(logits, (1, 2), value=math.nan).to(device)
    assert run(padded[:, 1:-2], draws=draws, **settings) == list(tokens)


@pytest.mark.parametrize(("top_k", "top_p"), [(7, 1.0), (0, 0.4), (20, 0.6)])
def test_the_kept_tokens_are_those_of_transformers(run, top_k, top_p):
    transformers = pytest.importorskip("transformers")
    logits = torch.randn(1, 100)
    scores = transformers.TemperatureLogitsWarper(0.8)(None, logits)
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    shares = transformers.TopPLogitsWarper(top_p)(None, scores)[0].double().softmax(0)
    kept = shares.nonzero()[:, 0]
    draws = (shares.cumsum(0) - shares / 2)[kept]
    settings = {"temperature": 0.8, "top_k": top_k, "top_p": top_p}
    assert len(kept) > 2 and run(logits[0], draws=draws, **settings) == kept.tolist()

    # The first and the last draw show that the least kept token is, and that the next is not.
    ranked = logits[0].sort(descending=True).values
    ends = run(ranked, draws=[0, LAST_DRAW], **settings)
    assert ends == [0, len(kept) - 1]


def test_greedy_takes_the_first_of_the_largest(run):
    logits = -1 - torch.rand(4, 2 * CHUNK + 5)
    logits[0, [900, 901, 70, CHUNK + 1]] = 3.0
    logits[1, -1] = -0.5
    logits[2, CHUNK + 9], logits[2, CHUNK + 10], logits[2, -1] = -0.0, 0.0, 0.0
    logits[3] = torch.finfo().min
    expected = [70, 2 * CHUNK + 4, CHUNK + 9, 0]
    assert run(logits) == run(logits, temperature=0, draws=0.9) == expected


def test_ties_stay_together_and_the_best_is_always_kept(run):
    row, tokens = spread([-1.0, -0.0, 1.0, 0.0, -1.0])  # the best has half of the mass
    limits = [(2, 1.0), (0, 0.6), (1, 1.0), (0, 0.0)]
    top_k, top_p = zip(*(pair for pair in limits for _ in range(2)), strict=True)
    found = run(row, temperature=1, draws=[0, LAST_DRAW] * 4, top_k=top_k, top_p=top_p)
    assert found == [tokens[1], tokens[3]] * 2 + [tokens[2]] * 4


@pytest.mark.parametrize("start", [-3.0, 0.0, 1.9999999])
def test_a_cutoff_parts_neighbouring_floats(run, start):
    row = [torch.tensor(start)]
    for _ in range(3):
        row.append(row[-1].nextafter(torch.tensor(INF)))
    settings = {"top_k": [1, 3, 0, 3], "top_p": [1.0, 1.0, 0.6, 0.6]}
    assert run(torch.stack(row), temperature=1, draws=[0] * 4, **settings) == [3, 1, 1, 2]


@pytest.mark.parametrize("filters", [{}, {"top_k": 100, "top_p": 1.0}], ids=["plain", "filtered"])
def test_the_outermost_draws_take_possible_tokens(run, filters):
    row, tokens = spread([-500.0, *torch.randn(30).tolist(), -500.0])
    assert run(row, temperature=1, draws=[0, LAST_DRAW], **filters) == [tokens[1], tokens[-2]]


@pytest.mark.parametrize("temperature", [1e-6, 1e-40])
def test_a_tiny_temperature_samples_among_the_best(run, temperature):
    row, tokens = spread([999.99, 1000.0, -1000.0, 1000.0, 999.99])
    found = run(row, temperature=temperature, draws=[0, LAST_DRAW], top_p=[1.0, 0.9])
    assert found == [tokens[1], tokens[3]]


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": [1, 0, 1, 1, 1], "draws": 0.5, "top_k": 5, "top_p": 0.9}],
    ids=["greedy", "sampled"],
)
def test_a_broken_row_gives_minus_one(run, settings):
    logits = torch.randn(5, CHUNK + 9)
    logits[0, 5], logits[1, -1], logits[2, 77], logits[3] = math.nan, -math.nan, INF, -INF
    logits[4, 123] = 50.0
    assert run(logits, **settings) == [-1, -1, -1, -1, 123]


def test_a_vocabulary_beyond_the_kernels_is_refused():
    with pytest.raises(ArgumentError, match="at most 524288 tokens"):
        tokens_of(kernels.choose, torch.zeros(1, 524289))


@pytest.mark.gpu
def test_a_token_depends_only_on_its_row(choose):
    logits = torch.randn(256, 50257, device="cuda")  # flat, so that rounding would show
    settings = mixed_settings(256, FILTERS[-1]) | {"draws": torch.rand(256).tolist()}
    tokens = tokens_of(choose, logits, **settings)
    assert tokens_of(choose, logits, **settings) == tokens
    for row in range(0, 256, 17):
        own = {name: values[row] for name, values in settings.items()}
        assert tokens_of(choose, logits[row, None].clone(), **own) == [tokens[row]]


@pytest.mark.gpu
@pytest.mark.parametrize("filters", [None, *FILTERS], ids=str)
def test_a_cuda_graph_replays_on_new_logits_and_draws(choose, filters):
    source, logits = torch.zeros(2, 16, 128256, device="cuda")
    out = torch.empty(16, dtype=torch.int32, device="cuda")
    settings = {} if filters is None else mixed_settings(16, filters) | {"draws": 0.0}
    settings = on_device(settings, 16, "cuda")
    choose(logits, out, **settings)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.mul(source, 3, out=logits)  # a kernel that the first of ours has to wait for
        choose(logits, out, **settings)
    for _ in range(5):
        source.normal_()
        if settings:
            settings["draws"].copy_(torch.rand(16))
        graph.replay()
        assert out.tolist() == tokens_of(choose, 3 * source, **settings)


def launch_on_two_batches():
    for rows, width, offset in ((16, 128256, 0), (1, 1, 1)):
        logits = torch.zeros(rows * width + offset)[offset:].view(rows, width)
        floats, ints = torch.ones(rows + offset)[offset:], torch.ones(rows + offset).int()[offset:]
        kernels.choose(logits, ints)
        kernels.choose(logits, ints, floats, floats, ints, floats)


@pytest.mark.parametrize("sm", [80, 90, 120])
def test_one_compilation_serves_every_batch(sm):
    launches = [kernel["ptx"] for kernel in compile_launches(launch_on_two_batches, sm=sm)]
    assert len(launches) == 2 * (2 + 19) and launches[:21] == launches[21:]
    assert len(set(launches)) == 6
    for ptx in set(launches):
        assert not re.search(r"\.local|\b(atom|red)\.|set\S*\.ftz", ptx)
        if sm >= 90:
            assert ptx.index("griddepcontrol.wait") < ptx.index("ld.global")
