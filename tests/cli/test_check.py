import json
import math

import pytest
import torch
from support.models import VOCABULARY, edit_config, small_model

from glulam.cli import main

WORDS = ["the", "a", "of", "to", "is", "in", "and", "class", "object", "method"]
TEXT = " ".join(WORDS[i * i % 7] for i in range(40))


def save(folder, model_type="llama"):
    """A model with a tokenizer of a few words."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = {word: i for i, word in enumerate(["?", *WORDS], VOCABULARY // 2)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner)
    model = small_model(model_type)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return model, tokenizer


def check(capsys, *arguments):
    capsys.readouterr()
    return main(["check", *map(str, arguments)]), *capsys.readouterr()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_perplexity_is_transformers_own(encoding, tmp_path, capsys):
    model, tokenizer = save(tmp_path)
    (tmp_path / "text").write_text(TEXT, encoding)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), encoding)
    status, out, _ = check(capsys, tmp_path, "--quant=int8", "--text", tmp_path / "text", "--json")
    results, ids = json.loads(out), torch.tensor([tokenizer(TEXT).input_ids])
    assert (status, results["tokens"], results["calibration"]) == (0, 40, None)
    expected = math.exp(model(ids, labels=ids).loss.item())
    assert results["perplexity_before"] == pytest.approx(expected, rel=1e-4)
    assert 1e-6 < abs(results["perplexity_after"] / expected - 1) < 0.05
    assert list(results["errors"]) == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert all(0.003 < error < 0.04 for error in results["errors"].values())


def test_the_table_names_both_texts(tmp_path, capsys):
    save(tmp_path)
    status, out, _ = check(capsys, tmp_path, "--quant=fp8", "--tokens=64", "--exclude=layers.0")
    assert status == 0
    assert "model.layers.0.mlp  0.00%" in out
    for words in ("Compound statements", "64 tokens of", "Special method names", " before, "):
        assert words in out


def test_at_four_bits_only_an_error_above_30_percent_gets_a_remark(tmp_path, capsys):
    save(tmp_path)
    status, out, err = check(capsys, tmp_path, "--quant", "mxfp4_weight_only", "--json")
    first, second = json.loads(out)["errors"].values()
    assert status == 0 and 0.15 < second < 0.3 < first
    assert "above 30%" in err and "layers.0.mlp" in err and "layers.1.mlp" not in err


@pytest.mark.parametrize(("model_type", "layers"), [("bert", 2), ("t5", 4)])
def test_other_kinds_of_model_have_errors_but_no_perplexity(model_type, layers, tmp_path, capsys):
    save(tmp_path, model_type)
    results = json.loads(check(capsys, tmp_path, "--quant=mxfp8", "--tokens=32", "--json")[1])
    assert (len(results["errors"]), results["perplexity_after"]) == (layers, None)


def test_a_model_with_experts_is_checked_and_run(tmp_path, capsys):
    save(tmp_path, "mixtral")
    for options, blocks in (([], 2), (["--layer=all"], 4)):
        out = check(capsys, tmp_path, "--quant=fp8", "--tokens=32", "--json", *options)[1]
        assert [0 < error < 0.15 for error in json.loads(out)["errors"].values()] == [True] * blocks
    assert main(["run", str(tmp_path), "--quant=int8", "--tokens=8", "--backend=torch"]) == 0
    assert "2 of 8 experts" in capsys.readouterr().out


def test_failures_are_one_line(tmp_path, capsys):
    def fails(message, *arguments):
        status, out, err = check(capsys, tmp_path, *arguments)
        assert (bool(status), out, err.count("\n")) == (True, "", 1)
        assert message in err

    save(tmp_path)
    fails("--quant")
    fails("unknown quantization scheme", "--quant=int4")
    fails("absent", "--quant=int8", "--text", tmp_path / "absent")
    for content, message in ((b" \n", "is empty"), (b"caf\xe9", "not UTF-8")):
        (tmp_path / "text").write_bytes(content)
        fails(message, "--quant=int8", "--text", tmp_path / "text")
    edit_config(tmp_path, num_hidden_layers=3)
    fails("model.layers.2", "--quant=int8")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp8"})
    fails("quantized already", "--quant=int8")


@pytest.mark.gpu
def test_it_runs_on_a_gpu(tmp_path, capsys):
    save(tmp_path)
    status, out, _ = check(capsys, tmp_path, "--quant=fp8", "--dtype=bfloat16", "--tokens=600")
    errors = [float(line.split()[1][:-1]) for line in out.splitlines() if ".mlp" in line]
    assert (status, len(errors)) == (0, 2)
    assert all(2 < error < 12 for error in errors)
    assert "on cuda" in out
