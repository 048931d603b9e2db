"""A slice of a real MLP and of its real inputs, cached so that it can go to an offline GPU."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from glulam.layers import GatedMLP

MODEL, LAYER, CHANNELS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3, 384
SAMPLE = Path(__file__).parents[1] / ".samples" / "smollm2.safetensors"


def fetch():
    import pydoc_data.topics

    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model, tokenizer = (c.from_pretrained(MODEL) for c in (AutoModelForCausalLM, AutoTokenizer))
    except OSError:
        pytest.skip(f"needs {MODEL} from the hub, or its sample in {SAMPLE.parent}")
    mlp, inputs = model.model.layers[LAYER].mlp, []
    mlp.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0][0]))
    with torch.no_grad():
        model(tokenizer(pydoc_data.topics.topics["class"], return_tensors="pt").input_ids[:, :160])
    tensors = {
        "x": inputs[0],
        "fc.weight": mlp.gate_proj.weight[:CHANNELS],
        "gate.weight": mlp.up_proj.weight[:CHANNELS],
        "proj.weight": mlp.down_proj.weight[:, :CHANNELS],
    }
    SAMPLE.parent.mkdir(exist_ok=True)
    scratch = SAMPLE.with_suffix(f".{id(model)}")
    save_file({name: t.detach().bfloat16().contiguous() for name, t in tensors.items()}, scratch)
    scratch.replace(SAMPLE)


def real_layer():
    """The layer in bfloat16, and its input."""
    if not SAMPLE.exists():
        fetch()
    tensors = load_file(SAMPLE)
    x = tensors.pop("x")
    mlp = GatedMLP(x.shape[-1], CHANNELS, "silu", bias=False, dtype="bfloat16")
    mlp.load_state_dict(tensors)
    return mlp, x
