"""Adapters that PEFT itself saves, for the small models of `families`."""

import copy
import json
import warnings

import pytest
import torch


def save_adapter(theirs, folder, seed=0, saving=None, **options):
    """Train a copy of `theirs` by adding noise, save the adapter, and give PEFT's model."""
    peft = pytest.importorskip("peft")
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of tied weights, transposed ones and saved embeddings
        torch.manual_seed(seed)
        model = peft.get_peft_model(copy.deepcopy(theirs), peft.LoraConfig(**options))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad or ".lora_" in name:
                parameter.data.add_(0.05 * torch.randn_like(parameter))
        model.save_pretrained(folder, **saving or {})
    return model.eval()


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    """`change` takes the tensors by name, and gives those to save."""
    files = pytest.importorskip("safetensors.torch")
    path = folder / "adapter_model.safetensors"
    tensors = change(files.load(path.read_bytes()))
    files.save_file({name: x.contiguous().clone() for name, x in tensors.items()}, path)


def write_adapter(folder, tensors, **config):
    """A folder in PEFT's format, of tensors whose values a test needs to choose."""
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    named = {f"base_model.model.{name}": x for name, x in tensors.items()}
    pytest.importorskip("safetensors.torch").save_file(named, folder / "adapter_model.safetensors")
    return folder
