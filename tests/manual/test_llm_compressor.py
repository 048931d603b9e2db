"""The manual's recipe for GPTQ, which needs a package that pins its own transformers."""

import re
from pathlib import Path

import pytest
from support.letters import save_tokenizer
from support.models import small_model

import glulam

PAGE = Path(__file__).parents[2] / "docs" / "quantization.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_recipe_writes_a_folder_that_generates(tmp_path, monkeypatch):
    pytest.importorskip("llmcompressor", reason="needs llmcompressor, which pins transformers")
    monkeypatch.chdir(tmp_path)
    tiny = small_model(hidden_size=64, head_dim=32, intermediate_size=128)
    tiny.save_pretrained(MODEL)  # a folder of this name is taken before the hub's model
    save_tokenizer(MODEL)
    (block,) = re.findall(r"^```py\n(.*?)^```$", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    exec(block, {"texts": ["thequickbrownfox", "jumpsoverthelazydog"]})
    model = glulam.load_model("smollm2-w4a16")
    assert model.config.quantization.scheme.options["group_size"] == 64
    assert glulam.LLM(model, backend="torch").generate("beam").outputs[0].token_ids
