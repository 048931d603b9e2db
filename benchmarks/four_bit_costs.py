"""What each variant of 4-bit weights costs an MLP, and what a LoRA adapter costs a model's step.

python benchmarks/four_bit_costs.py [--model 8b]
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from expert_costs import step_seconds
from safetensors.torch import save_file

import glulam
from glulam.bench.cases import FLOAT, Case, make_block
from glulam.bench.decode.cases import MODELS
from glulam.bench.decode.contenders import our_model
from glulam.bench.timing import Replay, copies_past_l2, time_in_turns
from glulam.generation.sources import usual_device
from glulam.quantization import SCHEMES
from glulam.testing import assert_close

INT4, RANK, TOKENS = SCHEMES["int4_weight_only"], 16, (1, 16)
VARIANTS = {
    "INT4 in groups of 128": INT4,
    "with zero points": INT4.varied(zero_points=True),
    "with a column order": INT4.varied(ordered=True),
    "in groups of 32": INT4.varied(group_size=32),
    "NVFP4": SCHEMES["nvfp4_weight_only"],
    "MXFP4": SCHEMES["mxfp4_weight_only"],
}


def replays_of(block, scheme):
    """One for each token count."""
    layer = glulam.quantize_model(block.exact, scheme, report=False)
    for name, x in layer.named_parameters():
        if name.endswith("group_index"):  # `fc` and `gate` get one order, as from GPTQ
            x.value = x[:, torch.randperm(x.shape[1], generator=torch.Generator().manual_seed(0))]
    copies = copies_past_l2(Case(INT4.name).weight_bytes)
    engines = [glulam.build(layer, max(TOKENS), "triton") for _ in range(copies)]
    for x in (block.x[:tokens] for tokens in TOKENS):
        replay = Replay([lambda engine=engine, x=x: engine(x) for engine in engines])
        assert_close(replay.result[:16], layer(x[:16]))
        yield replay


def report_variants():
    block = make_block(Case(FLOAT, tokens=TOKENS), torch.device("cuda"))
    each = [replays_of(block, scheme) for scheme in VARIANTS.values()]
    for tokens, *replays in zip(TOKENS, *each, strict=True):
        times = time_in_turns(dict(zip(VARIANTS, replays, strict=True)))
        print(f"{tokens} tokens:", ", ".join(f"{name} {us:.1f} us" for name, us in times.items()))


def write_adapter(folder, shape):
    """Seeded factors for every linear of a Llama, as PEFT saves them."""
    queries, keys = (shape.head_size * heads for heads in (shape.heads, shape.kv_heads))
    rows = {"self_attn.q": queries, "self_attn.k": keys, "self_attn.v": keys}
    rows |= {"mlp.gate": shape.ffn, "mlp.up": shape.ffn}
    sizes = {name: (count, shape.hidden) for name, count in rows.items()}
    sizes |= {"self_attn.o": (shape.hidden, queries), "mlp.down": (shape.hidden, shape.ffn)}
    tensors = {}
    for layer in range(shape.layers):
        for name, (outputs, inputs) in sizes.items():
            prefix = f"base_model.model.model.layers.{layer}.{name}_proj"
            tensors[f"{prefix}.lora_A.weight"] = torch.randn(RANK, inputs) / inputs**0.5
            tensors[f"{prefix}.lora_B.weight"] = torch.randn(outputs, RANK) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def report_model(shape):
    model = glulam.quantize_model(our_model(shape, usual_device()), INT4, report=False)
    nodes = glulam.build(model, backend="triton", max_seq_len=16)._program.graph.nodes
    linears = (node for node in nodes if node.op == "linear" and node.attrs["weight_format"])
    held = sum(x.attrs["value"].nbytes for node in linears for x in node.operands[1:])
    print(f"the linears hold {held / (2 * shape.linear_weights):.3f} of their bfloat16 bytes")
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder), shape)
        plain, adapted = step_seconds(model), step_seconds(glulam.apply_lora(model, folder))
    print(f"{plain * 1000:.3f} ms a step, and {adapted / plain - 1:+.1%} with an adapter")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="8b")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if torch.cuda.is_available():
        report_variants()
    report_model(MODELS[options.model])
