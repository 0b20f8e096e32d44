"""`run` and `quantize` say when another named recipe would serve better."""

import re

import pytest
from tiny_models import blocky, trained_tokenizer, values_of

import microscale as mx


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(architecture, vocabulary):
    mx.save(blocky(architecture, vocab_size=vocabulary), "model", tokenizer=trained_tokenizer())


@pytest.mark.parametrize(
    "call", [("run", "model", "Hi", "--max-new-tokens", "1"), ("quantize", "model", "-o", "a")]
)
def test_the_moe_recipe_is_suggested_with_true_sizes(command, call):
    save("mixtral", 448)
    status, _, err = command(*call, "--recipe", "mxfp4")
    sizes = re.search(r"mxfp4_moe would be both smaller \((.+) in memory, not (.+)\) and", err)
    assert status == 0
    for recipe, size in zip(("mxfp4_moe", "mxfp4"), sizes.groups(), strict=True):
        assert f"\n{size}, " in mx.summary(mx.load("model", recipe))


@pytest.mark.parametrize(("vocabulary", "recipe"), [(32, "mxfp4"), (448, "mxfp4_moe")])
def test_nothing_is_suggested_that_would_be_larger_or_the_same(command, vocabulary, recipe):
    blocky("mixtral", vocab_size=vocabulary).save_pretrained("model")
    status, _, err = command("quantize", "model", "-o", "a", "--recipe", recipe)
    assert status == 0 and "the recipe" not in err


def test_a_dense_model_has_a_recipe_that_packs_its_embeddings(command):
    save("llama", 448)
    assert "mxfp4_dense packs" in command("quantize", "model", "-o", "a", "--recipe", "mxfp4")[2]
    assert "mxfp4_dense" in command("quantize", "model", "-o", "b", "--recipe", "mxfp4_moe")[2]
    formats = values_of(mx.load("model", "MXFP4_dense"))[1]
    assert formats.pop("model.embed_tokens.weight") == "mxint8"
    assert set(formats.values()) == {"mxfp4"}


def test_a_file_of_that_name_is_still_read(tmp_path):
    (tmp_path / "mxfp4_dense").write_text('linear = "mxfp8"')
    model = mx.quantize_model(blocky("llama"), "mxfp4_dense")
    assert set(values_of(model)[1].values()) == {"mxfp8_e4m3"}
