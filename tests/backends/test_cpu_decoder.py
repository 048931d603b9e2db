"""A decoder's shortcuts on a CPU, against the reference arithmetic, and the memory they take."""

import pytest
import torch
from support.decoders import decoder, prompts_of
from support.four_bits import VARIANTS, in_variant

import glulam
from glulam.backends import cpu_decoder, room
from glulam.backends.byte_weights import ByteWeight
from glulam.graph.node import Graph, Node
from glulam.graph.shapes import Spec
from glulam.quantization import SCHEMES
from glulam.quantization.formats import FP8_PER_ROW, MXFP8, Format
from glulam.quantization.packed import Packed
from glulam.quantization.rounding import rounded

IDS = torch.tensor(prompts_of(20))
INPUT_FORMATS = {name: x.activation for name, x in SCHEMES.items() if x.activation}


def engine_of(model):
    return glulam.build(model, 32, "torch", max_batch_size=1)


def model_in(scheme, **options):
    return glulam.quantize_model(decoder(**options), scheme, [IDS])


@pytest.fixture
def decoded(monkeypatch):
    """Gains an entry whenever one of a small decoder's weights is decoded."""
    found = []
    for cls in (Format, Packed):

        def decode(self, codes, *scales, plain=cls.decode):
            found.extend([self] * (codes.dim() == 2 and len(codes) >= 48))
            return plain(self, codes, *scales)

        monkeypatch.setattr(cls, "decode", decode)
    return found


