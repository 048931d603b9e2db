"""Has other projects' quantizers write `tests/fixtures/quantizers`, from one tiny random Llama.

    python tests/support/quantizers.py NAME

Run it where that package is installed; it imports nothing of glulam. Beside each checkpoint,
`written.json` has the package's version, and a digest of each weight as the package dequantizes it.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parents[1] / "fixtures" / "quantizers"
GROUP = 32


def digest(weight):
    """Of a matrix [out, in], in which the two zeros are one."""
    return hashlib.sha256((weight.detach().float() + 0.0).contiguous().numpy()).hexdigest()[:16]


def llama(dtype=torch.float16):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    config.initializer_range, config.architectures = 0.1, ["LlamaForCausalLM"]
    return transformers.LlamaForCausalLM(config).to(dtype).eval()


def linears(model):
    return {path: x for path, x in model.named_modules() if path.endswith("_proj")}


def order_of(linear):
    """Linears of one width share an order, as those of one input do."""
    generator = torch.Generator().manual_seed(linear.in_features)
    return (torch.randperm(linear.in_features, generator=generator) // GROUP).int()


def without_its_models(package):
    """Its `__init__` imports a class for each family, from a transformers of its own time."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def auto_gptq(folder):
    without_its_models("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.quantizer import Quantizer

    model, weights = llama(), {}
    for path, linear in linears(model).items():
        quantizer, index, found = Quantizer(), order_of(linear), []
        quantizer.configure(4, perchannel=True, sym=False)
        for group in index.unique():
            own = linear.weight.data[:, index == group].float()
            quantizer.find_params(own, weight=True)
            linear.weight.data[:, index == group] = quantizer.quantize(own).half()
            found.append((quantizer.scale, quantizer.zero))
        packed = QuantLinear(4, GROUP, linear.in_features, linear.out_features, True)
        packed.pack(linear, *(torch.cat(x, 1) for x in zip(*found, strict=True)), index)
        model.set_submodule(path, packed)
        weights[path] = packed(torch.eye(linear.in_features).half()).T
    model.config.dtype = "float16"
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / f"gptq_model-4bit-{GROUP}g.safetensors")
    settings = {"bits": 4, "group_size": GROUP, "desc_act": True, "sym": False}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    return weights


def gptqmodel(folder, **settings):
    import gptqmodel as package
    import tokenizers
    import transformers
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    package._default_cpu_workers = lambda: 2  # on two cores it counts one, and then needs two
    words = tokenizers.models.WordLevel({str(n): n for n in range(32)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )
    with tempfile.TemporaryDirectory() as source:
        llama().save_pretrained(source)
        tokenizer.save_pretrained(source)
        config = QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **settings)
        model = GPTQModel.load(source, config, dtype=torch.float16)
        rows = torch.randint(3, 32, (8, 64)).tolist()
        model.quantize([{"input_ids": x, "attention_mask": [1] * 64} for x in rows])
        model.save(str(folder))
    loaded = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16)
    return {path: x.dequantize_weight().T for path, x in linears(loaded.model).items()}


