"""Small transformers models with random weights, and checkpoint folders to edit."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from glulam import Mapping

HIDDEN, FFN, LAYERS, VOCABULARY = 32, 48, 2, 64

_SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
}
_IMAGES = {"image_size": 8, "patch_size": 4}
_OTHER_SIZES = {
    "gpt2": {"n_embd": HIDDEN, "n_layer": LAYERS, "n_head": 2, "initializer_range": 0.2},
    "gptj": {"n_embd": HIDDEN, "n_layer": LAYERS, "n_head": 2, "rotary_dim": 8}
    | {"initializer_range": 0.2},
    "falcon": {key: x for key, x in _SIZES.items() if key != "head_dim"},
    "opt": _SIZES | {"ffn_dim": FFN, "init_std": 0.2},
    "vit": _SIZES | _IMAGES,
    "dinov2": _SIZES | _IMAGES,
    "whisper": {"d_model": HIDDEN, "encoder_ffn_dim": FFN, "decoder_ffn_dim": FFN + 8}
    | {
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    }
    | {"num_mel_bins": 4, "max_source_positions": 6, "decoder_start_token_id": 1, "init_std": 0.2},
    "t5": {"d_model": HIDDEN, "d_ff": FFN, "num_layers": LAYERS, "num_heads": 2, "d_kv": 16},
}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}


def small_model(model_type="llama", **settings):
    """A model in eval mode, with the head that generates if it has one. No bias is zero."""
    transformers = pytest.importorskip("transformers")
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    settings = {**_OTHER_SIZES.get(model_type, _SIZES), **_TOKENS, **settings}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    auto = transformers.AutoModel
    if model_type == "whisper":
        auto = transformers.AutoModelForSpeechSeq2Seq
    elif config.is_encoder_decoder:
        auto = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and "bert" not in model_type:
        auto = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.2)
    return model


def inputs_of(model, ids):
    """The keywords of a call: `ids`, or a batch of as many images or sounds."""
    shape = {"pixel_values": (3, 8, 8), "input_features": (4, 12)}.get(model.main_input_name)
    x = torch.randn(len(ids), *shape, generator=torch.Generator().manual_seed(0)) if shape else ids
    extra = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return {model.main_input_name: x, **extra}


def their_mlps(model):
    """transformers' own MLPs as functions, in order."""
    found = []
    for name, module in model.named_modules():
        if hasattr(module, "gelu_impl"):
            found.append(lambda x, mlp=module: mlp(x, residual=torch.zeros_like(x)))
        elif name.endswith((".mlp", ".DenseReluDense")):
            found.append(module)
        elif hasattr(module, "fc1"):
            found.append(torch.nn.Sequential(module.fc1, module.activation_fn, module.fc2))
        elif hasattr(module, "intermediate"):
            found.append(torch.nn.Sequential(module.intermediate, module.output.dense))
    return found


def write_llama(folder, hidden=HIDDEN, ffn=FFN, dtype=torch.float32, **settings):
    """The MLPs of a Llama checkpoint, with no need of transformers. Returns its tensors."""
    shapes = {"gate_proj": (ffn, hidden), "up_proj": (ffn, hidden), "down_proj": (hidden, ffn)}
    tensors = {
        f"model.layers.{layer}.mlp.{name}.weight": (torch.randn(shape) / shape[1] ** 0.5).to(dtype)
        for layer in range(LAYERS)
        for name, shape in shapes.items()
    }
    sizes = {"hidden_size": hidden, "intermediate_size": ffn, "num_hidden_layers": LAYERS}
    folder.mkdir(exist_ok=True)
    config = {"model_type": "llama", "hidden_act": "silu", **sizes, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return tensors


def compress_and_save(model, folder, groups, ignore=(), format=None, **options):
    """Have compressed-tensors quantize and write `model`, and leave it with its weights decoded."""
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import apply_quantization_config, utils

    config = package.QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore])
    apply_quantization_config(model, config)
    for linear in (m for m in model.modules() if hasattr(m, "weight_scale")):
        rows, columns = linear.weight_scale.view(len(linear.weight_scale), -1).shape
        tiles = linear.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        arguments = linear.quantization_scheme.weights
        bounds, overall = (tiles.amin((1, 3)), tiles.amax((1, 3))), None
        if hasattr(linear, "weight_global_scale"):
            overall = utils.generate_gparam(*linear.weight.data.float().aminmax())
            linear.weight_global_scale.data.copy_(overall)
        scale, zero = utils.calculate_qparams(*bounds, arguments, overall)
        if not arguments.symmetric:
            linear.weight_zero_point.data.copy_(zero)
        linear.weight_scale.data.copy_(scale.view_as(linear.weight_scale))
        for name in filter(partial(hasattr, linear), ("input_scale", "input_global_scale")):
            getattr(linear, name).data.fill_(0.25)
    compressor = package.ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(folder, **options)
    compressor.update_config(folder)
    compressor.decompress_model(model)


def rank_of(size, rank):
    return Mapping(size, rank, tp_size=size)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes, file="model.safetensors"):
    """Add or replace tensors, and remove those that are None."""
    tensors = {name: x.clone() for name, x in load_file(folder / file).items()} | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / file)


def from_hub(load, *args, **kwargs):
    """`load(...)`, or a skip where the hub cannot be reached."""
    from glulam.checkpoint import HubUnreachableError

    pytest.importorskip("transformers")
    try:
        return load(*args, **kwargs)
    except HubUnreachableError as error:
        pytest.skip(str(error))


def decoded(linear):
    """The values that a quantized linear's codes stand for."""
    return linear.dequantized()


def assert_same_layer(actual, expected):
    """The same parameters, bit for bit."""
    mine, theirs = dict(actual.named_parameters()), dict(expected.named_parameters())
    assert mine.keys() == theirs.keys()
    for name, x in mine.items():
        assert (x.dtype, x.shape) == (theirs[name].dtype, theirs[name].shape), name
        assert torch.equal(x.detach().double(), theirs[name].detach().double()), name
