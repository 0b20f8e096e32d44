"""What release 4b1ec55 wrote still opens. Never write these files again.

expected.json has that release's own logits. checkpoints/version_1 holds the other layouts.
"""

import json
from pathlib import Path

import pytest
import torch
from tiny_models import tiny, values_of

import microscale as mx
from microscale.models.recipe import to_recipe
from microscale.models.text.prompts import tokenizer_of

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@torch.no_grad()
def assert_is_whole(model, name):
    assert sorted(values_of(model)[1].values()) == EXPECTED[name]["formats"]
    found = model(torch.arange(3, 14)[None]).logits[0, -1, :16]
    torch.testing.assert_close(found, torch.tensor(EXPECTED[name]["logits"]), rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["blocks.gguf", "sharded", "gemma3"])
def test_a_checkpoint_opens_and_is_saved_again(name, tmp_path):
    """They have packed GGUF blocks, DeepSeek in six formats, and a packed vision tower."""
    assert_is_whole(model := mx.load(STORED / name), name)
    mx.save(model, tmp_path)
    assert_is_whole(mx.load(tmp_path), name)


def test_a_sentencepiece_tokenizer_in_gguf():
    tokenizer = tokenizer_of(mx.load(STORED / "blocks.gguf"))
    assert tokenizer("def naïve(x): return").input_ids == EXPECTED["blocks.gguf"]["ids"]


def test_a_state_dict():
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 32}
    model = mx.quantize_model(tiny("granitemoe", num_local_experts=2, **sizes), "mxfp4_moe")
    model.load_state_dict(torch.load(STORED / "state_dict.pt"))
    assert_is_whole(model, "state_dict.pt")


def test_a_recipe():
    overrides = {"*.layers.0.*": "mxfp6", "*.o_proj": None}
    expected = mx.Recipe("mxfp4", "mxint8", None, "mxint8", "floor", overrides)
    assert to_recipe(STORED / "recipe.toml") == expected