def autoawq(folder):
    without_its_models("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model, weights, quantizer = llama(), {}, AwqQuantizer.__new__(AwqQuantizer)
    quantizer.group_size, quantizer.w_bit, quantizer.zero_point = GROUP, 4, True
    for path, linear in linears(model).items():
        linear.weight.data, scales, zeros = quantizer.pseudo_quantize_tensor(linear.weight.data)
        packed = WQLinear_GEMM.from_linear(linear, 4, GROUP, False, scales.T.contiguous(), zeros.T)
        model.set_submodule(path, packed)
        weights[path] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T
    model.save_pretrained(folder)
    settings = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
    model.config.quantization_config = settings | {"version": "GEMM"}
    model.config.save_pretrained(folder)
    return weights


def compressed_tensors(folder):
    """Versions after 0.12 no longer write a column order."""
    import compressed_tensors as package
    from compressed_tensors.quantization import apply_quantization_config, utils

    model = llama(torch.bfloat16)
    arguments = {"num_bits": 4, "group_size": GROUP, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": arguments}}
    config = package.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for linear in linears(model).values():
        linear.weight_g_idx.data = order_of(linear)
        own = linear.weight.data[:, linear.weight_g_idx.argsort()].unflatten(1, (-1, GROUP))
        found = utils.calculate_qparams(*own.aminmax(dim=-1), linear.quantization_scheme.weights)
        linear.weight_scale.data = found[0]
    compressor = package.ModelCompressor.from_pretrained_model(model, None, "pack-quantized")
    schemes = {path: x.quantization_scheme for path, x in linears(model).items()}
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    reader = compressor.quantization_compressor["pack-quantized"]
    return {path: x["weight"] for path, x in reader.decompress(folder, schemes)}


def modelopt(folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model, config = llama(torch.bfloat16), getattr(mtq, recipe)
    for entry in config["quant_cfg"] if "INT4" in recipe else ():
        (entry.get("cfg") or {}).get("block_sizes", {})[-1] = GROUP
    mtq.quantize(model, config, lambda model: model(torch.randint(32, (4, 64))))
    export_hf_checkpoint(model, export_dir=folder)
    stored, weights = load_file(folder / "model.safetensors"), {}
    for path in linears(model):
        codes, scale = stored[f"{path}.weight"], stored[f"{path}.weight_scale"]
        if "INT4" in recipe:
            weights[path] = unpacked_by_search(codes, scale)
            continue
        tensor = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        scales = {"scale": scale, "double_scale": stored[f"{path}.weight_scale_2"]}
        weights[path] = tensor.dequantize(**scales, block_sizes={-1: 16})
    return weights


def unpacked_by_search(codes, scale):
    """ModelOpt cannot read its INT4 export. This is the weight that its packer turns into it."""
    from modelopt.torch.export.quant_utils import pack_int4_in_uint8

    steps = scale.repeat_interleave(GROUP, 1)
    weight = torch.full_like(steps, torch.nan)
    for pair in torch.cartesian_prod(*[torch.arange(-8.0, 8)] * 2):
        guess = pair.repeat(len(codes))[:, None] * steps
        same = pack_int4_in_uint8(guess, scale, GROUP) == codes
        weight = guess.where(same.repeat_interleave(2, 0), weight)
    return weight


WRITERS = {
    "auto-gptq": ("auto-gptq", auto_gptq),
    "gptqmodel-v1": ("gptqmodel", partial(gptqmodel, group_size=GROUP, desc_act=False)),
    "gptqmodel-v2": (
        "gptqmodel",
        partial(gptqmodel, group_size=GROUP, desc_act=True, sym=False, format="gptq_v2"),
    ),
    "gptqmodel-rows": (
        "gptqmodel",
        partial(gptqmodel, group_size=-1, act_group_aware=False, sym=False),
    ),
    "autoawq": ("autoawq", autoawq),
    "compressed-tensors-ordered": ("compressed-tensors", compressed_tensors),
    "modelopt-int4-awq": ("nvidia-modelopt", partial(modelopt, recipe="INT4_AWQ_CFG")),
    "modelopt-nvfp4": ("nvidia-modelopt", partial(modelopt, recipe="NVFP4_DEFAULT_CFG")),
}


def main(name):
    (package, write), folder = WRITERS[name], FOLDER / name
    folder.mkdir(parents=True)
    weights = write(folder)
    configs = "config.json", "quantize_config.json", "hf_quant_config.json"
    for path in folder.iterdir():
        if path.suffix != ".safetensors" and path.name not in configs:
            path.unlink()
    written = {
        "package": f"{package} {importlib.metadata.version(package)}",
        "dtype": str(next(iter(weights.values())).dtype).removeprefix("torch."),
        "digests": {path: digest(weight) for path, weight in weights.items()},
    }
    (folder / "written.json").write_text(json.dumps(written, indent=2) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1])