@pytest.mark.parametrize("shape", [(1, 1), (5, 75), (70, 300)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_byte_weight_holds_the_same_values_and_sums_them_in_float32(variant, shape):
    format, width = VARIANTS[variant].weight, shape[1]
    parts = rounded(torch.randn(shape), format)
    parts["codes"].random_(256)
    if format.zero_points:
        parts["zero_points"].random_(16)
    if format.ordered:  # groups of uneven sizes, and one with no column, as a rank may have
        parts["group_index"].random_(max(parts["scale"].shape[1] - 1, 1))
    values = format.decode(*parts.values())[:, :width]
    weight, x = ByteWeight(format, width, *parts.values()), torch.randn(2 * width)[::2]
    assert torch.equal(torch.stack([*map(weight.times, torch.eye(width))], 1), values)
    error = weight.times(x) - values.double() @ x.double()
    assert error.abs().max() <= 1e-5 * values.abs().max() * x.norm()
    assert weight.times(x.index_fill(0, torch.tensor(0), torch.nan)).isnan().all()


def quantizing(x, format):
    """The input, its codes and its scale, as nodes."""
    source = Node("input", (), {}, Spec(x.dtype, tuple(x.shape)))
    scale = Node.of("scale", [source], {"format": format}, "")
    return source, Node.of("quantize", [source, scale], {"format": format}, ""), scale


def linear_of(codes, scale, format):
    weight = map(Node.constant, rounded(torch.randn(4, codes.shape[-1]), FP8_PER_ROW).values())
    attrs = {"x_format": format, "weight_format": FP8_PER_ROW, "dtype": torch.float32}
    return Node.of("linear", [codes, next(weight), None, scale, next(weight)], attrs, "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("width", [5, 32, 128, 300])
@pytest.mark.parametrize("scheme", INPUT_FORMATS)
def test_a_rounded_input_has_exactly_the_values_of_its_codes(scheme, width, dtype):
    format, x = INPUT_FORMATS[scheme], torch.randn(2, 4, width)
    x[0] *= torch.tensor([0, 1e-41, 1e-6, 1e37])[:, None]
    x[1, :3, 2] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    check_rounding(x.to(dtype), format)


def test_mxfp8_has_the_same_scales_on_both_sides_of_every_boundary():
    tops = (448 * 2.0 ** torch.arange(-149.0, 122.0, dtype=torch.float64)).float()
    maxima = torch.cat([tops, tops.nextafter(0 * tops), tops.nextafter(2 * tops)])
    check_rounding(maxima[:, None] * torch.logspace(0, -31, 32, base=1.7), MXFP8)


def check_rounding(x, format):
    source, codes, scale = quantizing(x, format)
    graph = Graph({"x": source}, {"y": linear_of(codes, scale, format)})
    function, inputs = cpu_decoder.shortcuts(graph)[codes]
    values = {source: x, scale: format.scale_for(x)}
    expected = format.decode(format.encode(x, values[scale]), values[scale])
    actual = function(*map(values.get, inputs))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_rotation_is_exactly_the_ops_at_each_new_angle():
    x = torch.randn(2, 5, 3, 16).transpose(1, 2)
    nodes = [Node("input", (), {}, Spec(x.dtype, n)) for n in (x.shape, (2, 5, 8), (2, 5, 8))]
    node = Node.of("rotary", nodes, {"interleaved": False}, "")
    rotate = cpu_decoder.shortcuts(Graph({}, {"y": node}))[node].function
    operands = x, *torch.empty(2, 2, 5, 8)
    for angles in torch.randn(4, 2, 5, 8):
        torch.cos(angles, out=operands[1])  # in place, as a caller may fill its inputs
        torch.sin(angles, out=operands[2])
        assert torch.equal(rotate(*operands), node.compute(*operands, **node.attrs))


def test_codes_that_something_else_reads_stay_codes():
    source, codes, scale = quantizing(torch.randn(2, 8), FP8_PER_ROW)
    own, other = (
        linear_of(codes, x, FP8_PER_ROW) for x in (scale, Node.constant(torch.ones(2, 1)))
    )
    for reader in (codes, other):
        assert not cpu_decoder.shortcuts(Graph({"x": source}, {"y": own, "z": reader}))


@pytest.mark.parametrize("length", [1, 3, 20])
@pytest.mark.parametrize("variant", VARIANTS)
def test_four_bits_give_the_models_logits(variant, length):
    model, ids = in_variant(decoder(attn_bias=True), variant), IDS[:, :length]
    torch.testing.assert_close(engine_of(model)(ids), model(ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_weight_is_decoded_for_a_second_token_and_no_copy_is_saved(scheme, decoded, tmp_path):
    engine = engine_of(model_in(scheme))
    engine.save(tmp_path / "before")
    engine(IDS[:, :1])
    decoded.clear()
    engine(IDS[:, :1])
    assert not decoded
    engine.save(tmp_path / "after")
    before, after = ((tmp_path / x / "rank0.engine").read_bytes() for x in ("before", "after"))
    assert before == after


@pytest.mark.parametrize("scheme", ["int8_weight_only", "nvfp4_weight_only", "mxfp8"])
def test_only_the_weights_that_have_room_are_copied(scheme, decoded, monkeypatch):
    model, ids, counts = model_in(scheme), IDS[:, :1], []
    for memory in (0, *(2**n for n in range(17, 21)), 200_000):
        monkeypatch.setattr(cpu_decoder, "host_memory", lambda memory=memory: memory)
        engine = engine_of(model)
        torch.testing.assert_close(engine(ids), model(ids), atol=1e-4, rtol=0)
        decoded.clear()
        engine(ids)
        counts.append(len(decoded))
    assert (max(counts), min(counts)) == (10, 0) and len(set(counts)) > 2


def test_four_bits_run_on_a_torch_that_has_no_bags(decoded, monkeypatch):
    monkeypatch.setattr(cpu_decoder, "has_bags", lambda: False)
    model, ids = model_in("int4_weight_only"), IDS[:, :1]
    decoded.clear()
    logits = engine_of(model)(ids)
    assert len(decoded) == 10
    torch.testing.assert_close(logits, model(ids), atol=1e-4, rtol=0)


def test_a_container_has_only_the_memory_of_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(room, "_LIMITS", [limit := tmp_path / "memory.max"])
    whole = room.host_memory()
    for text, expected in (("max\n", whole), (f"{2 * whole}\n", whole), ("4096\n", 4096)):
        limit.write_text(text)
        assert room.host_memory() == expected
