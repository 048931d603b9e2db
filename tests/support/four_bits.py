"""Every variant of the 4-bit schemes, with what only a checkpoint would bring filled in."""

import torch

import glulam
from glulam.quantization import SCHEMES

INT4, NVFP4 = SCHEMES["int4_weight_only"], SCHEMES["nvfp4_weight_only"]
VARIANTS = {
    "128": INT4,
    "64 with an input scale": INT4.varied(group_size=64, pre_quant_scale=True),
    "32 with zero points": INT4.varied(group_size=32, zero_points=True),
    "rows with zero points": INT4.varied(group_size=-1, zero_points=True),
    "ordered": INT4.varied(group_size=32, ordered=True),
    "ordered with zero points": INT4.varied(ordered=True, zero_points=True),
    "nvfp4": NVFP4,
    "nvfp4 divided, with an input scale": NVFP4.varied(global_divides=True, pre_quant_scale=True),
    "mxfp4": SCHEMES["mxfp4_weight_only"],
}


def in_variant(module, variant):
    """With shuffled groups, uneven input scales, and INT4 scales that are negative or zero."""
    result, draw = glulam.quantize_model(module, VARIANTS[variant]), torch.Generator()
    for name, x in result.named_parameters():
        if name.endswith("group_index"):
            x.value = x[..., torch.randperm(x.shape[-1], generator=draw.manual_seed(0))]
        elif name.endswith(("prequant_scaling_factor", "global_scale")):
            x.value = x * (0.5 + torch.rand(x.shape, generator=draw)).to(x.device)
        elif name.endswith("weights_scaling_factor") and x.dtype == torch.float32:
            x.value = x * (torch.arange(x.shape[-2], device=x.device) % 5 - 1).sign()[:, None]
    return result
