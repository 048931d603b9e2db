"""Each scheme's rise in perplexity, beside that of plain fake quantization.

    python benchmarks/perplexity.py [MODEL] [--tokens N] [--only TEXT]

MODEL is of the Llama or the Granite-MoE family. The fake quantization shares no code with glulam:
it rounds the weights of transformers' own linears in place, and their inputs in a hook. Its scales
come from each block's maximum, where glulam searches for the clipping of 4-bit groups.
"""

import argparse
import gc
import platform

import torch

from glulam.checkpoint import accelerate
from glulam.cli.source import CALIBRATION_TOKENS
from glulam.hf.pretrained import Pretrained
from glulam.hf.quality import perplexity
from glulam.hf.texts import calibration_text, checking_text
from glulam.quantization import SCHEMES

ALL = None
FP8, INT8, INT4, FP4 = 448.0, 127.0, 7.0, 6.0
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

# The largest code, and the rows and columns that share a scale in a weight and in an input.
# A number after a scheme is its group size.
RECIPES = {
    "fp8": (FP8, (ALL, ALL), "calibrated"),
    "fp8_rowwise": (FP8, (1, ALL), (1, ALL)),
    "fp8_block": (FP8, (128, 128), (1, 128)),
    "mxfp8": (FP8, (1, 32), (1, 32)),
    "int8": (INT8, (1, ALL), (1, ALL)),
    "int8_weight_only": (INT8, (1, ALL), None),
    "int4_weight_only": (INT4, (1, 128), None),
    "int4_weight_only, 64": (INT4, (1, 64), None),
    "int4_weight_only, 32": (INT4, (1, 32), None),
    "int4_weight_only, -1": (INT4, (1, ALL), None),
    "nvfp4_weight_only": (FP4, (1, 16), None),
    "mxfp4_weight_only": (FP4, (1, 32), None),
}


def rounded(x, scale, largest):
    codes = (x / scale).clamp(-largest, largest)
    if largest == FP4:
        return E2M1[torch.bucketize(codes.abs(), (E2M1[1:] + E2M1[:-1]) / 2)] * codes.sign() * scale
    return (codes.to(torch.float8_e4m3fn).float() if largest == FP8 else codes.round()) * scale


def rounded_in_blocks(x, block, largest, scheme):
    matrix = x.reshape(-1, x.shape[-1])
    height, width = matrix.shape
    rows, columns = block[0] or height, block[1] or width
    padded = torch.nn.functional.pad(matrix, (0, -width % columns, 0, -height % rows))
    tiles = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scale = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / largest
    if scheme.startswith("mx"):
        scale = scale.double().log2().ceil().exp2().float()
    if scheme.startswith("nv"):
        scale = rounded(scale, scale.max() / FP8, FP8).clamp(min=1e-30)
    return rounded(tiles, scale, largest).view_as(padded)[:height, :width].reshape(x.shape)


class PlainExperts(torch.nn.Module):
    """transformers' fused experts as linears, on the same memory."""

    def __init__(self, fused):
        super().__init__()
        self.act_fn = fused.act_fn
        self.first = torch.nn.ModuleList(map(linear_of, fused.gate_up_proj))
        self.second = torch.nn.ModuleList(map(linear_of, fused.down_proj))

    def forward(self, x, chosen, shares):
        y = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            gate, up = self.first[expert](x[tokens]).chunk(2, -1)
            y[tokens] += self.second[expert](self.act_fn(gate) * up) * shares[tokens, places, None]
        return y


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight)
    return linear


def fake_quantize(model, scheme, calibration):
    largest, weight_block, input_block = RECIPES[scheme]
    for block in [m for m in model.modules() if hasattr(m, "experts")]:
        block.experts = PlainExperts(block.experts)
    inside = (m for name, m in model.named_modules() if ".mlp." in name or ".experts." in name)
    linears = [m for m in inside if isinstance(m, torch.nn.Linear)]
    maxima = dict.fromkeys(linears, 0.0)

    def watch(linear, args):
        maxima[linear] = max(maxima[linear], args[0].abs().max().item())

    def round_input(linear, args):
        if input_block == "calibrated":
            maximum = maxima[linear] or max(maxima.values())  # an expert may have had no token
            return rounded(args[0], maximum / largest, largest)
        return rounded_in_blocks(args[0], input_block, largest, scheme)

    if input_block == "calibrated":
        hooks = [linear.register_forward_pre_hook(watch) for linear in linears]
        for batch in calibration:
            model(**batch)
        for hook in hooks:
            hook.remove()
    for linear in linears:
        weight = linear.weight
        weight.copy_(rounded_in_blocks(weight, weight_block, largest, scheme))
        if input_block:
            linear.register_forward_pre_hook(round_input)
    return model


def with_glulam(model, recipe, calibration):
    name, _, size = recipe.partition(", ")
    scheme = SCHEMES[name].varied(group_size=int(size)) if size else name
    return accelerate(model, scheme, calibration)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--only", default="", help="a part of the schemes' names, such as fp4")
    options = parser.parse_args()
    source = Pretrained(options.model)
    batches = source.batches(checking_text().content, options.tokens)
    calibration = source.batches(calibration_text().content, CALIBRATION_TOKENS)
    tokens = sum(batch["input_ids"].numel() for batch in batches)
    base = perplexity(source.model, batches)
    del source

    def measured(quantize, *arguments):
        gc.collect()  # so that there is one model in memory at a time
        return perplexity(quantize(Pretrained(options.model).model, *arguments), batches)

    print(f"{tokens} tokens of {checking_text().name}, Python {platform.python_version()}")
    print(f"float32 perplexity: {base:.3f}\n")
    print("| Scheme | Perplexity | Rise | Rise with plain fake quantization |\n|---|---|---|---|")
    for scheme, recipe in RECIPES.items():
        if options.only not in scheme:
            continue
        needed = calibration if "calibrated" in recipe else None
        ours, plain = (measured(each, scheme, needed) for each in (with_glulam, fake_quantize))
        rises = f"{ours / base - 1:+.2%} | {plain / base - 1:+.2%}"
        name = "`" + scheme.replace(", ", "`, `group_size=") + "`"
        print(f"| {name} | {ours:.3f} | {rises} |", flush=True)


if __name__ == "__main__":
    main()
