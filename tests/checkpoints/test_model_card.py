"""Saved folders name their base model, its revision and its licence."""

import warnings
from pathlib import Path

import pytest
import transformers
from huggingface_hub import ModelCard
from tiny_models import blocky, trained_tokenizer

import microscale as mx

COMMIT = "0123456789abcdef0123456789abcdef01234567"
CARD = "---\nlicense: other\nlicense_name: acme-1.0\nbase_model: acme/parent\n---\n# Ours\n"


@pytest.fixture
def base(tmp_path, monkeypatch):
    """A model in the Hub's cache."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / f"hub/models--acme--tiny-1b/snapshots/{COMMIT}"
    blocky("llama").save_pretrained(folder)
    trained_tokenizer().save_pretrained(folder)
    (folder / "README.md").write_text(CARD)
    (folder / "LICENSE").write_text("Be good.")
    return folder


def assert_names_the_base(folder):
    card = ModelCard.load(Path(folder, "README.md"))
    assert (card.data.base_model, card.data.license_name) == ("acme/tiny-1b", "acme-1.0")
    assert COMMIT in card.text and str(Path.cwd()) not in card.content
    assert Path(folder, "LICENSE").read_text() == "Be good."
    return card


def test_the_base_model_passes_through_every_save(base, command):
    assert command("quantize", str(base), "-o", "a", "--recipe", "mxfp4")[0] == 0
    assert command("convert", "a", "-o", "b")[0] == 0
    mx.save(mx.load("b"), "c")
    stock = transformers.AutoModelForCausalLM.from_pretrained(base)
    mx.save(mx.quantize_model(stock, "mxfp4"), "d")
    mx.save(stock, "e", tokenizer=trained_tokenizer())
    for folder in "abcde":
        card = assert_names_the_base(folder)
        assert card.data.base_model_relation == "quantized" and "mxfp4" in card.data.tags


def test_a_card_from_windows_gives_the_same_licence(base):
    (base / "README.md").write_text(CARD, encoding="utf-8-sig", newline="\r\n")
    mx.save(mx.load(base), "a")
    assert_names_the_base("a")


@pytest.mark.parametrize("card", [b"", b"\xff\xfe\0", b"---\n[: {\n---\n", b"---\n- 1\n---\n"])
def test_without_a_readable_card_the_licence_is_said_to_be_unknown(card, tmp_path):
    blocky("llama").save_pretrained(tmp_path / "mine")
    (tmp_path / "mine/README.md").write_bytes(card)
    mx.save(mx.load(tmp_path / "mine", "mxfp4"), tmp_path / "a")
    written = ModelCard.load(tmp_path / "a/README.md")
    assert written.data.base_model is None and written.data.license is None
    assert "Base model: mine" in written.text and "none was found" in written.text


def test_force_replaces_only_a_card_that_nobody_edited(base):
    mx.save(mx.load(base, "mxfp4"), "a")
    with warnings.catch_warnings(action="error"):
        mx.save(mx.load(base, "mxfp8"), "a", force=True)
    assert "mxfp8_e4m3" in assert_names_the_base("a").data.tags
    mx.save(blocky("llama"), "a", tokenizer=trained_tokenizer(), force=True)
    assert not Path("a/LICENSE").exists()

    edited = "My notes.\n" + Path("a/README.md").read_text()
    Path("a/README.md").write_text(edited)
    with pytest.warns(match="README.md is kept"):
        mx.save(mx.load(base, "mxfp4"), "a", force=True)
    assert Path("a/README.md").read_text() == edited


def test_the_licence_is_copied_beside_a_card_of_the_users(base):
    Path("a").mkdir()
    Path("a/README.md").write_text("Mine.")
    mx.save(mx.load(base, "mxfp4"), "a", force=True)
    assert [Path("a", name).read_text() for name in ("README.md", "LICENSE")] == [
        "Mine.",
        "Be good.",
    ]
    (base / "LICENSE").write_text("Be better.")
    with pytest.warns(UserWarning) as caught:
        mx.save(mx.load(base, "mxfp4"), "a", force=True)
    assert any("LICENSE is kept" in str(each.message) for each in caught)


def test_licences_under_other_names_are_copied(base):
    names = {
        "USAGE_POLICY",
        "License.txt",
        "MODEL_LICENSE",
        "THIRD_PARTY_NOTICES.md",
        "LICENSE-2.0",
    }
    for name in (*names, "license_check.py"):
        (base / name).write_text(name)
    mx.save(mx.load(base), "a")
    mx.save(mx.load("a"), "b")
    assert all(Path("b", name).read_text() == name for name in names)
    assert not Path("a/license_check.py").exists()


@pytest.mark.parametrize(
    ("given", "expected"), [("mit", ("mit", None)), ("mit, gemma", ("other", "mit-and-gemma"))]
)
def test_a_list_of_licences_is_passed_on(given, expected, base):
    (base / "README.md").write_text(f"---\nlicense: [{given}]\n---\n")
    mx.save(mx.load(base), "a")
    data = ModelCard.load("a/README.md").data
    assert (data.license, data.license_name) == expected
